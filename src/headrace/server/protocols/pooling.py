"""/v1/embeddings, and vLLM's /classify, /score, /v1/rerank and /pooling."""

import base64
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic

from headrace.core.checks import Range
from headrace.core.errors import RequestError
from headrace.core.indexed import map_indexed
from headrace.core.log import log_rarely
from headrace.core.pooling import DIMENSIONS_RANGE, PoolingParams
from headrace.core.schema import Items, Schema, Sized, Within
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.conversation import Conversation
from headrace.frontend.pooling import Pooler, PoolingBatch
from headrace.frontend.reply import new_id
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.server.job import Job
from headrace.server.protocols.common import BodyType, Json, Reply, ScheduledBody, as_given
from headrace.server.protocols.fields import MediaSettings, Messages, Prompts, TemplateVariables, Truncation, prompts_of
from headrace.server.served_model import ServedModel, num_bytes_of

_TOKENIZATION_FIELDS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
_CHAT_FIELDS = ("chat_template_kwargs", "continue_final_message")
_INPUT_TYPES = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))  # that mean the same
_SEND_TEXT = "Send text: LangChain's OpenAIEmbeddings does so with check_embedding_ctx_length=False."
_SOME_TEXTS = Sized("text", limits.MAX_SEQUENCES, may_be_empty=False)
_Texts = str | Annotated[Items[str], _SOME_TEXTS]


class PoolingBody(ScheduledBody):
    unsupported: ClassVar[tuple[str, ...]] = ("chat_template", "late_chunking_params", "padding")

    add_special_tokens: bool = True
    cache_salt: str = pydantic.Field("", max_length=limits.MAX_SALT_CHARACTERS)
    dimensions: Annotated[int, Within(DIMENSIONS_RANGE)] | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    use_activation: bool | None = None
    truncate: bool = pydantic.Field(False, validation_alias=pydantic.AliasChoices("truncate", "truncation"))
    truncate_prompt_tokens: Truncation = None
    truncation_side: Literal["left", "right"] | None = None

    def pooler(self, served: ServedModel) -> Pooler:
        params = PoolingParams(
            dimensions=self.dimensions,
            normalize=self.normalize,
            use_activation=self.use_activation,
            prompt_name=self.prompt_name or self._implied_prompt_name(served.inputs.model.task.files.prompts),
            truncate_prompt_tokens=-1 if self._implies_truncation else None,
        )
        return Pooler(served.inputs, params, self.model_dump(include=_TOKENIZATION_FIELDS), cache_salt=self.cache_salt)

    def _implied_prompt_name(self, known: Collection[str]) -> str | None:
        return None

    @property
    def _implies_truncation(self) -> bool:
        return self.truncate


class InputBody(PoolingBody):
    unsupported: ClassVar[tuple[str, ...]] = (*PoolingBody.unsupported, "instruction", "tools")

    input: Prompts | None = None
    messages: Messages | None = None  # in its place, as for an image
    chat_template_kwargs: TemplateVariables | None = None
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    mm_processor_kwargs: MediaSettings | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
    input_type: str | None = None

    @classmethod
    def read(cls: type[BodyType], data: Json) -> BodyType:
        has_messages = data.get("messages") is not None
        if has_messages == (data.get("input") is not None):
            raise ApiError(400, "The request must have either input or messages. Give one of them.", param="input")
        if not has_messages and (given := [name for name in _CHAT_FIELDS if data.get(name)]):
            raise ApiError(400, f"{given[0]} is supported only with messages. Leave it out.", param=given[0])
        return super().read(data)

    def prompts(self, served: ServedModel) -> list[Any]:
        if self.input is not None:
            prompts = prompts_of(self.input)
            served.check_sizes(prompts)
            return prompts
        conversation = Conversation(
            messages=[message.given for message in self.messages or ()],
            template_variables=as_given(self.chat_template_kwargs) or {},
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )
        tokenizing = TokenizeParams.of(self.model_dump(include=_TOKENIZATION_FIELDS), None, 0)
        prompt = served.chat_prompt(served.detached(conversation, self.cache_salt), tokenizing)
        # For messages it is off by default, since the template writes any BOS.
        if self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            leading, trailing = served.inputs.prompts.added_ids
            media = tuple(medium.moved(len(leading)) for medium in prompt.media)
            prompt = replace(prompt, token_ids=[*leading, *prompt.token_ids, *trailing], media=media)
        return [prompt]

    def _implied_prompt_name(self, known: Collection[str]) -> str | None:
        """Some clients send an `input_type` to any model, so one that has no such prompt passes it over."""
        names = next((names for names in _INPUT_TYPES if self.input_type in names), ())
        return next((name for name in (self.input_type, *names) if name in known), None)


class TaskBody(InputBody):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


class PairsBody(PoolingBody):
    unsupported: ClassVar[tuple[str, ...]] = (*PoolingBody.unsupported, "chat_template_kwargs", "messages")

    instruction: str | None = None
    max_tokens_per_doc: Annotated[int, Within(Range(int, 0))] = 0
    max_tokens_per_query: Annotated[int, Within(Range(int, 0))] = 0

    @property
    def _implies_truncation(self) -> bool:
        """Clients of Cohere's API ask for a cut at thousands of tokens, which is more than most models read."""
        return self.truncate or self.max_tokens_per_doc > 0


