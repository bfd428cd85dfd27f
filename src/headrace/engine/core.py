"""The step loop. It speaks token ids."""

import contextlib
import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, cast

from headrace.backends.protocol import Backend, Factory, Releasable, Remote, Threaded
from headrace.core.batch import Batch, Result
from headrace.core.errors import GenerationError, RequestError
from headrace.core.heap import give_back_freed
from headrace.core.request import Constraint, LogitsProcessor, Request, Update
from headrace.core.topology import Threads
from headrace.engine.encoding import MediaEncoder
from headrace.engine.reloading import Loaded, Reloader
from headrace.scheduler.endings import EndingScorer
from headrace.scheduler.logits_processor import ProcessedSampler
from headrace.scheduler.pooling import PoolingSequence
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import TokenSequence

if TYPE_CHECKING:
    from headrace.weights.snapshot import Snapshot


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
        *,
        reloader: Reloader | None = None,
    ) -> None:
        self._sampler = factory.sample
        self._logprobs_mode = logprobs_mode
        self._reloader = reloader
        self._earlier_counts: dict[str, Any] = {}  # of the loads before this one
        self._thread_share = 0  # none has been set
        self._num_steps = 0
        self._in_flight: deque[Callable[[], list[Result]]] = deque()
        self._install(Loaded(backend, scheduler, encoder, facts))

    def _install(self, loaded: Loaded) -> None:
        self.backend, self.scheduler, self._encoder, self._facts = loaded
        self._remote = self.backend if isinstance(self.backend, Remote) else None
        self._endings = EndingScorer(self.scheduler, self._encoder.add)
        self._disk = self.scheduler.cache.disk
        self._is_loaded = True  # and otherwise it has no back end, scheduler or encoder
        if self._thread_share:
            self.set_thread_share(self._thread_share)

    @property
    def has_requests(self) -> bool:
        """Apart from paused ones."""
        return self._is_loaded and (
            len(self.scheduler.sequences) > len(self.scheduler.queues.paused) or self._encoder.has_work
        )

    def add(
        self,
        request: Request,
        constraint: Constraint | None = None,
        processor: LogitsProcessor | None = None,
        caller: int = 0,
    ) -> None:
        """`processor` is called during `step`, once for each token that is generated. Callers take turns."""
        if not self._is_loaded:  # then it has been aborted on its way here
            return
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
        for request_id in request_ids if self._is_loaded else ():
            for sequence_id in self._endings.sequence_ids(request_id):
                self._encoder.set_paused(sequence_id, is_paused)

    def abort(self, request_id: int) -> None:
        """Ends a request and frees its blocks. One that has ended already is passed over."""
        if not self._is_loaded:
            return
        for sequence_id in self._endings.sequence_ids(request_id):
            self._encoder.remove(sequence_id)
        self._endings.remove(request_id)

    def reset_prefix_cache(self, on_disk_too: bool = False) -> None:
        if not self._is_loaded:
            if on_disk_too:
                raise RequestError(
                    "The prefixes on disk cannot be deleted while the engine sleeps. Call wake_up first."
                )
            return
        if self._disk and on_disk_too:
            self._disk.clear()
        self.finish_writes()
        self.scheduler.forget_prefixes()
        self._encoder.forget()

    def set_thread_share(self, count: int) -> None:
        """Steps use at most so many of the engine's threads, while other engines have the rest of the cores."""
        self._thread_share = count
        if self._is_loaded and isinstance(self.backend, Threaded):
            prefill, decode = self._facts["num_threads"], self._facts["num_decode_threads"]
            self.backend.set_threads(Threads(min(count, prefill), min(count, decode)))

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
        elif self._reloader:
            self._reloader.site.check()
        if self._disk:
            self._disk.exchange(0)

    def close(self) -> None:
        """Ends any other processes. Memory and threads go with the last reference."""
        self.finish_writes()
        if self._is_loaded:
            self._encoder.close()
        if self._remote:
            self._remote.close()
        if self._reloader:
            self._reloader.site.close()

    def check_weights(self, snapshot: "Snapshot") -> None:
        """It raises if they cannot be loaded, and changes nothing."""
        assert self._reloader
        self._reloader.check(snapshot)

    def check_sleep(self) -> None:
        """It raises if the engine could not wake from level 1."""
        assert self._reloader
        if self._is_loaded and not self._keeps_weights:
            self._reloader.check_reloadable()

    def set_state(self, snapshot: "Snapshot | None", sleep_level: int) -> None:
        """Has those weights, or with None the model's own, at that level. Every request must have ended.

        Old weights are freed before new ones are loaded, so after a failure it has none.
        """
        assert self._reloader
        is_new = not self._reloader.has(snapshot)
        if self._is_loaded and (is_new or sleep_level > self._keeps_weights):
            self._unload()
        elif self._is_loaded and sleep_level:
            self._release_cache()
        self._reloader.snapshot = snapshot
        if not (self._is_loaded or sleep_level):
            self._install(self._reloader.load())
            give_back_freed()
        elif is_new and snapshot:
            self._facts["fingerprint"] = self._reloader.check(snapshot).fingerprint(self._facts["isa"])

    @property
    def _keeps_weights(self) -> bool:
        """At level 1. Only the CPU back end's are in the host's memory, where that level leaves them."""
        return bool(self._facts["backend"] == "cpu")

    def _release_cache(self) -> None:
        self._end_requests()
        self.scheduler.restart()
        self.reset_prefix_cache()
        cast(Releasable, self.backend).release_cache()
        give_back_freed()

    def _unload(self) -> None:
        assert self._reloader
        self._end_requests()
        self._earlier_counts = self._counts()
        self._encoder.close()
        self._is_loaded, self._remote, self._disk = False, None, None
        backend = weakref.ref(self.backend)
        del self.backend, self.scheduler, self._encoder, self._endings
        if backend():  # and only then, since a collection takes long in a trainer's process
            gc.collect()
        self._reloader.site.unload()
        give_back_freed()

    def _end_requests(self) -> None:
        """Steps of aborted requests may still be in flight."""
        for request_id in list(self.scheduler.sequences):
            self.abort(request_id)
        while self._in_flight:
            self.step()
        self.finish_writes()

    def _begin(self, batch: Batch) -> Callable[[], list[Result]]:
        return self._remote.begin_step(batch) if self._remote else partial(self.backend.step, batch)

    def stats(self) -> dict[str, Any]:
        is_loaded = self._is_loaded
        return {
            **self._facts,
            "num_steps": self._num_steps,
            "num_running": len(self.scheduler.queues.running) if is_loaded else 0,
            "num_waiting": self.scheduler.queues.num_waiting + len(self._encoder.waiting) if is_loaded else 0,
            "kv_cache_tokens_in_use": self.scheduler.cache.num_tokens_in_use if is_loaded else 0,
            "disk_cache_bytes": self._disk.num_bytes if self._disk else 0,
            "swap_bytes": swap.num_bytes if is_loaded and (swap := self.scheduler.cache.swap) else 0,
            "tower_weight_bytes": self._encoder.num_weight_bytes if is_loaded else 0,
            **(self._counts() if is_loaded else self._earlier_counts),
        }

    def _counts(self) -> dict[str, Any]:
        """Since the engine started."""
        scheduler, speculator = self.scheduler, self.scheduler.speculator
        counts: dict[str, Any] = {
            "num_prompt_tokens": scheduler.num_prompt_tokens,
            "num_cached_tokens": scheduler.num_cached_tokens,
            "num_disk_queried_tokens": self._disk.num_queried_tokens if self._disk else 0,
            "num_disk_cached_tokens": self._disk.num_found_tokens if self._disk else 0,
            "num_generated_tokens": scheduler.num_generated_tokens,
            "num_preemptions": scheduler.num_preemptions,
            "num_swaps": scheduler.cache.swap.num_swaps if scheduler.cache.swap else 0,
            "num_adapter_loads": scheduler.cache.adapters.num_loads if scheduler.cache.adapters else 0,
            "num_encoded_items": self._encoder.num_encoded,
            "num_drafts": speculator.num_drafts if speculator else 0,
            "num_draft_tokens": speculator.num_draft_tokens if speculator else 0,
            "num_accepted_draft_tokens": speculator.num_accepted_tokens if speculator else 0,
            "num_accepted_by_position": list(speculator.num_accepted_by_position) if speculator else [],
        }
        for name, earlier in self._earlier_counts.items():
            is_list = isinstance(earlier, list)
            counts[name] = (
                list(map(sum, zip_longest(earlier, counts[name], fillvalue=0))) if is_list else earlier + counts[name]
            )
        return counts
