"""The ops. backends/reference/ops.py defines what each computes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from headrace.core.cache_groups import FULL_ATTENTION, CacheGroup
from headrace.core.weight import Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "quick_gelu", "log", "signed_sqrt"]
CacheNumber = Literal["float32", "float16", "float8", "int8"]
# Tensor rank i has [bounds[i], bounds[i + 1]) of something.
Bounds = tuple[int, ...]
Part = TypeVar("Part")

_NEVER = 1 << 30  # beyond every position


@dataclass(frozen=True)
class Value:
    """[rows, width]. A name is unique within its program."""

    name: str
    width: int

    @property
    def scope(self) -> str:
        return self.name.partition(":")[0]


@dataclass(frozen=True)
class Rotation:
    """The angle of pair i is min(position % period + offset, cap) * frequencies[i]."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...] = ()  # which of a token's three coordinates each pair takes as its position
    magnitude: float = 1.0
    period: int = _NEVER
    offset: int = 0
    cap: int = _NEVER
    lag: int = 0  # the position is that of so many tokens earlier, or 0 before the start. Less than a cache block


@dataclass(frozen=True)
class Visibility:
    """Which keys a row sees. Only `longest_span` goes with another field that is not at its default."""

    causal: bool = True
    window: int = 0  # the latest keys, its own among them
    chunk_length: int = 0  # of dual chunk attention
    pool_length: int = 0  # of indexed attention, which sees the chosen pools of so many keys, and the unfinished one
    longest_span: int = 0  # if not 0, a row in one of its chunk's spans sees all of it, and unless causal nothing else
    # A sequence may begin with an encoder's rows. Self-attention begins after them, and cross-attention sees just them.
    first_key: int = 0
    num_keys: int = 0


@dataclass(frozen=True)
class CacheFormat:
    number: CacheNumber
    scale: float = 0.0  # of an 8-bit number; 0 gives each token's head the scale that fits it

    def head_bytes(self, head_dim: int) -> int:
        return {"float32": 4 * head_dim, "float16": 2 * head_dim}.get(self.number, head_dim + 4)


@dataclass(frozen=True)
class Clamp:
    """A gated MLP's inner values are g * sigmoid(alpha * g) * (u + 1), with g at most `limit` and u within it."""

    limit: float
    alpha: float


