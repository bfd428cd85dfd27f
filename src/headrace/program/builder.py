"""What a family writes its model against."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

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
    layers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Builder:
    """A scope of checkpoint names. All scopes of one builder append to one program."""

    scope: str = ""
    cache_type: ops.CacheNumber = "float16"  # of attention's keys and values, unless an option overrules it
    _tape: _Tape = field(default_factory=_Tape)

    def at(self, name: str) -> "Builder":
        return Builder(self._qualify(name), self.cache_type, self._tape)

    def layers(self, count: int, name: str = "layers") -> Iterator["Builder"]:
        """A pipeline may be cut between any two."""
        for index in range(count):
            self._tape.layers.append((layer := self.at(f"{name}.{index}")).scope)
            yield layer

    def weight(self, name: str, *axes: Axis) -> Weight:
        return Weight(self._qualify(name), axes)

    def tie(self, a: Weight, b: Weight) -> None:
        self._tape.ties.append((a.name, b.name))

    def skip(self, *patterns: str) -> None:
        """Lets a checkpoint hold tensors that match these shell patterns."""
        self._tape.skipped += patterns

    def finish(self, output: Value) -> Program:
        tape = self._tape
        return Program(tuple(tape.emitted), output, tuple(tape.ties), tuple(tape.skipped), tuple(tape.layers))

    def embed(self, table: Weight, *, scale: float = 1.0) -> Value:
        return self._emit(ops.Embed(self._value("embed", table.shape[1]), table, scale=scale, module=_module(table)))

    def lookup(self, table: Weight, *, by: Literal["token", "position", "segment"], offset: int = 0) -> Value:
        return self._emit(ops.Lookup(self._value("lookup", table.shape[1]), table, by, offset))

    def input(self, width: int, first_column: int = 0, num_columns: int = 0) -> Value:
        """Some of the `num_columns` that each row brings, or all of them."""
        return self._emit(ops.Input(self._value("input", width), first_column, num_columns or width))

    def add_media(self, x: Value, first_column: int) -> Value:
        return self._emit(ops.AddMedia(self._value("media", x.width), x, first_column))

    def encoded(self, width: int) -> Value:
        """Each layer asks for its own, since a pipeline hands on only the other tokens' rows."""
        return self._emit(ops.Encoded(self._value("encoded", width)))

    def ngrams(
        self, width: int, index: int, count: int, *, longest: int, heads_per_length: int, end_token: int
    ) -> Value:
        """The program has `count` such tables, which lie in their scopes."""
        self.skip(f"*{self.scope.partition('.')[2]}.*", "*ngram_embedding.weight")
        out = self._value("ngrams", width)
        return self._emit(ops.Ngrams(out, index * width, count * width, longest, heads_per_length, end_token))

    def linear(self, x: Value, weight: Weight, bias: Weight | None = None) -> Value:
        return self._emit(ops.Linear(self._value("linear", weight.shape[0]), x, weight, bias, module=_module(weight)))

    def norm(
        self,
        x: Value,
        weight: Weight,
        bias: Weight | None = None,
        *,
        eps: float,
        centered: bool = False,
        offset: float = 0.0,
        size: int = 0,
    ) -> Value:
        """Runs are as wide as the weight, unless `size` is given."""
        out = self._value("norm", x.width)
        return self._emit(ops.Norm(out, x, size or weight.shape[0], weight, offset, bias, eps, centered))

    def rms(self, x: Value, size: int, *, eps: float) -> Value:
        """An RMS norm without a weight."""
        return self._emit(ops.Norm(self._value("norm", x.width), x, size, None, 1.0, None, eps, False))

    def l2_norm(self, x: Value, size: int, *, length: float, eps: float = 1e-6) -> Value:
        """Scales each run of `size` values to this Euclidean length."""
        return self._emit(
            ops.Norm(self._value("norm", x.width), x, size, None, length * size**-0.5, None, eps / size, False)
        )

    def act(self, x: Value, kind: ops.Activation) -> Value:
        return self._emit(ops.Act(self._value("act", x.width), x, kind))

    def add(self, a: Value, b: Value) -> Value:
        return self._emit(ops.Add(self._value("add", a.width), a, b))

    def mul(self, a: Value, b: Value) -> Value:
        return self._emit(ops.Mul(self._value("mul", a.width), a, b))

    def scale(self, x: Value, factor: float = 1.0, weight: Weight | None = None) -> Value:
        if factor == 1 and not weight:
            return x
        return self._emit(ops.Affine(self._value("scale", x.width), x, factor, weight, None))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._emit(ops.SoftCap(self._value("cap", x.width), x, cap))

    def clip(self, x: Value, bounds: Weight) -> Value:
        return self._emit(ops.Clip(self._value("clip", x.width), x, bounds))

    def columns(self, x: Value, first: int, width: int) -> Value:
        return self._emit(ops.Columns(self._value("columns", width), x, first))

    def repeat(self, x: Value, count: int) -> Value:
        return self._emit(ops.Repeat(self._value("repeat", count * x.width), x))

    def sum_runs(self, x: Value, size: int) -> Value:
        return self._emit(ops.SumRuns(self._value("sum", x.width // size), x))

    def add_parts(self, x: Value, count: int) -> Value:
        return self._emit(ops.AddParts(self._value("add", x.width // count), x))

    def rope(self, x: Value, head_dim: int, rotation: ops.Rotation) -> Value:
        return self._emit(ops.Rope(self._value("rope", x.width), x, head_dim, rotation))

    def length_scale(self, x: Value, trained_length: int, *, dual_chunk: bool) -> Value:
        return self._emit(ops.LengthScale(self._value("scale", x.width), x, trained_length, dual_chunk))

    def step_scale(self, x: Value, trained_length: int, beta: float) -> Value:
        return self._emit(ops.LengthScale(self._value("scale", x.width), x, trained_length, False, beta))

    def attention(
        self,
        queries: Sequence[Value],
        k: Value,
        v: Value,
        *,
        head_dim: int,
        visibility: ops.Visibility,
        scale: float | None = None,
        cap: float = 0.0,
        sinks: Weight | None = None,
        pools: Value | None = None,
    ) -> Value:
        """One query, or three under dual chunks. A layer that is given an earlier one's `k` and `v` reads its cache."""
        q = queries[0]
        previous, older = queries[1:] or (None, None)
        out, cache = self._value("attention", q.width), ops.CacheFormat(self.cache_type)
        scale = head_dim**-0.5 if scale is None else scale
        return self._emit(
            ops.Attention(out, q, k, v, head_dim, scale, cache, cache, visibility, previous, older, pools, cap, sinks)
        )

    def indexer(self, q: Value, k: Value, *, pool_length: int, num_chosen: int) -> Value:
        return self._emit(ops.Indexer(self._value("pools", num_chosen), q, k, pool_length))

    def experts(
        self,
        x: Value,
        logits: Value,
        *,
        gate: Weight,
        up: Weight,
        down: Weight,
        activation: ops.Activation,
        top_k: int,
        normalize: bool,
        biases: Sequence[Weight] = (),
        scales: Weight | None = None,
        clamp: ops.Clamp | None = None,
    ) -> Value:
        """`biases` are those of gate, up and down."""
        out = self._value("experts", down.shape[1])
        module = _module(gate).rpartition(".")[0]
        plain = ops.Experts(out, x, logits, gate, up, down, activation, top_k, normalize, module=module)
        gate_bias, up_bias, down_bias = biases or (None, None, None)
        return self._emit(
            replace(plain, gate_bias=gate_bias, up_bias=up_bias, down_bias=down_bias, scales=scales, clamp=clamp)
        )

    def causal_conv(self, x: Value, kernel: Weight, bias: Weight | None = None, *, dilation: int = 1) -> Value:
        span = (kernel.shape[2] - 1) * dilation + 1
        x = self._emit(ops.CausalConv(self._value("conv", x.width), x, kernel, span))
        return self._emit(ops.Affine(self._value("bias", x.width), x, 1.0, None, bias)) if bias else x

    def moving_mean(self, x: Value, length: int) -> Value:
        return self._emit(ops.CausalConv(self._value("mean", x.width), x, None, length))

    def gated_delta(
        self,
        q: Value,
        k: Value,
        v: Value,
        decay_gates: Value,
        write_gates: Value,
        *,
        key_dim: int,
        log_rates: Weight,
        gate_bias: Weight,
    ) -> Value:
        out = self._value("delta", v.width)
        return self._emit(ops.GatedDelta(out, q, k, v, decay_gates, key_dim, log_rates, gate_bias, write_gates))

    def state_space(
        self,
        c: Value,
        b: Value,
        x: Value,
        steps: Value,
        *,
        state_size: int,
        log_rates: Weight,
        gate_bias: Weight,
        skip: Weight,
    ) -> Value:
        out = self._value("ssm", x.width)
        return self._emit(ops.StateSpace(out, c, b, x, steps, state_size, log_rates, gate_bias, skip))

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


def _module(weight: Weight) -> str:
    return weight.name.removesuffix(".weight")
