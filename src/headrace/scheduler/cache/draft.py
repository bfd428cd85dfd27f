"""A draft model's cache groups. They are filled only when drafts are wanted, so they lag behind the target's."""

from collections.abc import Collection

from headrace.core.batch import Chunk
from headrace.scheduler.cache.base import Cache
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.sequence import TokenSequence


class DraftCache(Cache):
    """The groups have a manager of their own, in which a twin of each sequence tracks the draft model's progress.

    They have their own part of the budget too, so a draft never costs the target a block.
    """

    def __init__(self, manager: CacheManager) -> None:
        self.manager = manager
        self._twins: dict[TokenSequence, TokenSequence] = {}

    def catch_up(
        self, sequence: TokenSequence, max_rows: int, num_drafts: int, active: Collection[TokenSequence]
    ) -> Chunk | None:
        """A chunk of the tokens that the draft model has yet to read, with room to make `num_drafts` after the last.

        Sequences that are not `active` give up their memory for it. None if there is still too little.
        """
        manager = self.manager
        if not (twin := self._twins.get(sequence)):
            twin = sequence.twin()
            while not manager.admit(twin):
                if not self._release_one(active):
                    return None
            self._twins[sequence] = twin
        start, length = twin.num_begun, len(twin.token_ids)
        end = start + min(max_rows, *manager.cut([twin], [length - start]))
        while not manager.grow(twin, start, end + num_drafts - 1 if end == length else end):
            if not self._release_one(active):
                self.release(sequence)
                return None
        chunk = Chunk(twin.token_ids[start:end], start, twin.block_tables, twin.num_prompt_tokens)
        manager.begin(twin, chunk, end)
        twin.num_computed = twin.num_begun = end
        return chunk

    def accept_drafts(self, sequence: TokenSequence, count: int) -> None:
        """So many of the drafts that the draft model has read are now the sequence's tokens."""
        if twin := self._twins.get(sequence):
            self.manager.accept_drafts(twin, twin.num_computed, twin.num_computed + count)

    def release(self, sequence: TokenSequence) -> None:
        if twin := self._twins.pop(sequence, None):
            self.manager.release(twin)

    def forget_prefixes(self) -> None:
        self.manager.forget_prefixes()

    def restart(self) -> None:
        self._twins.clear()
        self.manager.restart()

    def _release_one(self, active: Collection[TokenSequence]) -> bool:
        if idle := next((sequence for sequence in self._twins if sequence not in active), None):
            self.release(idle)
        return idle is not None
