"""vLLM's `LLMEngine`, for callers that run the steps themselves."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from headrace.api.engine_args import EngineArgs, keywords_of
from headrace.api.local_engine import LocalEngine, LocalSubmission
from headrace.api.named_request import NamedRequest, check_new_id, listed_ids
from headrace.api.training import TrainingMethods
from headrace.core.log import logger
from headrace.core.lora_request import LoRARequest
from headrace.core.metrics import Metric
from headrace.core.outputs import RequestOutput
from headrace.core.pooling import PoolingOutput, PoolingParams, PoolingRequestOutput
from headrace.core.prompts import PromptType
from headrace.core.sampling_params import SamplingParams
from headrace.frontend.outputs import Progress
from headrace.text.tokenizer import Tokenizer


class LLMEngine(TrainingMethods):
    """For one thread at a time. Add requests, and call `step` while there are unfinished ones."""

    def __init__(self, engine_args: EngineArgs) -> None:
        keywords = keywords_of(engine_args)
        self._engine = LocalEngine(keywords.pop("model"), keywords)
        self._unfinished: dict[str, tuple[NamedRequest, LocalSubmission]] = {}
        self._inbox: deque[Progress] = deque()  # of all the requests. It is empty between steps, unless Ctrl-C came

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLMEngine":
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
    ) -> str:
        """Returns the id. The metrics count from this call, whatever `arrival_time` says."""
        check_new_id(request_id, self._unfinished)
        request = NamedRequest(
            self._engine.inputs, request_id, prompt, params, lora_request, tokenization_kwargs, priority
        )
        submission = self._engine.submission([request.generation])
        submission.inbox = self._inbox
        submission.begin()
        self._unfinished[request_id] = request, submission
        return request_id

    def step(self) -> list[RequestOutput | PoolingRequestOutput[PoolingOutput]]:
        """Runs one step, and returns an output for each request that has something to show.

        A request that fails ends with the finish reason "error", and its cause is logged.
        """
        outputs = []
        self._engine.step()
        news: dict[str, list[Progress]] = {}
        while self._inbox:
            progress = self._inbox.popleft()
            request_id = progress.generation.result.request_id
            if (entry := self._unfinished.get(request_id)) and entry[0].generation is progress.generation:
                news.setdefault(request_id, []).append(progress)
        for request_id, own in news.items():
            request, submission = self._unfinished[request_id]
            if submission.finished:
                del self._unfinished[request_id]
            if submission.finished and request.generation.error:
                logger.error("The request %r failed. %s", request_id, request.generation.error)
            if output := request.output(own):
                outputs.append(output)
        return outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """They give no further output. Ids that are not in use are passed over."""
        for request_id in listed_ids(request_ids):
            if entry := self._unfinished.pop(request_id, None):
                entry[1].cancel()

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def get_tokenizer(self) -> Tokenizer:
        return self._engine.inputs.tokenizer

    def get_metrics(self) -> list[Metric]:
        return self._engine.metrics()

    def reset_prefix_cache(self, reset_running_requests: bool = False, *, reset_connector: bool = False) -> bool:
        """As `LLM.reset_prefix_cache`."""
        self._engine.call("reset_prefix_cache", reset_connector)
        return True

    def stats(self) -> dict[str, Any]:
        return dict(self._engine.call("stats"))

    def shutdown(self) -> None:
        """Frees the weights, cache and threads now, as dropping the last reference would."""
        self.abort_request(list(self._unfinished))
        self._engine.close()