class ScoreBody(PairsBody):
    text_1: _Texts = pydantic.Field(validation_alias=pydantic.AliasChoices("text_1", "queries", "data_1"))
    text_2: _Texts = pydantic.Field(validation_alias=pydantic.AliasChoices("text_2", "documents", "items", "data_2"))


class Document(Schema):
    text: str


class RerankBody(PairsBody):
    query: str
    documents: Annotated[Items[str | Document], _SOME_TEXTS]
    top_n: Annotated[int, Within(Range(int, 0))] = 0


class PoolingReply(Reply):
    """`show` makes the reply's own fields of the outputs."""

    def __init__(self, batch: PoolingBatch[Any], model: str, show: Callable[[list[Any]], Json]) -> None:
        super().__init__(Job(batch.generations), model)
        self._batch = batch
        self._show = show

    def whole(self) -> Json:
        count = self.job.num_prompt_tokens
        usage = {
            "prompt_tokens": count,
            "total_tokens": count,
            "prompt_tokens_details": {"cached_tokens": self.job.num_cached_tokens},
        }
        shown = self._show([result.outputs for result in self._batch.results()])
        return {
            "id": new_id("pool-"),
            "object": "list",
            "created": self.job.created,
            "model": self.model,
            **shown,
            "usage": usage,
        }


def _listing(
    served: ServedModel, body: PoolingBody, batch: PoolingBatch[Any], entry: Callable[[Any], Json]
) -> PoolingReply:
    def show(outputs: list[Any]) -> Json:
        return {"data": [{"index": index, **entry(output)} for index, output in enumerate(outputs)]}

    return PoolingReply(batch, served.model_name(body.model), show)


def _encoded(values: Any, body: InputBody) -> Any:
    array = np.asarray(values, "<f4")
    return base64.b64encode(array.tobytes()).decode() if body.encoding_format == "base64" else array.tolist()


def _check_token_ids(served: ServedModel, prompt: Any) -> None:
    """LangChain sends the ids of OpenAI's tokenizer by default, which would be embedded as other words in silence."""
    if isinstance(prompt, str) or served.inputs.tokenization.tokenizer is None:
        return
    token_ids, (leading, trailing) = prompt["prompt_token_ids"], served.inputs.prompts.added_ids
    is_wrapped = token_ids[: len(leading)] == leading and token_ids[len(token_ids) - len(trailing) :] == trailing
    if served.inputs.model.family.is_encoder and not is_wrapped:
        raise RequestError(
            f"The token ids do not begin with {leading} and end with {trailing}, so they seem not to be from this "
            f"model's tokenizer. {_SEND_TEXT} To embed the ids as they are, set add_special_tokens to false."
        )
    if not (is_wrapped and (leading or trailing)):
        log_rarely("Embedding token ids, which must come from this model's own tokenizer. Otherwise: %s", _SEND_TEXT)


def embed(served: ServedModel, body: InputBody) -> PoolingReply:
    served.inputs.model.task.require("embed")
    if body.add_special_tokens and body.input is not None:
        map_indexed(partial(_check_token_ids, served), prompts_of(body.input))
    batch = body.pooler(served).embed(body.prompts(served))
    return _listing(
        served, body, batch, lambda one: {"object": "embedding", "embedding": _encoded(one.embedding, body)}
    )


def pool(served: ServedModel, body: TaskBody) -> PoolingReply:
    """Without a task, the model's own."""
    batch = body.pooler(served).encode(body.prompts(served), body.task)
    return _listing(served, body, batch, lambda one: {"object": "pooling", "data": _encoded(one.data, body)})


def classify(served: ServedModel, body: InputBody) -> PoolingReply:
    pooler = body.pooler(served)

    def entry(one: Any) -> Json:
        return {"label": pooler.labels[int(np.argmax(one.probs))], "probs": one.probs, "num_classes": len(one.probs)}

    return _listing(served, body, pooler.classify(body.prompts(served)), entry)


def _scores(served: ServedModel, body: PairsBody, queries: _Texts, documents: _Texts) -> PoolingBatch[Any]:
    queries, documents = ([given] if isinstance(given, str) else given for given in (queries, documents))
    is_paired = served.inputs.model.task.head != "embed"  # and so each document is read with its query
    repeats = len(documents) if is_paired and len(queries) == 1 else 1
    query_bytes, document_bytes = served.check_sizes(queries, "Query"), served.check_sizes(documents, "Document")
    instructions = len(documents) * num_bytes_of(body.instruction)
    served.check_text(repeats * query_bytes + document_bytes + instructions)
    bounds = body.model_dump(include={"max_tokens_per_query", "max_tokens_per_doc"})
    return body.pooler(served).score(queries, documents, body.instruction, **bounds)


def score(served: ServedModel, body: ScoreBody) -> PoolingReply:
    batch = _scores(served, body, body.text_1, body.text_2)
    return _listing(served, body, batch, lambda one: {"object": "score", "score": one.score})


def rerank(served: ServedModel, body: RerankBody) -> PoolingReply:
    texts = [document if isinstance(document, str) else document.text for document in body.documents]

    def show(outputs: list[Any]) -> Json:
        order = sorted(range(len(outputs)), key=lambda index: -outputs[index].score)[: body.top_n or None]
        return {
            "results": [
                {"index": i, "document": {"text": texts[i]}, "relevance_score": outputs[i].score} for i in order
            ]
        }

    return PoolingReply(_scores(served, body, body.query, texts), served.model_name(body.model), show)
