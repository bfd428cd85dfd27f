"""The cache split along the sequence: tensor ranks that would each keep a copy of a KV head hold its blocks in turn.

They are runs of `sequence_size` neighbours. Each still makes every key and value, and its own query heads' results.
"""

from headrace.core.cache_groups import CacheGroup
from headrace.parallel.dealing import Deal, deal_groups
from headrace.program import ops
from headrace.program.program import Program


def dealt_groups(program: Program, tensor_size: int, sequence_size: int) -> set[CacheGroup]:
    """Those whose blocks are dealt. A block has all of a group's layers, so one that needs its copies decides."""
    attentions = [op for op in program.ops if isinstance(op, ops.Attention)] if sequence_size > 1 else []
    copied = (op for op in attentions if not (_can_deal(op) and has_copies(op, tensor_size, sequence_size)))
    return {op.cache_group for op in attentions} - {op.cache_group for op in copied}


def has_copies(op: ops.Attention, tensor_size: int, sequence_size: int) -> bool:
    """Whether the tensor ranks fall into runs of `sequence_size` that each have one KV head."""
    heads, group = _heads(op, tensor_size), op.q.width // op.k.width
    return tensor_size % sequence_size == 0 and all(
        heads[first].start // group == heads[first + sequence_size - 1][-1] // group
        for first in range(0, tensor_size, sequence_size)
    )


def head_bounds(op: ops.Attention, tensor_size: int, sequence_size: int, rank: int) -> ops.Bounds:
    """Of the query heads in this tensor rank's run, counted from the run's first."""
    heads = _heads(op, tensor_size)[rank - rank % sequence_size :][:sequence_size]
    return (0, *(run.stop - heads[0].start for run in heads))


def _heads(op: ops.Attention, tensor_size: int) -> Deal:
    return deal_groups([op.q.width // op.k.width] * (op.k.width // op.head_dim), tensor_size)


def _can_deal(op: ops.Attention) -> bool:
    """Bidirectional layers keep nothing from one step to the next, and cross-attention's keys come from a prelude."""
    return op.visibility.causal and not op.visibility.num_keys
