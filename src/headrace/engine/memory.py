"""How much cache fits beside the weights, on every host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from headrace.core.batch import BLOCK_TOKENS
from headrace.core.errors import ModelError, OptionError
from headrace.core.options import MAX_TOKENS
from headrace.core.resources import format_bytes
from headrace.core.weight import Weight
from headrace.loading.model import Model
from headrace.program.ops import Experts, GatedDelta
from headrace.program.program import Program
from headrace.scheduler.state_pool import MAX_SNAPSHOTS

DRAFT_STATES = 8  # of a recurrent draft model: more sequences than that make a step compute-bound
_WORKING_BYTES = 128 << 20  # a step's activations and logits, and a piece of a weight while it loads
# Estimates for a device: libraries and graphs, and the bytes at once for each logit and each activation.
_DEVICE_BYTES, _HEAD_ROWS, _SAMPLING_BYTES, _ACTIVATION_BYTES = 1 << 30, 256, 64, 16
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
        states = [4 * op.key_dim * op.v.width for op in self.programs[0].ops if isinstance(op, GatedDelta)]
        recurrence = _STATE_COPIES * max(states, default=0) * model.options.max_num_seqs
        return (
            _DEVICE_BYTES + logits + recurrence + model.options.max_num_batched_tokens * sum(widths) * _ACTIVATION_BYTES
        )

    def has_room_for_screen(self, model: Model) -> bool:
        """It has under a byte for each weight of the head, and may take a quarter of what the weights leave."""
        return 4 * model.shape.vocab.size * model.shape.hidden.size < self.available_bytes - self.num_weight_bytes

    def size_caches(self, model: Model) -> tuple[int, int]:
        """The counts of KV blocks and of recurrent states."""
        options, on_host = model.options, f" on {self.host_name}" if self.host_name else ""
        block_bytes = BLOCK_TOKENS * max(1, sum(program.cache_bytes_per_token for program in self._all))
        if not model.program.is_causal:  # any prompt is one step, with about four buffers of each width
            block_bytes += BLOCK_TOKENS * 4 * 4 * sum(sum({op.out.width for op in one.ops}) for one in self.programs)
        state_bytes = sum(program.state_bytes for program in self.programs)
        needed = self.num_weight_bytes + self._working_bytes(model)
        spare = self.available_bytes - needed - (DRAFT_STATES * self.draft.state_bytes if self.draft else 0)
        if spare < 2 * block_bytes + state_bytes:
            smaller = "" if options.quantization == "int4" else "quantization='int4', "
            smaller += "a higher gpu_memory_utilization, a lower max_num_batched_tokens, " * self.is_device
            raise ModelError(
                f"{options.model} needs {format_bytes(needed)} of memory{on_host}, but only "
                f"{format_bytes(self.available_bytes)} is available. Use {smaller}a smaller model or more memory."
            )
        # States get up to a quarter: one for each running sequence, and the rest for snapshots.
        num_states = max(1, min(options.max_num_seqs + MAX_SNAPSHOTS, spare // 4 // max(1, state_bytes)))
        num_states *= bool(model.program.state_bytes)
        spare -= num_states * state_bytes
        usable = min(MAX_TOKENS, options.max_num_seqs * math.ceil(model.max_model_len / BLOCK_TOKENS))
        if options.kv_cache_tokens is None:
            return max(1, min(usable, spare // (1 if self.is_device else 2) // block_bytes)), num_states
        num_blocks = math.ceil(options.kv_cache_tokens / BLOCK_TOKENS)
        if num_blocks * block_bytes > spare:
            raise OptionError(
                f"kv_cache_tokens={options.kv_cache_tokens} needs {format_bytes(num_blocks * block_bytes)}{on_host}, "
                f"but the weights leave {format_bytes(spare)}. "
                f"Lower it to at most {spare // block_bytes * BLOCK_TOKENS}."
            )
        return num_blocks, num_states
