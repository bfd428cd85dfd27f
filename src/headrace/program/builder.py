"""What a family writes its model against."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from headrace.core.weight import Axis, Weight
from headrace.program import ops
from headrace.program.ops import Value
from headrace.program.program import Program


@dataclass
class _Tape:
    emitted: list[ops.Op] = field(default_factory=list)
    name_counts: Counter[str] = field(default_factory=Counter)
    ties: list[tuple[str, str]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Builder:
    """A scope of checkpoint names. All scopes of one builder append to one program."""

    scope: str = ""
    _tape: _Tape = field(default_factory=_Tape)

    def at(self, name: str) -> "Builder":
        return Builder(self._qualify(name), self._tape)

    def layers(self, count: int, name: str = "layers") -> Iterator["Builder"]:
        return (self.at(f"{name}.{index}") for index in range(count))

    def weight(self, name: str, *axes: Axis) -> Weight:
        return Weight(self._qualify(name), axes)

    def tie(self, a: Weight, b: Weight) -> None:
        self._tape.ties.append((a.name, b.name))

    def skip(self, *patterns: str) -> None:
        """Lets a checkpoint hold tensors that match these shell patterns."""
        self._tape.skipped += patterns

    def finish(self, output: Value) -> Program:
        return Program(tuple(self._tape.emitted), output, tuple(self._tape.ties), tuple(self._tape.skipped))

    def embed(self, table: Weight) -> Value:
        return self._emit(ops.Embed(self._value("embed", table.shape[1]), table))

    def linear(self, x: Value, weight: Weight, bias: Weight | None = None) -> Value:
        return self._emit(ops.Linear(self._value("linear", weight.shape[0]), x, weight, bias))

    def norm(self, x: Value, weight: Weight, bias: Weight | None = None, *, eps: float, centered: bool) -> Value:
        return self._emit(ops.Norm(self._value("norm", x.width), x, weight, bias, eps, centered))

    def act(self, x: Value, kind: ops.Activation) -> Value:
        return self._emit(ops.Act(self._value("act", x.width), x, kind))

    def add(self, a: Value, b: Value) -> Value:
        return self._emit(ops.Add(self._value("add", a.width), a, b))

    def mul(self, a: Value, b: Value) -> Value:
        return self._emit(ops.Mul(self._value("mul", a.width), a, b))

    def rope(self, x: Value, *, head_dim: int, frequencies: Sequence[float]) -> Value:
        return self._emit(ops.Rope(self._value("rope", x.width), x, head_dim, tuple(frequencies)))

    def attention(self, q: Value, k: Value, v: Value, *, head_dim: int, wide_cache: bool = False) -> Value:
        """`wide_cache` says that float16 keys and values would change this family's results."""
        out = self._value("attention", q.width)
        return self._emit(ops.Attention(out, q, k, v, head_dim, head_dim**-0.5, "float32" if wide_cache else "float16"))

    def _qualify(self, name: str) -> str:
        return f"{self.scope}.{name}" if self.scope else name

    def _value(self, kind: str, width: int) -> Value:
        name = f"{self.scope}:{kind}"
        self._tape.name_counts[name] += 1
        count = self._tape.name_counts[name]
        return Value(name if count == 1 else f"{name}{count}", width)

    def _emit(self, op: ops.Op) -> Value:
        self._tape.emitted.append(op)
        return op.out
