"""A program, and how it prints."""

from dataclasses import dataclass

from headrace.core.weight import Weight
from headrace.program.ops import Attention, CausalConv, GatedDelta, Op, Rotation, Value


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    output: Value
    ties: tuple[tuple[str, str], ...] = ()  # pairs of tensor names, of which a checkpoint may store only one
    skipped: tuple[str, ...] = ()  # patterns of tensors that a checkpoint may hold and that change no result

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights))

    @property
    def cache_bytes_per_token(self) -> int:
        attentions = [op for op in self.ops if isinstance(op, Attention)]
        return sum(
            op.k.width // op.head_dim * cache.head_bytes(op.head_dim)
            for op in attentions
            for cache in (op.keys, op.values)
        )

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state; 0 if the model has none."""
        convolutions = sum(op.x.width * op.kernel.shape[2] for op in self.ops if isinstance(op, CausalConv))
        return 4 * (convolutions + sum(op.key_dim * op.v.width for op in self.ops if isinstance(op, GatedDelta)))

    @property
    def is_causal(self) -> bool:
        return all(op.visibility.causal for op in self.ops if isinstance(op, Attention))

    def __str__(self) -> str:
        return "\n".join([*map(_line, self.ops), f"return {self.output.name}"])


def _line(op: Op) -> str:
    arguments = [_argument(name, part) for name, part in vars(op).items() if name != "out" and part is not None]
    return f"{op.out.name} [{op.out.width}] = {type(op).__name__}({', '.join(arguments)})"


def _argument(name: str, part: object) -> str:
    if isinstance(part, Value):
        return part.name
    if isinstance(part, Weight):
        return f"<{part.name} {part.format} {list(part.shape)}>"
    return f"<{len(part.frequencies)} frequencies>" if isinstance(part, Rotation) else f"{name}={part}"
