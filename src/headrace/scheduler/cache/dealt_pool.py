"""A pool whose blocks are held in turn by several ranks, when the cache is split along the sequence."""

from headrace.core.batch import BLOCK_TOKENS, NO_BLOCK
from headrace.scheduler.cache.block_pool import BlockPool, Budget

SPAN_BLOCKS = 128 // BLOCK_TOKENS  # that attention takes at once


class DealtPool(BlockPool):
    """Block b is on holder b % `num_holders`. It tries to keep each span on one holder, and the next span on the next.

    That is only for speed, since a span with several holders must be gathered in every step. So any block will do if
    the best is taken, and the pool has room exactly when a plain one has.
    """

    def __init__(self, budget: Budget, num_blocks: int, block_bytes: int, num_holders: int) -> None:
        super().__init__(budget, num_blocks, block_bytes)
        self._num_holders = num_holders

    def allocate(self, index: int = 0, previous: int = NO_BLOCK) -> int:
        if previous != NO_BLOCK:
            begins_span = index % SPAN_BLOCKS == 0
            holder = (previous + begins_span) % self._num_holders
            # No prefix gives way out of turn for a new span, which is whole on any holder.
            if (place := self._find_empty(holder, may_evict=not begins_span)) is not None:
                self._empty.append(self._empty.pop(place))
        return super().allocate()

    def _find_empty(self, holder: int, *, may_evict: bool) -> int | None:
        """Its place among the empty blocks. The holders take turns, so neither search goes far."""
        empty, count = self._empty, self._num_holders
        for place in reversed(range(len(empty))):
            if empty[place] % count == holder:
                return place
        idle = next((block for block in self._idle if block % count == holder), None) if may_evict else None
        while self.num_committed < self.num_blocks and self._makes_room(idle, may_evict=may_evict):
            self._commit()
            if empty[-1] % count == holder:
                return -1
        if idle is None:
            return None
        self._evict(idle)
        return -1

    def _makes_room(self, idle: int | None, *, may_evict: bool) -> bool:
        """For one more block in the budget. Other pools give up what they released before `idle`."""
        while self._budget.uncommitted_bytes < self.block_bytes:
            others = (pool for pool in self._budget.pools if pool is not self)
            times = {pool: time for pool in others if (time := pool.oldest_spare) is not None}
            if not (may_evict and times) or (idle is not None and self._idle[idle] < min(times.values())):
                return False
            min(times, key=times.__getitem__)._discard()
        return True
