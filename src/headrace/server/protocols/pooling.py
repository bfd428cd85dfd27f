"""/v1/embeddings, and vLLM's /classify, /score, /v1/rerank and /pooling."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pydantic

from headrace.core.checks import Range
from headrace.core.pooling import DIMENSIONS_RANGE, PoolingParams
from headrace.core.schema import Items, Schema, Sized, Within
from headrace.frontend.pooling import Pooler, PoolingBatch
from headrace.frontend.reply import new_id
from headrace.server import limits
from headrace.server.job import Job
from headrace.server.protocols.common import Json, Reply, ScheduledBody
from headrace.server.protocols.fields import Prompts, Truncation, prompts_of
from headrace.server.served_model import ServedModel, num_bytes_of

_TOKENIZATION_FIELDS = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}
_SOME_TEXTS = Sized("text", limits.MAX_SEQUENCES, may_be_empty=False)
_Texts = str | Annotated[Items[str], _SOME_TEXTS]


class PoolingBody(ScheduledBody):
    unsupported: ClassVar[tuple[str, ...]] = (
        "chat_template",
        "chat_template_kwargs",
        "late_chunking_params",
        "max_tokens_per_doc",
        "max_tokens_per_query",
        "messages",
        "padding",
    )

    add_special_tokens: bool = True
    cache_salt: str = pydantic.Field("", max_length=limits.MAX_SALT_CHARACTERS)
    dimensions: Annotated[int, Within(DIMENSIONS_RANGE)] | None = None
    normalize: bool | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: Truncation = None
    truncation_side: Literal["left", "right"] | None = None

    def pooler(self, served: ServedModel) -> Pooler:
        params = PoolingParams(dimensions=self.dimensions, normalize=self.normalize, use_activation=self.use_activation)
        return Pooler(served.inputs, params, self.model_dump(include=_TOKENIZATION_FIELDS), cache_salt=self.cache_salt)


class InputBody(PoolingBody):
    unsupported: ClassVar[tuple[str, ...]] = (*PoolingBody.unsupported, "instruction")

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def prompts(self, served: ServedModel) -> list[Any]:
        prompts = prompts_of(self.input)
        served.check_prompts(prompts, may_truncate=self.truncate_prompt_tokens is not None)
        return prompts


class TaskBody(InputBody):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


class ScoreBody(PoolingBody):
    text_1: _Texts = pydantic.Field(validation_alias=pydantic.AliasChoices("text_1", "queries", "data_1"))
    text_2: _Texts = pydantic.Field(validation_alias=pydantic.AliasChoices("text_2", "documents", "items", "data_2"))
    instruction: str | None = None


class Document(Schema):
    text: str


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[Items[str | Document], _SOME_TEXTS]
    top_n: Annotated[int, Within(Range(int, 0))] = 0
    instruction: str | None = None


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


def embed(served: ServedModel, body: InputBody) -> PoolingReply:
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


def _scores(served: ServedModel, body: ScoreBody | RerankBody, queries: _Texts, documents: _Texts) -> PoolingBatch[Any]:
    queries, documents = ([given] if isinstance(given, str) else given for given in (queries, documents))
    is_paired = served.inputs.model.task.head != "embed"  # and so each document is read with its query
    repeats = len(documents) if is_paired and len(queries) == 1 else 1
    served.check_prompts([*queries, *documents], may_truncate=body.truncate_prompt_tokens is not None)
    instructions = len(documents) * num_bytes_of(body.instruction)
    served.check_text(repeats * sum(map(num_bytes_of, queries)) + sum(map(num_bytes_of, documents)) + instructions)
    return body.pooler(served).score(queries, documents, body.instruction)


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
