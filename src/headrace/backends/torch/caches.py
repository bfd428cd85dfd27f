"""Allocates what a program's ops keep between steps."""

from collections import defaultdict

import torch
from torch import Tensor

from headrace.backends.protocol import Capacity
from headrace.backends.torch.attention import CachePlane
from headrace.core.batch import BLOCK_TOKENS
from headrace.core.cache_groups import RECURRENT, CacheGroup
from headrace.program import ops
from headrace.program.program import Program


class Caches:
    """Blocks end with the spare one and the one of zeros, and states end with the spare one."""

    def __init__(self, program: Program, capacity: Capacity, device: torch.device) -> None:
        self._owners, self._capacity, self._device = program.cache_owners, capacity, device
        self._num_holders = program.num_holders
        self._keys_and_values: dict[ops.Value, tuple[CachePlane, CachePlane]] = {}  # by their owner's `k`
        self.blocks: list[list[Tensor]] = [[] for _ in capacity.num_blocks]  # by table, its layers' caches
        # In the order of `Program.ops_of`, each op's cache as views that begin [block or state, head or channel].
        self.planes: defaultdict[CacheGroup, list[list[Tensor]]] = defaultdict(list)

    def num_own_blocks(self, group: CacheGroup) -> int:
        return -(-self._capacity.num_blocks[group] // self._num_holders.get(group, 1))

    def keys_and_values(self, op: ops.Attention) -> tuple[CachePlane, CachePlane]:
        """Ops that share a cache get the same."""
        owner = self._owners[op.k]
        if owner.k not in self._keys_and_values:
            sizes = self.num_own_blocks(op.cache_group) + 2, op.k.width // op.head_dim, op.head_dim
            keys, values = (CachePlane(format, *sizes, self._device) for format in (owner.keys, owner.values))
            self._add_blocks(op.cache_group, [*keys.blocks(), *values.blocks()])
            self._keys_and_values[owner.k] = keys, values
        return self._keys_and_values[owner.k]

    def pool_keys(self, op: ops.Indexer) -> Tensor:
        """[block, pool, width]"""
        keys = self._floats(self.num_own_blocks(op.cache_group) + 2, BLOCK_TOKENS // op.pool_length, op.k.width)
        self._add_blocks(op.cache_group, [keys[:, :, None]])
        return keys

    def earlier_inputs(self, op: ops.CausalConv) -> Tensor:
        """[slot, token, channel]"""
        states = self._floats(self._capacity.num_states + 1, op.span - 1, op.x.width)
        self.planes[RECURRENT].append([states.transpose(1, 2)])
        return states

    def states(self, op: ops.Recurrence) -> Tensor:
        """[slot, head, key_dim, value_dim]"""
        num_heads = op.decay_gates.width
        states = self._floats(self._capacity.num_states + 1, num_heads, op.key_dim, op.v.width // num_heads)
        self.planes[RECURRENT].append([states])
        return states

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._device, dtype=torch.float32)

    def _add_blocks(self, group: CacheGroup, parts: list[Tensor]) -> None:
        """Each part is [block, slot, head, value]."""
        for blocks in parts:
            blocks[-1] = 0
        self.blocks[self._capacity.table_of(group)] += parts
        self.planes[group].append([blocks.transpose(1, 2) for blocks in parts])