@dataclass(frozen=True)
class Op:
    out: Value

    @property
    def inputs(self) -> list[Value]:
        return [part for name, part in vars(self).items() if isinstance(part, Value) and name != "out"]

    @property
    def weights(self) -> list[Weight]:
        return [part for part in vars(self).values() if isinstance(part, Weight)]

    @property
    def modules(self) -> dict[str, Weight]:
        """The matrices that an adapter can change, by the names that it has for them."""
        return {}

    def map(self, kind: type[Part], function: Callable[[Part], Part]) -> "Op":
        """A copy with `function` applied to each field of that kind."""
        return replace(self, **{name: function(part) for name, part in vars(self).items() if isinstance(part, kind)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Adaptable(Op):
    """`module` outlasts any renaming or tying of the weights."""

    module: str = field(default="", kw_only=True, repr=False)

    @property
    def modules(self) -> dict[str, Weight]:
        return {self.module: self.weights[0]}


@dataclass(frozen=True)
class Embed(Adaptable):
    table: Weight
    token_bounds: Bounds = ()  # if the table's rows are dealt
    scale: float = 1.0  # of the table's rows, and not of embeddings that a chunk brings


@dataclass(frozen=True)
class Lookup(Op):
    """A row of a further table, which no adapter or given embedding replaces. A pair's second text is segment 1."""

    table: Weight
    by: Literal["token", "position", "segment"]
    offset: int  # the table's row for the key 0


@dataclass(frozen=True)
class Input(Op):
    """Some columns of the rows that each chunk brings as its inputs. A part of a model starts with these."""

    first_column: int
    num_columns: int  # of those rows


@dataclass(frozen=True)
class AddMedia(Op):
    """Adds further columns of a chunk's media to the rows that have some."""

    x: Value
    first_column: int


@dataclass(frozen=True)
class Encoded(Op):
    """The rows of an encoder's output, which are the media of a sequence's first tokens.

    What follows from them are the keys and values of cross-attention. No other op runs on those tokens.
    """


@dataclass(frozen=True)
class NgramTable:
    """What a checkpoint holds for some n-grams. It is far too large to load, so it is not among an op's weights."""

    shards: tuple[Weight, ...]  # runs of its rows
    multipliers: tuple[int, ...]  # of an n-gram's tokens, the newest first
    sizes: tuple[int, ...]  # of each head's run of rows
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class Ngrams(Input):
    """For each length from 2 to `longest`, some heads' rows of a table, chosen by a hash of the latest tokens.

    A back end reads them into its chunks' inputs with backends/ngrams.py, and is otherwise as for any Input.
    """

    longest: int
    heads_per_length: int
    end_token: int  # stands for whatever lies before the start, or before an earlier one of itself
    table: NgramTable | None = field(default=None, repr=False)  # None for dummy weights

    @property
    def num_heads(self) -> int:
        return (self.longest - 1) * self.heads_per_length


@dataclass(frozen=True)
class Linear(Adaptable):
    x: Value
    weight: Weight
    bias: Weight | None
    rounds_input: bool = False  # to 8 bits, for a weight that is of integers


@dataclass(frozen=True)
class Norm(Op):
    """Normalises each run of `size` values, the whole row or a head, and multiplies it by weight + offset.

    The weight is as wide as a run, or as the row.
    """

    x: Value
    size: int
    weight: Weight | None
    offset: float
    bias: Weight | None
    eps: float
    centered: bool  # layer norm, as against RMS norm


@dataclass(frozen=True)
class Act(Op):
    x: Value
    kind: Activation


@dataclass(frozen=True)
class Add(Op):
    a: Value
    b: Value


@dataclass(frozen=True)
class Mul(Op):
    a: Value
    b: Value  # if it is narrower than `a`, each of its values multiplies a run


@dataclass(frozen=True)
class Affine(Op):
    """x * (factor * weight) + bias. The weight is as wide as the row, or one value."""

    x: Value
    factor: float
    weight: Weight | None
    bias: Weight | None


@dataclass(frozen=True)
class SoftCap(Op):
    """cap * tanh(x / cap)"""

    x: Value
    cap: float


@dataclass(frozen=True)
class Clip(Op):
    x: Value
    bounds: Weight  # the lowest value and the highest


@dataclass(frozen=True)
class Columns(Op):
    x: Value
    first: int


@dataclass(frozen=True)
class Repeat(Op):
    """Copies of the row, side by side."""

    x: Value


@dataclass(frozen=True)
class SumRuns(Op):
    """Each value is the sum of a run of `x`."""

    x: Value


@dataclass(frozen=True)
class AddParts(Op):
    """The sum of the equal parts of `x` that lie side by side."""

    x: Value


@dataclass(frozen=True)
class Rope(Op):
    """Rotates dimensions i and i + len(frequencies) of each head."""

    x: Value
    head_dim: int
    rotation: Rotation


@dataclass(frozen=True)
class LengthScale(Op):
    """Beyond the trained length T, scales a row at position L - 1 by log(L) / log(T).

    With `dual_chunk` the factor is 1 + log(L / T) / 10, and L is at least the prompt's length.
    With a `beta` it is 1 + beta * log(1 + floor((L - 1) / T)).
    """

    x: Value
    trained_length: int
    dual_chunk: bool
    beta: float = 0.0


@dataclass(frozen=True)
class Attention(Op):
    """Caches the row's key and value, and attends to its sequence so far. Ops with the same `k` share one cache."""

    q: Value
    k: Value
    v: Value
    head_dim: int
    scale: float
    keys: CacheFormat
    values: CacheFormat
    visibility: Visibility
    q_previous: Value | None = None  # the query for the dual chunk before the row's own
    q_older: Value | None = None  # and for those before that
    pools: Value | None = None  # that an Indexer chose
    cap: float = 0.0  # a soft cap on the scores
    sinks: Weight | None = None  # for each query head, one more score in the softmax, which has no value
    # If the cache is split along the sequence, some ranks hold its blocks in turn. These deal their query heads.
    head_bounds: Bounds = ()

    @property
    def num_holders(self) -> int:
        return max(1, len(self.head_bounds) - 1)

    @property
    def cache_group(self) -> CacheGroup:
        return CacheGroup("window", self.visibility.window) if self.visibility.window else FULL_ATTENTION

    @property
    def bytes_per_token(self) -> int:
        return (
            self.k.width // self.head_dim * sum(cache.head_bytes(self.head_dim) for cache in (self.keys, self.values))
        )


@dataclass(frozen=True)
class Indexer(Op):
    """Chooses among the whole pools of `pool_length` tokens, up to the row's own, as many as `out` is wide.

    A pool's key is the `k` of its last token, and is cached in float32. Its score is the sum over the heads of `q` of
    relu(q . key), and of equal scores the earlier pool wins. `out` has their numbers in order, and then -1.
    """

    q: Value
    k: Value
    pool_length: int  # divides a cache block

    @property
    def cache_group(self) -> CacheGroup:
        return FULL_ATTENTION

    @property
    def bytes_per_token(self) -> int:
        return -(-4 * self.k.width // self.pool_length)


@dataclass(frozen=True)
class Experts(Adaptable):
    """Sums the gated MLPs of a row's `top_k` likeliest experts, weighted by the softmax of `logits`."""

    x: Value
    logits: Value
    gate: Weight
    up: Weight
    down: Weight
    activation: Activation
    top_k: int
    normalize: bool  # the chosen experts' weights, to a sum of 1
    rounds_input: bool = False
    inner_bounds: Bounds = ()  # if the outputs of `gate` and `up` are dealt
    expert_bounds: Bounds = ()  # if whole experts are
    gate_bias: Weight | None = None  # [expert, outputs], as are the next two
    up_bias: Weight | None = None
    down_bias: Weight | None = None
    scales: Weight | None = None  # of each expert's share, after any normalising
    clamp: Clamp | None = None  # in place of the activation

    @property
    def modules(self) -> dict[str, Weight]:
        return {f"{self.module}.{name}_proj": getattr(self, name) for name in ("gate", "up", "down")}

    @property
    def biases(self) -> dict[str, Weight | None]:
        """By the names of `modules`."""
        return dict(zip(self.modules, (self.gate_bias, self.up_bias, self.down_bias), strict=True))


@dataclass(frozen=True)
class CausalConv(Op):
    """Each channel is a weighted sum of its latest values in the sequence."""

    x: Value
    kernel: Weight | None  # [channels, 1, taps], or None for the mean
    span: int  # the latest values, the row's own among them, over which the taps are evenly spread


@dataclass(frozen=True)
class Recurrence(Op):
    """Each value head has a [key_dim, value_dim] state that decays, is written to at k, and is read at q.

    A token's step is softplus(decay gate + gate_bias), and the state decays by exp(-step * exp(log_rates)).
    """

    q: Value
    k: Value
    v: Value
    decay_gates: Value
    key_dim: int
    log_rates: Weight
    gate_bias: Weight


@dataclass(frozen=True)
class GatedDelta(Recurrence):
    """The state is corrected towards v, by the sigmoid of the write gate."""

    write_gates: Value


@dataclass(frozen=True)
class StateSpace(Recurrence):
    """Mamba-2: the state gains step * v, and each head's result gains skip * v."""

    skip: Weight


@dataclass(frozen=True)
class TakeRows(Op):
    """The rows that the batch reads out."""

    x: Value


@dataclass(frozen=True)
class GatherColumns(Op):
    """Every tensor rank's columns, side by side."""

    x: Value | None  # None if this rank has none
    bounds: Bounds


@dataclass(frozen=True)
class GatherRows(Op):
    """Every context rank's rows."""

    x: Value


@dataclass(frozen=True)
class Send(Op):
    """To the pipeline's next stage. Nothing reads `out`."""

    x: Value


@dataclass(frozen=True)
class Receive(Op):
    """From the pipeline's previous stage."""


# These read a row's token, position or sequence; every other op sees nothing but its input row.
POSITIONAL_OPS = (
    Embed,
    Lookup,
    Input,
    AddMedia,
    Encoded,
    Rope,
    LengthScale,
    Attention,
    Indexer,
    CausalConv,
    Recurrence,
)
