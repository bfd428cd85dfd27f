"""The step loop. It speaks token ids."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from headrace.backends.protocol import Backend, Factory, Remote
from headrace.core.batch import Batch, Result
from headrace.core.errors import GenerationError
from headrace.core.request import Constraint, LogitsProcessor, Request, Update
from headrace.engine.encoding import MediaEncoder
from headrace.scheduler.endings import EndingScorer
from headrace.scheduler.logits_processor import ProcessedSampler
from headrace.scheduler.pooling import PoolingSequence
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import TokenSequence


class EngineCore:
    """For one thread at a time. Requests are added and aborted between steps."""

    def __init__(
        self,
        backend: Backend,
        factory: Factory,
        scheduler: Scheduler,
        encoder: MediaEncoder,
        facts: dict[str, Any],
        logprobs_mode: str,
    ) -> None:
        self._sampler = factory.sample
        self._logprobs_mode = logprobs_mode
        self.backend = backend
        self._remote = backend if isinstance(backend, Remote) else None
        self.scheduler = scheduler
        self._encoder = encoder
        self._endings = EndingScorer(scheduler, encoder.add)
        self._disk = scheduler.cache.disk
        self._facts = facts
        self._num_steps = 0
        self._in_flight: deque[Callable[[], list[Result]]] = deque()

    @property
    def has_requests(self) -> bool:
        """Apart from paused ones."""
        return len(self.scheduler.sequences) > len(self.scheduler.queues.paused) or self._encoder.has_work

    def add(
        self,
        request: Request,
        constraint: Constraint | None = None,
        processor: LogitsProcessor | None = None,
        caller: int = 0,
    ) -> None:
        """`processor` is called during `step`, once for each token that is generated. Callers take turns."""
        if request.endings:
            self._endings.add(request, caller)
            return
        sequence: TokenSequence
        if request.pooling:
            sequence = PoolingSequence(request, request.pooling)
        else:
            processed = None if processor is None else ProcessedSampler(processor, self._sampler)
            mode = "raw_logprobs" if request.is_beam else self._logprobs_mode  # beams are ranked by them
            sequence = TokenSequence(request, self.scheduler.max_length, constraint, processed, mode)
        sequence.caller = caller
        self._encoder.add(sequence)

    def set_paused(self, request_ids: Iterable[int], is_paused: bool) -> None:
        """A paused request gives up its blocks. Its output is the same once it goes on."""
        for request_id in request_ids:
            for sequence_id in self._endings.sequence_ids(request_id):
                self._encoder.set_paused(sequence_id, is_paused)

    def abort(self, request_id: int) -> None:
        """Ends a request and frees its blocks. One that has ended already is passed over."""
        for sequence_id in self._endings.sequence_ids(request_id):
            self._encoder.remove(sequence_id)
        self._endings.remove(request_id)

    def reset_prefix_cache(self, on_disk_too: bool = False) -> None:
        if self._disk and on_disk_too:
            self._disk.clear()
        self.finish_writes()
        self.scheduler.forget_prefixes()
        self._encoder.forget()

    def finish_writes(self) -> None:
        """Waits until the prefix cache on disk has all that has been computed, unless a rank has been lost."""
        if self._disk:
            with contextlib.suppress(GenerationError):
                self._disk.flush()

    def step(self) -> list[Update]:
        """Begins a step for each stage of the pipeline that has none, and finishes the oldest."""
        try:
            if self._encoder.has_work:
                self._encoder.advance()
            while (
                len(self._in_flight) < self.scheduler.max_steps_in_flight
                and (batch := self.scheduler.schedule()).chunks
            ):
                self._in_flight.append(self._begin(batch))
            updates = self.scheduler.update(self._in_flight.popleft()()) if self._in_flight else []
            if self._disk:
                self._disk.exchange(len(self._in_flight))
        except BaseException:
            self._in_flight.clear()
            self.scheduler.restart()
            self._encoder.restart()
            raise
        self._num_steps += 1
        return self._endings.join(self.scheduler.take_refusals() + updates)

    def check(self) -> None:
        """While idle. It raises if a rank has been lost."""
        if self._remote:
            self._remote.check()
        if self._disk:
            self._disk.exchange(0)

    def close(self) -> None:
        """Ends any other processes. Memory and threads go with the last reference."""
        self.finish_writes()
        self._encoder.close()
        if self._remote:
            self._remote.close()

    def _begin(self, batch: Batch) -> Callable[[], list[Result]]:
        return self._remote.begin_step(batch) if self._remote else partial(self.backend.step, batch)

    def stats(self) -> dict[str, Any]:
        scheduler, speculator = self.scheduler, self.scheduler.speculator
        return {
            **self._facts,
            "num_steps": self._num_steps,
            "num_running": len(scheduler.queues.running),
            "num_waiting": scheduler.queues.num_waiting + len(self._encoder.waiting),
            "kv_cache_tokens_in_use": scheduler.cache.num_tokens_in_use,
            "num_prompt_tokens": scheduler.num_prompt_tokens,
            "num_cached_tokens": scheduler.num_cached_tokens,
            "num_disk_queried_tokens": self._disk.num_queried_tokens if self._disk else 0,
            "num_disk_cached_tokens": self._disk.num_found_tokens if self._disk else 0,
            "disk_cache_bytes": self._disk.num_bytes if self._disk else 0,
            "num_generated_tokens": scheduler.num_generated_tokens,
            "num_preemptions": scheduler.num_preemptions,
            "num_adapter_loads": scheduler.cache.adapters.num_loads if scheduler.cache.adapters else 0,
            "num_encoded_items": self._encoder.num_encoded,
            "tower_weight_bytes": self._encoder.num_weight_bytes,
            "num_drafts": speculator.num_drafts if speculator else 0,
            "num_draft_tokens": speculator.num_draft_tokens if speculator else 0,
            "num_accepted_draft_tokens": speculator.num_accepted_tokens if speculator else 0,
            "num_accepted_by_position": list(speculator.num_accepted_by_position) if speculator else [],
        }
