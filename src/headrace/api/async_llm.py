"""vLLM's `AsyncLLM`: the asyncio interface, to an engine in a process of its own."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.api.async_submission import AsyncSubmission
from headrace.api.controls import BackgroundDriver, Controls
from headrace.api.engine_args import EngineArgs, keywords_of
from headrace.api.named_request import NamedRequest, check_new_id, listed_ids
from headrace.api.training import AsyncTrainingMethods
from headrace.core.checks import Checker
from headrace.core.errors import EngineDeadError, GenerationError, HeadraceError, OptionError, RequestError
from headrace.core.lora_request import LoRARequest
from headrace.core.metrics import Metric
from headrace.core.options import EngineOptions
from headrace.core.outputs import RequestOutput
from headrace.core.pooling import PoolingOutput, PoolingParams, PoolingRequestOutput
from headrace.core.prompts import PromptType
from headrace.core.request import Request, Update
from headrace.core.sampling_params import SamplingParams, split_processors
from headrace.engine.client import EngineClient, NoReplicaError, RemoteClient
from headrace.engine.clients import start_client
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.metrics import Metrics
from headrace.frontend.outputs import OutputProcessor
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.core.transcript import Transcript, TranscriptionParams

Delivery = tuple[AsyncSubmission, Update | HeadraceError]

_check = Checker(RequestError)


class AsyncLLM(AsyncTrainingMethods):
    """A loaded model. It is made outside an event loop or inside one, and any number of loops may use it.

    The server also uses `inputs`, `client`, `controls`, `submit`, `fail_all`, `num_sequences` and `submission_sizes`,
    which are not public.
    """

    def __init__(self, engine_args: EngineArgs | RemoteClient) -> None:
        """It returns when the model has loaded. The server gives it an engine that has already begun to load."""
        self.client, processors = _start_engine(engine_args)
        tokenization = self.client.wait_until_loaded()
        self._close = weakref.finalize(self, self.client.close)
        self.inputs = InputProcessor(tokenization, self.client.stats["max_sequence_len"], processors)
        self._metrics = Metrics()
        self._routes: dict[int, AsyncSubmission] = {}
        self._named: dict[str, _Ticket] = {}
        self._reader = ThreadPoolExecutor(1)  # one, so that prompts get their seeds in the order of their calls
        driver = BackgroundDriver(self.client, self.client.check_alive, partial(_route, self._routes))
        self.controls = Controls(self.client, driver, tokenization.model, partial(_stamp, self.client, self._routes))
        threading.Thread(target=_deliver_updates, args=(self.controls.gate, self._routes), daemon=True).start()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "AsyncLLM":
        return cls(engine_args)

    def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs of the parameters' `output_kind`. Cancelling the task or dropping the generator aborts it."""
        if not isinstance(sampling_params, SamplingParams):
            _check.refuse("sampling_params", sampling_params, "a headrace.SamplingParams")
        _check_importable(_check, sampling_params.logits_processors or ())
        return self._stream(request_id, prompt, sampling_params, lora_request, tokenization_kwargs, priority)

    def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: LoRARequest | None = None,
        *,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[PoolingRequestOutput[PoolingOutput], None]:
        """Yields one result, with `outputs.data`, unless it is aborted."""
        if not isinstance(pooling_params, PoolingParams):
            _check.refuse("pooling_params", pooling_params, "a headrace.PoolingParams")
        return self._stream(request_id, prompt, pooling_params, lora_request, tokenization_kwargs, priority)

    async def transcribe(self, audio: Any, params: "TranscriptionParams | None" = None) -> "Transcript":
        """As `LLM.transcribe`, for one sound. Cancelling the task aborts it."""
        from headrace.api.transcribing import transcribe_async

        self.client.check_alive()
        return await transcribe_async(self, audio, params)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each generator yields a last output with the finish reason "abort". Ids not in use are passed over."""
        for name in listed_ids(request_id):
            if ticket := self._named.pop(name, None):
                ticket.abort()

    async def check_health(self) -> None:
        """It raises if the engine has ended, or is stopped or stuck."""
        self.client.check_health()

    async def reset_prefix_cache(self, reset_running_requests: bool = False, *, reset_connector: bool = False) -> bool:
        """As `LLM.reset_prefix_cache`."""
        await asyncio.to_thread(self.client.call, "reset_prefix_cache", reset_connector)
        return True

    async def stats(self) -> dict[str, Any]:
        """As `LLM.stats`, once the engine has taken in every earlier request and abort."""
        return dict(await asyncio.to_thread(self.client.call, "stats"))

    def get_metrics(self) -> list[Metric]:
        """As of the latest step."""
        return self._metrics.snapshot(self.inputs.model.options.model, self.client.stats, self.num_sequences)

    def get_tokenizer(self) -> Tokenizer:
        return self.inputs.tokenizer

    @property
    def errored(self) -> bool:
        return not self._close.alive or self.client.ended.done()

    @property
    def is_running(self) -> bool:
        return not self.errored

    def shutdown(self) -> None:
        """Ends the engine's process, as dropping the last reference would. Unfinished requests get EngineDeadError."""
        self._close()

    @property
    def num_sequences(self) -> int:
        return len(self._routes)

    def submission_sizes(self) -> list[int]:
        """The unfinished sequences of each call that has any."""
        return [submission.num_unfinished for submission in set(self._routes.copy().values())]

    def submit(self, outputs: OutputProcessor) -> AsyncSubmission:
        """Starts requests that `inputs` has made."""
        submission = AsyncSubmission(outputs, self.controls.gate, self._routes, self._metrics)
        submission.begin()
        return submission

    def fail_all(self, error: HeadraceError) -> None:
        _fail_all(self._routes, error)

    def _stream(
        self, request_id: str, prompt: PromptType, params: object, *others: object
    ) -> AsyncGenerator[Any, None]:
        ticket = _Ticket()
        generator = self._run(ticket, request_id, prompt, params, *others)
        ticket.generator = weakref.ref(generator)
        return generator

    async def _run(
        self, ticket: "_Ticket", request_id: str, prompt: PromptType, params: object, *others: object
    ) -> AsyncGenerator[Any, None]:
        self.client.check_alive()
        earlier = self._named.get(request_id) if isinstance(request_id, str) else None
        # A generator that has been dropped is closed only at a later turn of the loop, but its id is free at once.
        check_new_id(request_id, [request_id] if earlier and earlier.generator() else [])
        self._named[request_id] = ticket
        try:
            loop = asyncio.get_running_loop()
            request = await loop.run_in_executor(self._reader, self._read, request_id, prompt, params, *others)
            generation = request.generation
            with self.submit(OutputProcessor([generation])) as submission:
                ticket.attach(submission)
                while not submission.finished:
                    news = [progress async for progress in submission.progress()]
                    if generation.error:
                        raise GenerationError(generation.error, [generation.result])
                    if submission.finished:
                        self._release(request_id, ticket)  # the caller may stop at the last output
                    is_aborted_pooling = isinstance(params, PoolingParams) and not generation.pooled
                    if news and not is_aborted_pooling and (output := request.output(news)):
                        yield output
        finally:
            self._release(request_id, ticket)

    def _read(self, request_id: str, prompt: PromptType, *others: object) -> NamedRequest:
        request = NamedRequest(self.inputs, request_id, prompt, *others)
        self.inputs.tokenization.constraint(request.generation.requests[0])  # a bad grammar is refused before it runs
        return request

    def _release(self, request_id: str, ticket: "_Ticket") -> None:
        if self._named.get(request_id) is ticket:
            del self._named[request_id]


