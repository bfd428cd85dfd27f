"""A program, and how it prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from headrace.core.cache_groups import FULL_ATTENTION, RECURRENT, CacheGroup
from headrace.core.weight import Weight
from headrace.program.ops import (
    Attention,
    CausalConv,
    Encoded,
    Experts,
    Indexer,
    Linear,
    Ngrams,
    Op,
    Recurrence,
    Rotation,
    Value,
)


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    output: Value
    ties: tuple[tuple[str, str], ...] = ()  # pairs of tensor names, of which a checkpoint may store only one
    skipped: tuple[str, ...] = ()  # patterns of tensors that a checkpoint may hold and that change no result
    layers: tuple[str, ...] = ()  # their scopes, in order
    hidden: Value | None = None  # which a step can return for all its rows, beside the readouts

    @property
    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights))

    @property
    def layer_starts(self) -> list[int]:
        """The index of each layer's first op."""
        starts: list[int] = []
        for index, op in enumerate(self.ops):
            if len(starts) < len(self.layers) and f"{op.out.scope}.".startswith(f"{self.layers[len(starts)]}."):
                starts.append(index)
        return starts

    @property
    def cache_groups(self) -> list[CacheGroup]:
        """Those that have blocks come first, in the order of a chunk's tables, and there is always one of them."""
        attended = {op.cache_group for op in self.ops if isinstance(op, Attention)} or {FULL_ATTENTION}
        return sorted(attended, key=lambda group: group.window) + [RECURRENT] * bool(self.state_bytes)

    @property
    def block_groups(self) -> list[CacheGroup]:
        return [group for group in self.cache_groups if group.has_blocks]

    @cached_property
    def cache_owners(self) -> dict[Value, Attention]:
        """By an attention's `k`, the op in whose cache it is kept. The first op that has a `k` stores it.

        Bidirectional attention needs no key once it has run, so its layers take turns in one cache. Cross-attention
        keeps an encoder's rows in the cache of the self-attention before it, whose own keys come after those.
        """
        owners: dict[Value, Attention] = {}
        bidirectional: dict[object, Attention] = {}
        with_room: dict[object, Attention] = {}
        for op in (op for op in self.ops if isinstance(op, Attention) and op.k not in owners):
            form, visibility, owner = (op.k.width, op.head_dim, op.keys, op.values), op.visibility, op
            if visibility.first_key:
                with_room[form, visibility.first_key] = op
            elif visibility.num_keys:
                owner = with_room.pop((form, visibility.num_keys), op)
            elif not visibility.causal and len(self._attentions_on(op.k)) == 1:
                owner = bidirectional.setdefault(form, op)
            owners[op.k] = owner
        return owners

    @cached_property
    def encoder_side(self) -> frozenset[Value]:
        """The values that are computed on an encoder's rows, and not on tokens."""
        values: set[Value] = set()
        for op in self.ops:
            if isinstance(op, Encoded) or (not isinstance(op, Attention) and values.intersection(op.inputs)):
                values.add(op.out)
        return frozenset(values)

    @property
    def num_encoded_rows(self) -> int:
        """With which every sequence begins, if the program has cross-attention."""
        return max((op.visibility.num_keys for op in self.ops if isinstance(op, Attention)), default=0)

    @property
    def longest_span(self) -> int:
        return max((op.visibility.longest_span for op in self.ops if isinstance(op, Attention)), default=0)

    @property
    def num_earlier_ids(self) -> int:
        """Of the tokens before a chunk, how many it reads. If any, the host must know each token before its step."""
        return max((op.longest - 1 for op in self.ops if isinstance(op, Ngrams)), default=0)

    def _attentions_on(self, k: Value) -> list[Attention]:
        return [op for op in self.ops if isinstance(op, Attention) and op.k == k]

    def ops_of(self, group: CacheGroup) -> list[Op]:
        """Those that own a part of the group's blocks or states."""
        if group.has_blocks:
            return list(self._block_owners(group))
        return [op for op in self.ops if isinstance(op, CausalConv | Recurrence)]

    def _block_owners(self, group: CacheGroup) -> list[Attention | Indexer]:
        cached = (op for op in self.ops if isinstance(op, Attention | Indexer) and op.cache_group == group)
        return [op for op in cached if isinstance(op, Indexer) or self.cache_owners[op.k] is op]

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(map(self.group_bytes_per_token, self.block_groups))

    def group_bytes_per_token(self, group: CacheGroup) -> int:
        return -(-sum(op.bytes_per_token for op in self._block_owners(group)) // self.num_holders.get(group, 1))

    @property
    def num_holders(self) -> dict[CacheGroup, int]:
        """Of each group whose blocks are dealt. Block b is at place b // n in the memory of holder b % n."""
        return {op.cache_group: op.num_holders for op in self.ops if isinstance(op, Attention) and op.head_bounds}

    @property
    def state_bytes(self) -> int:
        """Of one sequence's recurrent state; 0 if the model has none."""
        convolutions = sum(op.x.width * op.span for op in self.ops if isinstance(op, CausalConv))
        return 4 * (convolutions + sum(op.key_dim * op.v.width for op in self.ops if isinstance(op, Recurrence)))

    @property
    def is_causal(self) -> bool:
        return all(op.visibility.causal for op in self.ops if isinstance(op, Attention))

    def __str__(self) -> str:
        return "\n".join([*map(_line, self.ops), f"return {self.output.name}"])


def multiply_adds(ops: Sequence[Op]) -> int:
    """Those of one row with the weights."""
    return sum(
        (op.top_k if isinstance(op, Experts) else 1) * weight.shape[-2] * weight.shape[-1]
        for op in ops
        if isinstance(op, Linear | Experts)
        for weight in op.weights
        if weight.is_matrix
    )


def _line(op: Op) -> str:
    arguments = [
        _argument(name, part) for name, part in vars(op).items() if name not in ("out", "module") and part is not None
    ]
    return f"{op.out.name} [{op.out.width}] = {type(op).__name__}({', '.join(arguments)})"


def _argument(name: str, part: object) -> str:
    if isinstance(part, Value):
        return part.name
    if isinstance(part, Weight):
        return f"<{part.name} {part.format} {list(part.shape)}>"
    return f"<{len(part.frequencies)} frequencies>" if isinstance(part, Rotation) else f"{name}={part}"
