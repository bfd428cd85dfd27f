"""Decides whether an engine drafts with the model's own head, and loads it. Unasked, a head never fails a load."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from headrace.backends.protocol import Backend, Capacity, Factory, Limits
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.errors import HeadraceError, OptionError
from headrace.core.log import logger
from headrace.core.speculation import HEAD_DRAFT_TOKENS
from headrace.core.weight import Weight, WeightSource
from headrace.engine.drafting import MAX_DRAFT_COST, drafts_unasked, step_share
from headrace.engine.head_drafter import MAX_ROWS, HeadDrafter, blocks_per_slot
from headrace.engine.step_estimate import estimate_steps
from headrace.loading.draft_head import PreparedHead, prepare_head
from headrace.loading.model import Model
from headrace.loading.readers import GgufFiles
from headrace.program.program import Program
from headrace.scheduler.cost import StepCost

# Sequences that draft at once. More streams than this make a CPU's step compute-bound.
_CPU_SLOTS, _DEVICE_SLOTS = 8, 32
_MAX_UNASKED_COST = (
    0.55  # of a draft, as a share of a step. Beyond it, a head that is mostly right gains next to nothing
)


@dataclass(frozen=True)
class HeadPlan:
    model: Model
    head: PreparedHead
    factory: Factory
    is_asked: bool
    shares_weights: bool  # with the model's back end, which is then in this process
    max_rows: int

    @property
    def weights(self) -> list[Weight]:
        """Those that it loads."""
        shared = set(self.head.target.weights if self.shares_weights else ())
        return [weight for weight in self.head.program.weights if weight not in shared]

    @property
    def num_bytes(self) -> int:
        """Its weights, the screen of its output matrix, its cache, and the states that wait for it."""
        program, shape = self.head.program, self.model.shape
        screen_bytes = shape.vocab.size * shape.hidden.size * (self.model.options.backend == "cpu")
        cache_bytes = self._num_blocks * BLOCK_TOKENS * program.cache_bytes_per_token
        state_bytes = self._num_slots * self.max_rows * 4 * (program.hidden.width if program.hidden else 0)
        return sum(map(self.factory.weight_bytes, self.weights)) + screen_bytes + cache_bytes + state_bytes

    @property
    def cost(self) -> float:
        programs = self.head.program, self.head.target
        return step_share(*(StepCost(estimate_steps(one, self.factory.weight_bytes, 1)) for one in programs))

    def load(self, backend: Backend, capacity: Capacity, on_loaded: Callable[[Weight], None]) -> HeadDrafter | None:
        """`backend` and `capacity` are the model's."""
        program, speculation = self.head.program, self.model.options.speculation
        (group,) = program.block_groups
        capacity = replace(
            capacity,
            max_rows=self.max_rows,
            num_blocks={group: self._num_blocks},
            num_states=0,
            num_adapters=0,
            beside=backend,
            shares_weights=self.shares_weights,
            # The model's identity, which names cached weights, does not cover a file beside it.
            weight_cache=None if isinstance(self.model.origin, GgufFiles) else capacity.weight_cache,
        )
        try:
            head_backend = self.factory(program, self.head.source, capacity, on_loaded)
        except (HeadraceError, MemoryError) as error:
            if self.is_asked:
                raise
            _warn(error)
            return None
        logger.info("Drafting with the model's own head. Any speculative_config but 'mtp' leaves it out.")
        return HeadDrafter(
            head_backend,
            group,
            num_slots=self._num_slots,
            max_rows=self.max_rows,
            max_tokens=speculation.num_speculative_tokens if speculation else HEAD_DRAFT_TOKENS,
            cost=min(self.cost, MAX_DRAFT_COST) if self.is_asked else self.cost,
        )

    @property
    def _num_slots(self) -> int:
        return min(self.model.options.max_num_seqs, _DEVICE_SLOTS if self.factory.uses_gpus else _CPU_SLOTS)

    @property
    def _num_blocks(self) -> int:
        return self._num_slots * blocks_per_slot(self.head.program.block_groups[0], self.max_rows)


def plan_head(
    model: Model, program: Program, source: WeightSource, factory: Factory, limits: Limits, *, is_split: bool
) -> HeadPlan | None:
    """The head of a split model runs in this process, with its own copy of the vocabulary, so it must be asked for."""
    options = model.options
    is_asked = options.speculation is not None and options.speculation.method == "mtp"
    if not (is_asked or (drafts_unasked(model) and model.has_weight_files and not is_split)):
        return None
    try:
        head = prepare_head(model, program, source)
    except HeadraceError as error:
        if is_asked:
            raise
        _warn(error)
        return None
    if not head:
        if is_asked:
            raise OptionError(
                f"{options.model} has no head for multi-token prediction that Headrace can use. Name a checkpoint "
                "with mtp tensors, or a GGUF file with them or with an mtp- file beside it, or use the method 'ngram'."
            )
        return None
    shares_weights = options.backend == "cpu" and not is_split
    plan = HeadPlan(model, head, factory, is_asked, shares_weights, min(MAX_ROWS, limits.max_rows or MAX_ROWS))
    return plan if is_asked or plan.cost <= _MAX_UNASKED_COST else None


def _warn(error: Exception) -> None:
    logger.warning("The model's draft head is left out, which changes no output. %s", error)
