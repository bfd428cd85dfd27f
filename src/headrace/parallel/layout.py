"""How many ranks there are of each kind, and which of them meet."""

from dataclasses import dataclass
from typing import NamedTuple

from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.options import EngineOptions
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

    @classmethod
    def of(cls, options: EngineOptions, program: Program) -> "Layout":
        layout = cls(
            options.pipeline_parallel_size,
            options.context_parallel_size,
            options.tensor_parallel_size,
            options.enable_expert_parallel,
            options.stage_layers,
        )
        layout._check(options, program)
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
        groups = {
            "tensor": range(rank - tensor, rank - tensor + self.tensor_size),
            "context": range(first_alike, first_alike + width, self.tensor_size),
            "previous": range(rank - width, rank + 1, width) if stage else range(0),
            "next": range(rank, rank + width + 1, width) if stage + 1 < self.num_stages else range(0),
        }
        return {role: members for role, members in groups.items() if len(members) > 1}

    def _check(self, options: EngineOptions, program: Program) -> None:
        num_layers = len(program.layers)
        limits = {"query heads": [op.q.width // op.head_dim for op in program.ops if isinstance(op, ops.Attention)]}
        if self.deals_experts:
            limits["experts to deal"] = [op.logits.width for op in program.ops if isinstance(op, ops.Experts)]
        most, what = min(((min(counts), name) for name, counts in limits.items() if counts), default=(1 << 16, ""))
        if self.tensor_size > most:
            fault = f"tensor_parallel_size is {self.tensor_size}, but {options.model} has {most} {what}"
        elif self.num_stages > num_layers:
            fault = f"pipeline_parallel_size is {self.num_stages}, but {options.model} has {num_layers} layers"
        elif self.stage_layers and sum(self.stage_layers) != num_layers:
            raise OptionError(
                f"pipeline_layer_partition is {show(options.pipeline_layer_partition)}, but {options.model} has "
                f"{num_layers} layers. Give counts with that sum, or leave it out."
            )
        else:
            return
        nearest = " or ".join(f"{tensor} and {stages}" for tensor, stages in self._nearest(most, num_layers))
        raise OptionError(f"{fault}. The nearest tensor and pipeline sizes that work are {nearest}.")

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
