"""/api/embed, and the older /api/embeddings."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import pydantic

from headrace.core.checks import Range
from headrace.core.indexed import map_indexed
from headrace.core.pooling import EmbeddingOutput, PoolingParams
from headrace.core.schema import Items, Sized, Within
from headrace.frontend.pooling import Pooler, PoolingBatch
from headrace.frontend.prompts import PromptTooLong
from headrace.server import limits
from headrace.server.job import Job
from headrace.server.protocols.common import Json, Reply
from headrace.server.protocols.ollama.bodies import OllamaBody
from headrace.server.protocols.ollama.lines import totals
from headrace.server.served_model import ServedModel, num_bytes_of


class _VectorsBody(OllamaBody):
    cache_salt: str = pydantic.Field("", max_length=limits.MAX_SALT_CHARACTERS)

    def batch(
        self, served: ServedModel, texts: list[str], *, dimensions: int = 0, normalize: bool | None = None
    ) -> PoolingBatch[EmbeddingOutput]:
        """More dimensions than the model has are all of them."""
        model, context = served.inputs.model, self.options.context_length(served)
        model.task.require("embed")
        width, sizes = model.task.pooled_width(model.output_width), list(map(num_bytes_of, texts))
        limits.at_most("numbers in its vectors", len(texts) * width, limits.MAX_CORPUS_NUMBERS)
        limits.at_most("bytes of text", sum(sizes), limits.MAX_CORPUS_BYTES)
        map_indexed(partial(served.check_text, 0), sizes, "Input")
        params = PoolingParams(
            dimensions=min(dimensions, width) or None,
            normalize=normalize,
            truncate_prompt_tokens=context if self.truncate else limits.MAX_PROMPT_TOKENS,
        )
        try:
            batch = Pooler(served.inputs, params, cache_salt=self.cache_salt).embed(texts)
            lengths = [len(generation.result.prompt_token_ids) for generation in batch.generations]
        except PromptTooLong as error:
            lengths = [max(error.num_tokens, context + 1)]
        if (length := max(lengths)) > context:
            message = f"An input has {length} tokens, but the maximum context length is {context} tokens."
            raise PromptTooLong(f"{message} Shorten it, or set truncate to true.", length, context)
        limits.at_most("tokens", sum(lengths), limits.MAX_PROMPT_TOKENS)
        return batch


class OllamaEmbedBody(_VectorsBody):
    input: str | Annotated[Items[str], Sized("text", limits.MAX_CORPUS_TEXTS)] = ""
    dimensions: Annotated[int, Within(Range(int, 0))] = 0

    @classmethod
    def is_empty(cls, data: Json) -> bool:
        return data.get("input") in (None, "", [])

    @classmethod
    def empty_reply(cls, model: str, done_reason: str) -> Json:
        return {"model": model, "embeddings": []}


class OllamaEmbeddingsBody(_VectorsBody):
    prompt: str = ""

    @classmethod
    def is_empty(cls, data: Json) -> bool:
        return data.get("prompt") in (None, "")

    @classmethod
    def empty_reply(cls, model: str, done_reason: str) -> Json:
        return {"embedding": []}


class VectorsReply(Reply):
    """`show` makes the reply of the job and its vectors."""

    def __init__(
        self, batch: PoolingBatch[EmbeddingOutput], model: str, show: Callable[[Job, list[list[float]]], Json]
    ) -> None:
        super().__init__(Job(batch.generations), model)
        self._batch = batch
        self._show = show

    def whole(self) -> Json:
        return self._show(self.job, [result.outputs.embedding for result in self._batch.results()])


def embed(served: ServedModel, body: OllamaEmbedBody) -> VectorsReply | Json:
    """Every vector has length 1, whatever the model's files say."""
    name = body.reply_name(served)
    if not body.input:
        return body.empty_reply(name, "load")
    texts = [body.input] if isinstance(body.input, str) else body.input
    batch = body.batch(served, texts, dimensions=body.dimensions, normalize=True)
    return VectorsReply(batch, name, lambda job, vectors: {"model": name, "embeddings": vectors, **totals(job)})


def embed_one(served: ServedModel, body: OllamaEmbeddingsBody) -> VectorsReply | Json:
    if not body.prompt:
        return body.empty_reply(body.reply_name(served), "load")
    batch = body.batch(served, [body.prompt])
    return VectorsReply(batch, body.reply_name(served), lambda _, vectors: {"embedding": vectors[0]})
