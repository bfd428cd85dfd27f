"""How many ranks there are of each kind, and which of them meet."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from headrace.core.cache_groups import CacheGroup
from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.core.options import MAX_RANKS, EngineOptions
from headrace.parallel.sequence import dealt_groups, has_copies
from headrace.program import ops
from headrace.program.program import Program


class Place(NamedTuple):
    stage: int
    context: int
    tensor: int


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered by stage, then context, then tensor: those that meet most often are neighbours."""

    num_stages: int = 1
    context_size: int = 1
    tensor_size: int = 1
    deals_experts: bool = False
    stage_layers: tuple[int, ...] = ()  # empty to balance them
    sequence_size: int = 1  # neighbours among the tensor ranks that hold a KV head's blocks in turn

    @classmethod
    def of(cls, options: EngineOptions, program: Program) -> "Layout":
        layout = cls(
            options.pipeline_parallel_size,
            options.context_parallel_size,
            options.tensor_parallel_size,
            options.enable_expert_parallel,
            options.stage_layers,
            options.decode_context_parallel_size,
        )
        layout._check(options, program)
        if layout.sequence_size > 1 and len(layout.num_holders(program)) < len(program.block_groups):
            logger.info(
                "decode_context_parallel_size leaves some caches as they are: those of bidirectional and cross "
                "attention, and of layers whose KV heads have too few copies."
            )
        return layout

    @property
    def num_ranks(self) -> int:
        return self.num_stages * self.stage_size

    @property
    def stage_size(self) -> int:
        return self.context_size * self.tensor_size

    def place(self, rank: int) -> Place:
        return Place(rank // self.stage_size, *divmod(rank % self.stage_size, self.tensor_size))

    def groups(self, rank: int) -> dict[str, range]:
        """The ranks that this one meets, itself among them, by the field of `Links` that joins them."""
        (stage, context, tensor), width = self.place(rank), self.stage_size
        first_alike = rank - context * self.tensor_size
        first_holder = rank - tensor % self.sequence_size
        groups = {
            "tensor": range(rank - tensor, rank - tensor + self.tensor_size),
            "context": range(first_alike, first_alike + width, self.tensor_size),
            "previous": range(rank - width, rank + 1, width) if stage else range(0),
            "next": range(rank, rank + width + 1, width) if stage + 1 < self.num_stages else range(0),
        }
        if self.sequence_size < self.tensor_size:  # the pools tell groups apart by their members
            groups["sequence"] = range(first_holder, first_holder + self.sequence_size)
        return {role: members for role, members in groups.items() if len(members) > 1}

    def num_holders(self, program: Program) -> dict[CacheGroup, int]:
        """Of each cache group that is split along the sequence."""
        return dict.fromkeys(dealt_groups(program, self.tensor_size, self.sequence_size), self.sequence_size)

    def _check(self, options: EngineOptions, program: Program) -> None:
        num_layers, limits = len(program.layers), _Limits(program, deals_experts=self.deals_experts)
        if self.tensor_size > limits.max_tensor:
            fault = (
                f"tensor_parallel_size is {self.tensor_size}, but {options.model} has {limits.max_tensor} {limits.what}"
            )
        elif self.num_stages > num_layers:
            fault = f"pipeline_parallel_size is {self.num_stages}, but {options.model} has {num_layers} layers"
        elif not limits.allows(self.tensor_size, self.sequence_size):
            raise OptionError(self._sequence_fault(options.model, limits))
        elif self.stage_layers and sum(self.stage_layers) != num_layers:
            raise OptionError(
                f"pipeline_layer_partition is {show(options.pipeline_layer_partition)}, but {options.model} has "
                f"{num_layers} layers. The nearest that works is {show(self._nearest_partition(num_layers))}. "
                "Give that, or leave it out."
            )
        else:
            return
        raise OptionError(f"{fault}. {self._nearest_advice(limits, num_layers)}")

    def _nearest_advice(self, limits: "_Limits", num_layers: int) -> str:
        """It names whatever else must change with the sizes."""
        nearest = self._nearest(limits.max_tensor, num_layers)
        if self.sequence_size > 1:
            kinds = "tensor, pipeline and decode context"
            sizes = [
                f"{one}, {stages} and {limits.nearest_sequence(one, self.sequence_size)}" for one, stages in nearest
            ]
        else:
            kinds, sizes = "tensor and pipeline", [f"{tensor} and {stages}" for tensor, stages in nearest]
        fits = all(stages == self.num_stages for _, stages in nearest) and sum(self.stage_layers) == num_layers
        without = ", without pipeline_layer_partition" if self.stage_layers and not fits else ""
        return f"The nearest {kinds} sizes that work are {' or '.join(sizes)}{without}."

    def _nearest(self, max_tensor: int, max_stages: int) -> list[tuple[int, int]]:
        """The one that changes least, and then those with as many ranks as were asked for."""
        total = self.tensor_size * self.num_stages
        as_many = [
            (tensor, total // tensor)
            for tensor in range(1, min(total, max_tensor) + 1)
            if total % tensor == 0 and total // tensor <= max_stages
        ]
        as_many.sort(key=lambda sizes: abs(sizes[0] - self.tensor_size))
        return list(
            dict.fromkeys([(min(self.tensor_size, max_tensor), min(self.num_stages, max_stages)), *as_many[:2]])
        )

    def _nearest_partition(self, num_layers: int) -> str:
        """In the same proportions, as far as each stage keeps a layer."""
        ends = [0]
        for stage, end in enumerate(accumulate(self.stage_layers), 1):
            wanted = round(end * num_layers / sum(self.stage_layers))
            ends.append(min(max(wanted, ends[-1] + 1), num_layers - (self.num_stages - stage)))
        return ",".join(str(end - first) for first, end in pairwise(ends))

    def _sequence_fault(self, model: str, limits: "_Limits") -> str:
        """The nearest are the same ranks with another size, and then the same size on other ranks."""
        tensor, size = self.tensor_size, self.sequence_size
        if tensor % size:
            fault = f"it does not divide tensor_parallel_size, which is {tensor}"
        else:
            fault = (
                f"so many ranks must share each KV head, and {model} has {limits.num_kv_heads} "
                f"for a tensor_parallel_size of {tensor}"
            )
        most = min(limits.max_tensor, MAX_RANKS // (self.num_stages * self.context_size))
        others = sorted(range(size, most + 1, size), key=lambda other: abs(other - tensor))
        nearest = [f"{tensor} and {limits.nearest_sequence(tensor, size)}"]
        nearest += [f"{other} and {size}" for other in others if limits.allows(other, size)][:1]
        return (
            f"decode_context_parallel_size is {size}, but {fault}. "
            f"The nearest tensor and decode context sizes that work are {' or '.join(nearest)}."
        )


class _Limits:
    """The tensor and sequence sizes that a program can have."""

    def __init__(self, program: Program, *, deals_experts: bool) -> None:
        self._attentions = [op for op in program.ops if isinstance(op, ops.Attention)]
        limits = {"query heads": [op.q.width // op.head_dim for op in self._attentions]}
        if deals_experts:
            limits["experts to deal"] = [op.logits.width for op in program.ops if isinstance(op, ops.Experts)]
        least = ((min(counts), name) for name, counts in limits.items() if counts)
        self.max_tensor, self.what = min(least, default=(MAX_RANKS, ""))
        self.num_kv_heads = min((op.k.width // op.head_dim for op in self._attentions), default=0)

    def allows(self, tensor_size: int, sequence_size: int) -> bool:
        """One layer with copies is enough. The others keep the caches that they would have had."""
        return sequence_size == 1 or any(has_copies(op, tensor_size, sequence_size) for op in self._attentions)

    def nearest_sequence(self, tensor_size: int, wanted: int) -> int:
        """Of two that are as near, the one that saves more."""
        sizes = (size for size in range(tensor_size, 0, -1) if self.allows(tensor_size, size))
        return min(sizes, key=lambda size: abs(size - wanted))
