"""From a model's files to an engine that fits this machine, or the ranks' machines."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from headrace.backends.protocol import Backend, Capacity, Factory, Remote
from headrace.core import heartbeat, resources
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.cache_groups import CacheAccess
from headrace.core.errors import ModelError, OptionError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.progress import progress_bar
from headrace.core.resources import format_bytes
from headrace.core.topology import Threads, Topology
from headrace.core.weight import Weight
from headrace.engine.core import EngineCore
from headrace.engine.drafting import MAX_DRAFT_COST, new_speculator, step_share
from headrace.engine.encoding import MediaEncoder
from headrace.engine.head_plan import plan_head
from headrace.engine.memory import DRAFT_STATES, Tenancy, lay_out_cache
from headrace.engine.reloading import Loaded, Reloader
from headrace.engine.site import FirstFit, Site
from headrace.engine.step_estimate import estimate_steps
from headrace.loading.model import Model
from headrace.loading.prepare import fingerprint, own_threads, prepare, source_opener, weight_cache
from headrace.program.program import Program
from headrace.scheduler.cache.adapter_slots import AdapterSlots
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.cost import StepCost
from headrace.scheduler.policy import StepLimits
from headrace.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from headrace.engine.draft_model import DraftModel
    from headrace.engine.head_drafter import HeadDrafter
    from headrace.engine.tower_runner import TowerRunner

_CPU_LEAD = 16  # more streams than this hardly add to a CPU's throughput, and each makes the step longer
_DEVICE_SWAP_GIB = 4  # as in vLLM. On a CPU that memory does more good in the cache itself
_CPU_STEP_SECONDS = 0.25  # other back ends have no default, since their results would then depend on the clock


def load_engine(
    model: Model,
    *,
    show_progress: bool = True,
    meanwhile: Callable[[], object] | None = None,
    expects_arrivals: bool = False,
) -> EngineCore:
    """`meanwhile` is called once, when the weights have begun to be read by other threads or processes.

    An engine `expects_arrivals` if requests can reach it from elsewhere in the middle of a step.
    """
    site = Site(model)
    with ExitStack() as on_failure:
        on_failure.callback(site.close)
        loaded = _Loader(site, model, expects_arrivals=expects_arrivals, show_progress=show_progress).load(meanwhile)
        on_failure.pop_all()
    reloader = Reloader(model, site, partial(_Loader, site, expects_arrivals=expects_arrivals, show_progress=False))
    backend, scheduler, encoder, facts = loaded
    return EngineCore(backend, site.factory, scheduler, encoder, facts, model.options.logprobs_mode, reloader=reloader)


@contextmanager
def _explaining_memory(options: EngineOptions) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelError(
            f"The system refused the memory for {options.model}. "
            f"Lower {'gpu_memory_utilization, ' * (options.backend != 'cpu')}kv_cache_tokens or "
            "max_num_batched_tokens, or use quantization='int4'."
        ) from None


def _disk_path(model: Model) -> Path | None:
    if not model.options.prefix_cache_dir:
        return None
    from headrace.engine.disk_cache import make_folder

    return make_folder(model.options.prefix_cache_dir, model)


def _load_tower(model: Model, factory: Factory, capacity: Capacity) -> "TowerRunner":
    from headrace.engine.tower_runner import TowerRunner

    return TowerRunner(model, factory, capacity)


class _Loader:
    """A draft model or head is never split: it runs in this process."""

    def __init__(self, site: Site, model: Model, *, expects_arrivals: bool, show_progress: bool) -> None:
        self._site, self._model, self._draft, self._layout = site, model, site.draft, site.layout
        self._expects_arrivals, self._show_progress = expects_arrivals, show_progress
        self._factory = site.factory
        self._log_level = logging.DEBUG if site.first_fit else logging.INFO  # a trainer loads again at every step
        with _explaining_memory(model.options):
            self._workers = site.workers()
            self._plan()

    def _plan(self) -> None:
        model, draft, layout, workers, factory = self._model, self._draft, self._layout, self._workers, self._factory
        first, show_progress = self._site.first_fit, self._show_progress
        self._disk_path = _disk_path(model)
        self._limits = first.limits if first else workers.limits(factory) if workers else [factory.limits(0)]
        self._program, self._source = prepare(model, show_progress=show_progress)
        self._drafting = prepare(draft, show_progress=show_progress) if draft else None
        self._head = plan_head(model, self._program, self._source, factory, self._limits[0], is_split=bool(workers))
        if self._head and self._head.is_asked:
            self._program = self._head.head.target
        self._shares = [self._program]
        if workers:
            from headrace.parallel.shares import split

            self._shares = split(self._program, layout)
        self._fit()
        if self._head and not self._head.is_asked:  # and so it takes no memory that the cache would have had
            if self._head.num_bytes > self._spare_bytes // 2:
                logger.info("The model's draft head is left out, for lack of memory.")
                self._head = None
            else:
                self._program = self._head.head.target
        self._num_threads = workers.num_threads if workers else [self._capacity.num_threads]

    def load(self, meanwhile: Callable[[], object] | None = None) -> Loaded:
        with _explaining_memory(self._model.options):
            return self._load(meanwhile)

    def fingerprint(self, isa: str) -> str:
        options = self._model.options
        numerics = options.backend if options.backend in ("cpu", "reference") else isa
        if options.logprobs_mode != "raw_logprobs":
            numerics += f", {options.logprobs_mode}"
        return fingerprint(self._model, self._program, self._source, numerics)

    def _load(self, meanwhile: Callable[[], object] | None) -> Loaded:
        weight_bytes, chores = self._factory.weight_bytes, [meanwhile]
        own = [
            *([] if self._workers else self._program.weights),
            *(self._drafting[0].weights if self._drafting else []),
            *(self._head.weights if self._head else []),
        ]
        with progress_bar(
            "Loading", sum(map(weight_bytes, own)), enabled=self._show_progress and bool(own), delay=0.5
        ) as advance:

            def on_loaded(weight: Weight | None) -> None:
                if chores and (chore := chores.pop()):
                    chore()
                advance(weight_bytes(weight) if weight else 0)
                heartbeat.beat()

            backend = self._load_backend(on_loaded)
            drafter = (
                self._head.load(backend, self._capacity, on_loaded)
                if self._head
                else self._load_drafter(backend, on_loaded)
            )
        scheduler, facts = self._scheduler(backend, drafter, self._expects_arrivals), self._facts(backend)
        for model in filter(None, (self._model, self._draft)):
            model.check_unchanged()
        return Loaded(backend, scheduler, self._encoder(backend, scheduler), facts)

    def _encoder(self, backend: Backend, scheduler: Scheduler) -> MediaEncoder:
        options = self._model.options
        capacity = replace(
            self._capacity, num_states=0, num_adapters=0, may_screen_head=False, warms_up=False, beside=backend
        )
        return MediaEncoder(
            scheduler,
            partial(_load_tower, self._model, self._factory, capacity),
            cache_bytes=int(options.encoder_cache_gb * 10**9),
            slice_seconds=options.max_step_seconds or _CPU_STEP_SECONDS,
            loads_beside=options.backend == "cpu",
        )

    def _scheduler(
        self, backend: Backend, drafter: "DraftModel | HeadDrafter | None", expects_arrivals: bool
    ) -> Scheduler:
        options, program = self._model.options, self._program
        cost = self._step_cost(program)
        speculator = new_speculator(self._model, drafter, cost)
        max_seconds = options.max_step_seconds
        if max_seconds is None and options.backend == "cpu":
            max_seconds = _CPU_STEP_SECONDS
        cache = CacheManager(
            self._cache_layout,
            prefix_caching=options.enable_prefix_caching and program.is_causal,
            adapters=self._adapter_slots(backend),
            draft=drafter.cache if drafter else None,
        )
        if self._disk_path:
            from headrace.engine.disk_cache import open_folder

            folder = open_folder(self._disk_path, self._model, program, self._source, backend.isa)
            cache.add_disk(folder, cast(CacheAccess, backend))
        if swap_bytes := self._swap_bytes():
            cache.add_swap(swap_bytes, cast(CacheAccess, backend))
        limits = StepLimits(
            max_rows=min(options.max_num_batched_tokens, self._capacity.max_rows - program.longest_span),
            max_num_seqs=options.max_num_seqs,
            num_stages=self._layout.num_stages,
            whole_prompts=not program.is_causal,
            max_lead=_CPU_LEAD if self._limits[0].device_bytes is None else None,
            max_seconds=max_seconds or math.inf,
            expects_arrivals=expects_arrivals,
        )
        overlaps = options.async_scheduling and isinstance(backend, Remote) and not (self._workers or speculator)
        return Scheduler(
            cache,
            limits,
            cost,
            max_model_len=self._model.max_model_len,
            speculator=speculator,
            overlaps=overlaps and not program.num_earlier_ids,
            num_earlier_ids=program.num_earlier_ids,
        )

    def _swap_bytes(self) -> int:
        """At most half of what the weights and the cache leave of the host's memory."""
        options, is_device = self._model.options, self._limits[0].device_bytes is not None
        gibibytes = _DEVICE_SWAP_GIB * is_device if options.swap_space is None else options.swap_space
        if not (gibibytes and options.can_copy_cache and self._program.is_causal):
            return 0
        spare_bytes = resources.available_memory() if is_device else max(0, self._spare_bytes)
        return min(int(gibibytes * 2**30) * self._layout.num_ranks, spare_bytes // 2)

    def _step_cost(self, program: Program) -> StepCost:
        num_threads = sum(self._num_threads[: self._layout.tensor_size])
        return StepCost(estimate_steps(program, self._factory.weight_bytes, num_threads))

    def _fit(self) -> None:
        """Decides the cache's layout and the back end's capacity."""
        model, options, weight_bytes = self._model, self._model.options, self._factory.weight_bytes
        draft, first = self._drafting[0] if self._drafting else None, self._site.first_fit
        host_bytes = first.host_bytes if first else resources.available_memory()
        tenancies = [
            Tenancy(
                host.available_memory, [self._shares[rank] for rank in host.ranks], weight_bytes, host_name=host.name
            )
            for host in (self._workers.hosts if self._workers else ())
        ] or [Tenancy(host_bytes, self._shares, weight_bytes)]
        tenancies = [
            Tenancy(limits.device_bytes, [share], weight_bytes, host_name=f"device {index}", is_device=True)
            for index, (limits, share) in enumerate(zip(self._limits, self._shares, strict=True))
            if limits.device_bytes is not None
        ] or tenancies
        head_bytes = self._head.num_bytes if self._head and self._head.is_asked else 0
        tenancies[0] = replace(
            tenancies[0], draft=draft, runs_tower=True, available_bytes=tenancies[0].available_bytes - head_bytes
        )
        num_blocks, num_states = map(min, zip(*(one.size_caches(model) for one in tenancies), strict=True))
        if first and not tenancies[0].is_device:  # a host's cache leaves as much again free, for larger weights
            num_blocks, num_states = first.cache_sizes
        context, limits = min(model.max_model_len, num_blocks * BLOCK_TOKENS), self._limits[0]
        for most in (limits.max_context, None if self._program.is_causal else limits.max_rows):
            if most and context > most:
                raise OptionError(
                    f"The back end {options.backend!r} takes up to {most} tokens. Set max_model_len={most}."
                )
        rows = max(options.max_num_batched_tokens, 0 if self._program.is_causal else context)
        span = self._program.longest_span  # by which one step may go beyond its rows
        if limits.max_rows and limits.max_rows <= span:
            raise OptionError(
                f"The back end {options.backend!r} takes up to {limits.max_rows} tokens in a step, and an image of "
                f"{options.model} needs over {span}. Use another back end, or give the plug-in a larger bucket."
            )
        max_rows = min(min(rows, num_blocks * BLOCK_TOKENS) + span, limits.max_rows or rows + span)
        self._num_blocks = num_blocks  # that every group can have at once
        self._cache_layout = replace(
            lay_out_cache(model, self._program, num_blocks, num_states, max_rows, limits),
            num_holders=self._layout.num_holders(self._program),
        )
        if first and self._cache_layout.max_length < first.max_length:
            raise ModelError(
                f"These weights leave a cache for {self._cache_layout.max_length} tokens of a sequence, where the "
                f"earlier ones left {first.max_length}. Give them the earlier ones' type, or set max_model_len."
            )
        fit = FirstFit(self._limits, host_bytes, (num_blocks, num_states), self._cache_layout.max_length)
        self._site.first_fit = first or fit
        cache_bytes = self._cache_layout.budget_bytes + num_states * self._program.state_bytes
        self._spare_bytes = tenancies[0].available_bytes - tenancies[0].num_weight_bytes - cache_bytes
        threads = self._choose_threads()
        self._capacity = Capacity(
            max_rows=max_rows,
            max_context=self._cache_layout.max_length,
            num_states=num_states,
            num_blocks=self._cache_layout.num_blocks,
            num_adapters=options.max_loras * options.enable_lora,
            num_threads=threads.prefill,
            num_decode_threads=threads.decode,
            may_screen_head=options.enable_head_screening and all(one.has_room_for_screen(model) for one in tenancies),
            weight_cache=weight_cache(model),
        )

    def _choose_threads(self) -> Threads:
        """Of this process. A count that the user gives is for every step."""
        options = self._model.options
        if options.num_threads is None and options.backend == "cpu" and not self._workers:
            return Topology.read().threads()
        count = own_threads(options)
        return Threads(count, count)

    def _load_backend(self, on_loaded: Callable[[Weight | None], None]) -> Backend:
        if not self._workers:
            return self._factory(self._program, self._source, self._capacity, on_loaded)
        from headrace.parallel.backend import SplitBackend

        backend = SplitBackend(self._workers, self._layout, self._program)
        snapshot = self._model.snapshot
        copies = backend.share(snapshot) if snapshot else [None] * len(self._shares)
        openers = [source_opener(self._model, self._source, copy) for copy in copies]
        finish = backend.begin_loading(self._factory, self._shares, self._source, openers, self._capacity)
        logger.log(self._log_level, "Loading on %d ranks.", len(self._shares))
        on_loaded(None)
        finish()
        return backend

    def _load_drafter(self, backend: Backend, on_loaded: Callable[[Weight], None]) -> "DraftModel | None":
        if not (self._draft and self._drafting and (speculation := self._model.options.speculation)):
            return None
        from headrace.engine.draft_model import DraftModel

        program, source = self._drafting
        max_rows = self._capacity.max_rows
        layout = lay_out_cache(self._draft, program, self._num_blocks, DRAFT_STATES, max_rows, self._limits[0])
        capacity = replace(
            self._capacity,
            num_blocks=layout.num_blocks,
            num_states=layout.num_states,
            num_adapters=0,
            beside=backend,
            weight_cache=weight_cache(self._draft),
        )
        return DraftModel(
            self._draft,
            self._factory(program, source, capacity, on_loaded),
            layout,
            speculation.num_speculative_tokens,
            min(MAX_DRAFT_COST, step_share(self._step_cost(program), self._step_cost(self._program))),
            self._model.shape.vocab.size,
        )

    def _adapter_slots(self, backend: Backend) -> AdapterSlots | None:
        if not self._capacity.num_adapters:
            return None
        from headrace.loading.adapter_loader import AdapterLoader

        return AdapterSlots(
            self._capacity.num_adapters, AdapterLoader(self._model, self._program, self._source, backend)
        )

    def _facts(self, backend: Backend) -> dict[str, Any]:
        name, num_threads = self._model.options.backend, self._num_threads[0]
        rank_bytes = [sum(map(self._factory.weight_bytes, share.weights)) for share in self._shares]
        cache_tokens = self._cache_layout.num_tokens
        token_bytes = sum(share.cache_bytes_per_token for share in self._shares)
        logger.log(
            self._log_level,
            "%s of weights, %s%d thread%s (%s), a KV cache of %d tokens (up to %s%s).",
            format_bytes(sum(rank_bytes)),
            f"{len(rank_bytes)} ranks of " if self._workers else "",
            num_threads,
            "" if num_threads == 1 else "s",
            backend.isa,
            cache_tokens,
            format_bytes(cache_tokens * token_bytes),
            ", committed as it is used" * (self._limits[0].device_bytes is None),
        )
        return {
            "backend": name,
            "isa": backend.isa,
            "num_threads": num_threads,
            "num_decode_threads": num_threads if self._workers else self._capacity.num_decode_threads,
            "num_ranks": len(self._shares),
            "fingerprint": self.fingerprint(backend.isa),
            "max_model_len": self._model.max_model_len,
            "max_sequence_len": self._cache_layout.max_length,
            "vocab_size": self._model.shape.vocab.size,
            "weight_bytes": sum(rank_bytes),
            "weight_bytes_by_rank": rank_bytes,
            "num_recurrent_states": self._capacity.num_states,
            "kv_cache_tokens": cache_tokens,
            "kv_cache_bytes_per_token": token_bytes,
            "kv_cache_bytes_by_rank": [cache_tokens * share.cache_bytes_per_token for share in self._shares],
        }
