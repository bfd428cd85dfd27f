"""/classify, which with `labels` asks a generating model for the probability of each."""

from typing import Annotated, Any

from headrace.core.errors import RequestError
from headrace.core.indexed import map_indexed
from headrace.core.pooling import ClassificationOutput, PoolingParams
from headrace.core.schema import Items, Sized
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.conversation import Conversation
from headrace.frontend.labels import MAX_LABEL_CHARACTERS, MAX_LABELS, Labeler, label_variables
from headrace.frontend.prompts import Prompt
from headrace.frontend.reply import new_id
from headrace.server import limits
from headrace.server.job import Job
from headrace.server.protocols import pooling
from headrace.server.protocols.common import Json, Reply, as_given, finite
from headrace.server.served_model import ServedModel

_TOKENIZATION_FIELDS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
_Label = Annotated[str, Sized("character", MAX_LABEL_CHARACTERS, may_be_empty=False)]


class ClassifyBody(pooling.InputBody):
    labels: Annotated[Items[_Label], Sized("label", MAX_LABELS, may_be_empty=False)] | None = None


def classify(served: ServedModel, body: ClassifyBody) -> Reply:
    if body.labels is None:
        if served.inputs.model.task.head == "generate":
            raise RequestError("This model generates, so it can classify only with labels. Add a list of them.")
        return pooling.classify(served, body)

    def read_chat(
        messages: list[Any], params: TokenizeParams, *, add_generation_prompt: bool, continue_final_message: bool
    ) -> Prompt:
        conversation = Conversation(
            messages=messages,
            template_variables=label_variables(as_given(body.chat_template_kwargs)),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            mm_processor_kwargs=body.mm_processor_kwargs,
        )
        return served.chat_prompt(served.detached(conversation, body.cache_salt), params)

    prompts = [[message.given for message in body.messages]] if body.messages else body.prompts(served)
    limits.at_most("labels over all its prompts", len(prompts) * len(body.labels), limits.MAX_LISTED_TOKENS)
    served.check_text(len(prompts) * sum(len(label.encode()) for label in body.labels))
    labeler = Labeler(
        served.inputs,
        body.labels,
        read_chat,
        PoolingParams(dimensions=body.dimensions, use_activation=body.use_activation, prompt_name=body.prompt_name),
        body.model_dump(include=_TOKENIZATION_FIELDS),
        cache_salt=body.cache_salt,
        continues=body.continue_final_message,
    )
    job = Job(map_indexed(labeler.generation, prompts))
    limits.at_most("prompt tokens over all its sequences", job.num_prompt_tokens, limits.MAX_PROMPT_TOKENS)
    return LabelsReply(job, served.model_name(body.model), labeler)


class LabelsReply(Reply):
    def __init__(self, job: Job, model: str, labeler: Labeler) -> None:
        super().__init__(job, model)
        self._labeler = labeler

    def whole(self) -> Json:
        job, count = self.job, self.job.num_prompt_tokens
        outputs = (self._labeler.result(generation).outputs for generation in job.generations)
        return {
            "id": new_id("pool-"),
            "object": "list",
            "created": job.created,
            "model": self.model,
            "data": [{"index": index, **self._entry(output)} for index, output in enumerate(outputs)],
            "usage": {
                "prompt_tokens": count,
                "total_tokens": count,
                "prompt_tokens_details": {"cached_tokens": job.num_cached_tokens},
            },
        }

    def _entry(self, output: ClassificationOutput) -> Json:
        label = self._labeler.labels[output.probs.index(max(output.probs))]
        return {"label": label, "probs": list(map(finite, output.probs)), "num_classes": len(output.probs)}