AsyncLLMEngine = AsyncLLM  # vLLM has both names


class _Ticket:
    """Holds a request's id from before its prompt has been read, so that an early abort is not lost."""

    def __init__(self) -> None:
        self.generator: weakref.ref[AsyncGenerator[Any, None]]
        self._submission: AsyncSubmission | None = None
        self._is_aborted = False

    def attach(self, submission: AsyncSubmission) -> None:
        self._submission = submission
        if self._is_aborted:
            self.abort()

    def abort(self) -> None:
        self._is_aborted = True
        if submission := self._submission:
            _deliver([(submission, update) for update in submission.abort()])


def _start_engine(engine_args: EngineArgs | RemoteClient) -> tuple[RemoteClient, Sequence[Any]]:
    """It also returns the logits processors for all requests."""
    if isinstance(engine_args, RemoteClient):
        return engine_args, ()
    keywords, processors = split_processors(keywords_of(engine_args))
    _check_importable(Checker(OptionError), processors)
    return start_client(EngineOptions.from_keywords(keywords)), processors


def _check_importable(check: Checker, processors: Iterable[object]) -> None:
    for processor in processors:
        if not isinstance(processor, str):
            expected = "an import path such as 'module:name', since AsyncLLM's engine has a process of its own"
            check.refuse("each of logits_processors", processor, expected)


def _deliver_updates(client: EngineClient, routes: dict[int, AsyncSubmission]) -> None:
    """A thread's whole life. It has no reference to the `AsyncLLM`, which may therefore be dropped."""
    while True:
        try:
            _route(routes, client.updates())
        except NoReplicaError as error:
            client.abort(error.request_ids)
            _deliver([(owner, error) for owner in {routes.get(one) for one in error.request_ids} if owner])
        except EngineDeadError as error:
            return _fail_all(routes, error)


def _stamp(client: RemoteClient, routes: dict[int, AsyncSubmission], requests: Sequence[Request]) -> None:
    if requests and (owner := routes.get(requests[0].id)):
        owner.outputs.fingerprint = client.stats["fingerprint"]


def _route(routes: dict[int, AsyncSubmission], updates: list[Update]) -> None:
    _deliver([(owner, update) for update in updates if (owner := routes.get(update.request_id))])


def _fail_all(routes: dict[int, AsyncSubmission], error: HeadraceError) -> None:
    _deliver([(submission, error) for submission in set(routes.copy().values())])


def _deliver(deliveries: Sequence[Delivery]) -> None:
    """From any thread. Each loop is woken once for a whole step."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Delivery]] = {}
    for delivery in deliveries:
        by_loop.setdefault(delivery[0].loop, []).append(delivery)
    for loop, own in by_loop.items():
        try:
            loop.call_soon_threadsafe(_fill_inboxes, own)
        except RuntimeError:  # the loop has been closed under its requests
            for submission, _ in own:
                submission.cancel()


def _fill_inboxes(deliveries: Sequence[Delivery]) -> None:
    for submission, update in deliveries:
        submission.receive(update)
