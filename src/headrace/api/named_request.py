"""A request under the id that its caller gave it, as `AsyncLLM` and `LLMEngine` take them."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.outputs import RequestOutput
from headrace.core.pooling import PoolingOutput, PoolingParams, PoolingRequestOutput
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.outputs import Progress
from headrace.frontend.pooling import Pooler, PoolingBatch

_check = Checker(RequestError)


class NamedRequest:
    """Making one tokenises its prompt and may read its adapter."""

    def __init__(
        self,
        inputs: InputProcessor,
        request_id: str,
        prompt: Any,
        params: object,
        lora_request: object,
        tokenization_kwargs: object,
        priority: object,
    ) -> None:
        inputs = inputs.for_lora_request(lora_request).with_priority(priority)
        self._pooling: PoolingBatch[PoolingOutput] | None = None
        if isinstance(params, PoolingParams):
            self._pooling = Pooler(inputs, params, tokenization_kwargs).encode([prompt])
            (self.generation,) = self._pooling.generations
        else:
            self.generation = inputs.read_generation(prompt, inputs.settings(params), tokenization_kwargs)
        self.generation.result.request_id = request_id

    def output(self, news: Sequence[Progress]) -> RequestOutput | PoolingRequestOutput[PoolingOutput] | None:
        """What the caller is shown after that progress. Pooling that has failed shows as a failed completion."""
        if self._pooling and self.generation.pooled:
            return self._pooling.results()[0]
        return self.generation.snapshot(news)


def check_new_id(request_id: object, in_use: Container[str]) -> None:
    if _check.text("request_id", request_id) in in_use:
        raise RequestError(f"The request id {show(request_id)} is in use by an unfinished request. Choose another.")


def listed_ids(given: str | Iterable[str]) -> list[str]:
    if not isinstance(given, Iterable):
        _check.refuse("request_id", given, "a string or a list of strings")
    return [given] if isinstance(given, str) else list(given)
