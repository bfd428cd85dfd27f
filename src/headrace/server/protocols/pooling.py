"""/v1/embeddings, and vLLM's /classify, /score, /v1/rerank and /pooling."""

import base64
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic

from headrace.core.pooling import PoolingParams
from headrace.engine.pooler import Pooler, PoolingBatch
from headrace.server import limits
from headrace.server.job import Job, new_id
from headrace.server.protocols.common import Body, Json, Reply, check, prompts_of
from headrace.server.service import Service


class PoolingBody(Body):
    unsupported: ClassVar[tuple[str, ...]] = ("truncate_prompt_tokens", "messages")

    add_special_tokens: bool = True
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None

    def pooler(self, service: Service) -> Pooler:
        params = PoolingParams(dimensions=self.dimensions, normalize=self.normalize, use_activation=self.use_activation)
        return Pooler(service.frontend, params, add_special_tokens=self.add_special_tokens)


class InputBody(PoolingBody):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"


class ScoreBody(PoolingBody):
    text_1: str | list[Any] = pydantic.Field(validation_alias=pydantic.AliasChoices("text_1", "queries"))
    text_2: str | list[Any] = pydantic.Field(validation_alias=pydantic.AliasChoices("text_2", "documents"))
    instruction: str | None = None


class RerankBody(PoolingBody):
    query: str
    documents: list[Any]
    top_n: int = 0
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


def _listing(service: Service, body: Body, batch: PoolingBatch[Any], entry: Callable[[Any], Json]) -> PoolingReply:
    def show(outputs: list[Any]) -> Json:
        return {"data": [{"index": index, **entry(output)} for index, output in enumerate(outputs)]}

    return PoolingReply(batch, service.model_name(body.model), show)


def _encoded(values: Any, body: InputBody) -> Any:
    array = np.asarray(values, "<f4")
    return base64.b64encode(array.tobytes()).decode() if body.encoding_format == "base64" else array.tolist()


def embed(service: Service, body: InputBody) -> PoolingReply:
    batch = body.pooler(service).embed(prompts_of(body.input))
    return _listing(
        service, body, batch, lambda one: {"object": "embedding", "embedding": _encoded(one.embedding, body)}
    )


def reward(service: Service, body: InputBody) -> PoolingReply:
    batch = body.pooler(service).reward(prompts_of(body.input))
    return _listing(service, body, batch, lambda one: {"object": "pooling", "data": _encoded(one.data, body)})


def classify(service: Service, body: InputBody) -> PoolingReply:
    pooler = body.pooler(service)

    def entry(one: Any) -> Json:
        return {"label": pooler.labels[int(np.argmax(one.probs))], "probs": one.probs, "num_classes": len(one.probs)}

    return _listing(service, body, pooler.classify(prompts_of(body.input)), entry)


def score(service: Service, body: ScoreBody) -> PoolingReply:
    limits.at_most("documents", len(body.text_2) if isinstance(body.text_2, list) else 1, limits.MAX_SEQUENCES)
    batch = body.pooler(service).score(body.text_1, body.text_2, body.instruction)
    return _listing(service, body, batch, lambda one: {"object": "score", "score": one.score})


def rerank(service: Service, body: RerankBody) -> PoolingReply:
    limits.at_most("documents", len(body.documents), limits.MAX_SEQUENCES)
    count = check.integer("top_n", body.top_n, 0) or None
    texts = [document.get("text") if isinstance(document, dict) else document for document in body.documents]

    def show(outputs: list[Any]) -> Json:
        order = sorted(range(len(outputs)), key=lambda index: -outputs[index].score)[:count]
        return {
            "results": [
                {"index": i, "document": {"text": texts[i]}, "relevance_score": outputs[i].score} for i in order
            ]
        }

    return PoolingReply(
        body.pooler(service).score(body.query, texts, body.instruction), service.model_name(body.model), show
    )
