"""How much cache fits beside the weights on every host, and how the cache groups share it."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headrace.backends.protocol import Limits
from headrace.core.batch import BLOCK_TOKENS, count_blocks
from headrace.core.cache_groups import FULL_ATTENTION, RECURRENT, CacheLayout
from headrace.core.errors import HeadraceError, ModelError, OptionError
from headrace.core.log import logger
from headrace.core.options import MAX_TOKENS
from headrace.core.resources import format_bytes
from headrace.core.weight import Weight
from headrace.loading.model import Model
from headrace.program.ops import Experts, Recurrence
from headrace.program.program import Program
from headrace.scheduler.cache.recurrent import MAX_SNAPSHOTS

DRAFT_STATES = 8  # of a recurrent draft model: more sequences than that make a step compute-bound
_WORKING_BYTES = 128 << 20  # a step's activations and logits, and a piece of a weight while it loads
_OVERCOMMITTED_TOKENS = 4096  # the default cache beside weights that leave no room for one
# Estimates for a device: libraries and graphs, and the bytes at once for each logit and each activation.
_DEVICE_BYTES, _HEAD_ROWS, _SAMPLING_BYTES, _ACTIVATION_BYTES = 1 << 30, 256, 64, 16
_TOWER_ACTIVATION_BYTES = 4  # fewer, since a medium that finds no room fails alone
_STATE_COPIES = 10  # of one layer's, in a graph's memory and outside it


@dataclass(frozen=True)
class Tenancy:
    """The programs that share one host's or device's memory."""

    available_bytes: int
    programs: Sequence[Program]
    weight_bytes: Callable[[Weight], int]
    draft: Program | None = None
    host_name: str = ""
    is_device: bool = False  # whose cache takes all that is left, and at once
    runs_tower: bool = False

    @property
    def num_weight_bytes(self) -> int:
        return sum(self.weight_bytes(weight) for program in self._all for weight in program.weights)

    @property
    def _all(self) -> list[Program]:
        return [*self.programs, *filter(None, [self.draft])]

    def _working_bytes(self, model: Model) -> int:
        if not self.is_device:
            return _WORKING_BYTES * len(self.programs)
        widths = {op.out.width for op in model.program.ops[:-1]}
        widths |= {op.top_k * (op.x.width + op.gate.shape[1]) for op in model.program.ops if isinstance(op, Experts)}
        logits = _HEAD_ROWS * model.program.output.width * _SAMPLING_BYTES
        states = [4 * op.key_dim * op.v.width for op in self.programs[0].ops if isinstance(op, Recurrence)]
        recurrence = _STATE_COPIES * max(states, default=0) * model.options.max_num_seqs
        activations = model.options.max_num_batched_tokens * sum(widths) * _ACTIVATION_BYTES
        return _DEVICE_BYTES + logits + recurrence + activations + (self._tower_bytes(model) if self.runs_tower else 0)

    def _tower_bytes(self, model: Model) -> int:
        """A tower loads at the first request with media, when a device's cache has taken all that was left."""
        from headrace.loading.towers import ModelTower

        try:
            found = ModelTower(model)
            programs = found.programs().values()
        except HeadraceError:  # it has none that can run, which such a request is then told
            return 0
        weights = sum(self.weight_bytes(weight) for program in programs for weight in program.weights)
        caches = sum(program.cache_bytes_per_token for program in programs)
        widths = max(sum({op.out.width for op in program.ops}) for program in programs)
        return weights + found.tower.max_rows * (caches + widths * _TOWER_ACTIVATION_BYTES)

    def has_room_for_screen(self, model: Model) -> bool:
        """It has under a byte for each weight of the head, and may take a quarter of what the weights leave."""
        return 4 * model.shape.vocab.size * model.shape.hidden.size < self.available_bytes - self.num_weight_bytes

    def size_caches(self, model: Model) -> tuple[int, int]:
        """The count of blocks that every cache group can have at once, and the count of recurrent states."""
        options, on_host = model.options, f" on {self.host_name}" if self.host_name else ""
        block_bytes = BLOCK_TOKENS * max(1, sum(program.cache_bytes_per_token for program in self._all))
        if not model.program.is_causal:  # any prompt is one step, with about four buffers of each width
            block_bytes += BLOCK_TOKENS * 4 * 4 * sum(sum({op.out.width for op in one.ops}) for one in self.programs)
        state_bytes = sum(program.state_bytes for program in self.programs)
        needed = self.num_weight_bytes + self._working_bytes(model)
        spare = self.available_bytes - needed - (DRAFT_STATES * self.draft.state_bytes if self.draft else 0)
        is_short = spare < 2 * block_bytes + state_bytes
        if is_short:
            smaller = "" if options.quantization == "int4" else "quantization='int4', "
            smaller += "a higher gpu_memory_utilization, a lower max_num_batched_tokens, " * self.is_device
            problem = (
                f"{options.model} needs {format_bytes(needed)} of memory{on_host}, but only "
                f"{format_bytes(self.available_bytes)} is available."
            )
            _refuse(model, ModelError, problem, f"Use {smaller}a smaller model or more memory")
            spare = max(0, spare)
        if options.kv_cache_memory_bytes and not options.kv_cache_tokens:
            num_blocks, num_states = self._divide_given_bytes(model, options.kv_cache_memory_bytes)
            if (wanted := num_blocks * block_bytes + num_states * state_bytes) > spare:
                problem = (
                    f"kv_cache_memory_bytes={options.kv_cache_memory_bytes} needs {format_bytes(wanted)}{on_host}, "
                    f"but the weights leave {format_bytes(spare)}."
                )
                most = options.kv_cache_memory_bytes * spare // wanted
                _refuse(model, OptionError, problem, f"Lower it to at most {most}")
            return num_blocks, num_states
        num_states = _count_states(model, spare, state_bytes)
        spare = max(0, spare - num_states * state_bytes)
        usable = min(MAX_TOKENS, options.max_num_seqs * count_blocks(model.max_model_len))
        if options.kv_cache_tokens is None:
            fitting = spare // (1 if self.is_device else 2) // block_bytes
            return max(1, min(usable, count_blocks(_OVERCOMMITTED_TOKENS) if is_short else fitting)), num_states
        num_blocks = count_blocks(options.kv_cache_tokens)
        if num_blocks * block_bytes > spare:
            problem = (
                f"kv_cache_tokens={options.kv_cache_tokens} needs {format_bytes(num_blocks * block_bytes)}{on_host}, "
                f"but the weights leave {format_bytes(spare)}."
            )
            _refuse(model, OptionError, problem, f"Lower it to at most {spare // block_bytes * BLOCK_TOKENS}")
        return num_blocks, num_states

    def _divide_given_bytes(self, model: Model, rank_bytes: int) -> tuple[int, int]:
        """Each rank has `rank_bytes` for its states and blocks. A draft model's count as the first rank's."""
        num_states = min(_count_states(model, rank_bytes, program.state_bytes) for program in self.programs)
        counts = [MAX_TOKENS]
        for rank, program in enumerate(self.programs):
            state_bytes, token_bytes = num_states * program.state_bytes, program.cache_bytes_per_token
            if self.draft and not rank:
                state_bytes += DRAFT_STATES * self.draft.state_bytes
                token_bytes += self.draft.cache_bytes_per_token
            num_holders = max(program.num_holders.values(), default=1)  # of whom each needs a whole block's bytes
            block_bytes = num_holders * BLOCK_TOKENS * max(1, token_bytes)
            if rank_bytes < state_bytes + block_bytes:
                raise OptionError(
                    f"kv_cache_memory_bytes={rank_bytes} holds no block of {BLOCK_TOKENS} tokens. "
                    f"Raise it to at least {state_bytes + block_bytes}."
                )
            counts.append((rank_bytes - state_bytes) // block_bytes * num_holders)
        return min(counts), num_states


def _refuse(model: Model, error: type[Exception], problem: str, remedy: str) -> None:
    """It returns if the user has chosen to try, as one with swap space or with memory about to come free may."""
    if not model.options.skip_memory_check:
        raise error(f"{problem} {remedy}. To load it anyway, pass skip_memory_check=True (--skip-memory-check).")
    logger.warning("%s Loading it anyway: the system may swap, or end this process.", problem)


def _count_states(model: Model, num_bytes: int, state_bytes: int) -> int:
    """States get up to a quarter of `num_bytes`: one for each running sequence, and the rest for snapshots."""
    if not model.program.state_bytes:
        return 0
    return max(1, min(model.options.max_num_seqs + MAX_SNAPSHOTS, num_bytes // 4 // max(1, state_bytes)))


def lay_out_cache(
    model: Model, program: Program, num_blocks: int, num_states: int, max_rows: int, limits: Limits
) -> CacheLayout:
    """Makes one budget of the bytes that `num_blocks` take in every group.

    What windows do not need makes room for more sequences, and for longer ones.
    """
    options, groups = model.options, program.block_groups
    block_bytes = {group: BLOCK_TOKENS * max(1, program.group_bytes_per_token(group)) for group in groups}
    budget_bytes = num_blocks * sum(block_bytes.values())
    wanted_length = min(model.max_model_len, limits.max_context or MAX_TOKENS)
    sizes = dict.fromkeys(groups, num_blocks)
    # Pipeline stages have the groups in different proportions, so bytes that one stage saves are of no use to another.
    if FULL_ATTENTION in groups and options.pipeline_parallel_size == 1:
        spare_bytes = budget_bytes
        if not limits.discards_blocks:  # so the groups' memory is divided now, once and for all
            for group in set(groups) - {FULL_ATTENTION}:
                if wanted_length > num_blocks * BLOCK_TOKENS:
                    sizes[group] = min(num_blocks, options.max_num_seqs * group.most_blocks(wanted_length, max_rows))
                spare_bytes -= sizes[group] * block_bytes[group]
        sizes[FULL_ATTENTION] = min(MAX_TOKENS, spare_bytes // block_bytes[FULL_ATTENTION])

    def overflows(length: int) -> bool:
        held = {group: group.most_blocks(length, max_rows) for group in groups}
        held_bytes = sum(held[group] * block_bytes[group] for group in groups)
        return held_bytes > budget_bytes or any(held[group] > sizes[group] for group in groups)

    longest = bisect.bisect_left(range(1, wanted_length + 1), True, key=overflows)
    return CacheLayout(
        sizes=sizes | ({RECURRENT: num_states} if program.state_bytes else {}),
        block_bytes=block_bytes,
        budget_bytes=budget_bytes,
        max_rows=max_rows,
        num_tokens=num_blocks * BLOCK_TOKENS,
        max_length=min(model.max_model_len, max(num_blocks * BLOCK_TOKENS, longest)),
    )
