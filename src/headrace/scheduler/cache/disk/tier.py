"""Follows each sequence's life as a cache group does, and tells the saver and the loader what to do."""

import os
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Protocol

from headrace.core.batch import BLOCK_TOKENS, Chunk
from headrace.core.cache_groups import RECURRENT, CacheAccess, CacheGroup
from headrace.core.log import logger
from headrace.scheduler.cache.base import Cache, StoredCache
from headrace.scheduler.cache.block_pool import Budget
from headrace.scheduler.cache.disk.entry_format import EntryFormat
from headrace.scheduler.cache.disk.folder import Entry, PrefixFolder
from headrace.scheduler.cache.disk.loader import Loader
from headrace.scheduler.cache.disk.saver import Saver, Uses
from headrace.scheduler.sequence import TokenSequence

FLUSH_SECONDS = 30.0
_LOOKAHEAD = 128  # of the waiting requests
_IDLE_SECONDS = 0.005  # for which an engine with nothing else to do waits for the reader, and so ignores new requests
_TOKEN_NS = 10


class Memory(Protocol):
    """What the tier needs of the cache manager."""

    budget: Budget
    groups: dict[CacheGroup, StoredCache]

    def find(self, sequence: TokenSequence) -> int: ...

    def bytes_to_admit(self, sequence: TokenSequence, length: int) -> int | None: ...


class DiskTier(Cache):
    """Every whole block and snapshot is saved as soon as it is computed."""

    def __init__(self, folder: PrefixFolder, backend: CacheAccess, memory: Memory) -> None:
        """It keeps no reference to `memory`, which owns it."""
        self._folder, self._backend, self._groups, self._budget = folder, backend, memory.groups, memory.budget
        self._formats = {group: EntryFormat(backend.begin_read(group, [])()) for group in memory.groups}
        if not folder.has_room_for(num_bytes := sum(format.num_bytes for format in self._formats.values())):
            logger.warning(
                "prefix_cache_dir_bytes=%d holds no prefix, since even %d tokens take %d bytes. Raise it.",
                folder.max_bytes,
                BLOCK_TOKENS,
                num_bytes,
            )
        self._admitted_ns: dict[TokenSequence, int] = {}
        self._awaited: dict[int, Uses] = {}  # by slot, the snapshots that steps in flight take
        self._num_steps = self._num_steps_seen = 0
        self.num_queried_tokens = self.num_found_tokens = 0
        self._process = 0
        self._start_threads()

    @property
    def num_bytes(self) -> int:
        return self._folder.num_bytes

    def unhindered(self, waiting: Iterator[TokenSequence], memory: Memory) -> Iterator[TokenSequence]:
        """Those that need not wait for the disk. Reading begins for the others, once there is memory for them."""
        self._start_threads()
        loader = self._loader
        for sequence in islice(waiting, _LOOKAHEAD):
            if loader.is_reading_for(sequence):
                continue
            length = memory.find(sequence)
            num_bytes = memory.bytes_to_admit(sequence, length)
            if num_bytes is None or not loader.may_have_more(sequence, length):
                yield sequence
            elif loader.is_full:
                return
            else:
                loader.begin(sequence, length, num_bytes - loader.num_promised_bytes)

    def shared_length(self, sequence: TokenSequence) -> int:
        """Of its prompt with one that is on disk, as far as that is known."""
        search = self._loader.searches.get(sequence)
        return search.shared_length if search else 0

    def exchange(self, num_in_flight: int) -> None:
        """After each step, and now and then while there is none. Every step that was scheduled must have been begun."""
        self._start_threads()
        is_idle = self._num_steps == self._num_steps_seen
        self._num_steps_seen = self._num_steps
        self._saver.advance(self._num_steps, num_in_flight)
        self._loader.advance(_IDLE_SECONDS if is_idle else 0)

    def flush(self) -> None:
        """Waits until the disk has all that has been computed."""
        if self._process == os.getpid():
            self._saver.flush(FLUSH_SECONDS)

    def clear(self) -> None:
        """Removes this model's entries from the disk."""
        self._start_threads()
        self._loader.drop_all()
        self._saver.clear()
        self.flush()

    def is_computing_prefix(self, sequence: TokenSequence) -> bool:
        return self._loader.is_reading

    def bytes_to_admit(self, sequence: TokenSequence, length: int) -> int | None:
        """A request that passes those which are being read leaves their memory to them."""
        return self._loader.num_promised_bytes

    def resume(self, sequence: TokenSequence, length: int) -> None:
        if sequence.num_cached_tokens is None:  # and otherwise it was counted before it was preempted
            search, hidden = self._loader.searches.get(sequence), sequence.request.num_virtual_tokens
            in_memory = min(length, search.memory_length) if search else length
            found = min(length, search.disk_length) if search else 0
            self.num_queried_tokens += sequence.num_prompt_tokens - max(in_memory, hidden)
            self.num_found_tokens += max(0, found - max(in_memory, hidden))
        self._loader.drop(sequence)
        self._admitted_ns[sequence] = time.time_ns()
        uses = self._block_uses(sequence, 0, length)
        if RECURRENT in self._groups and length and not length % BLOCK_TOKENS:
            uses |= self._use(sequence, RECURRENT, length)
        self._saver.refresh(uses)

    def begin(self, sequence: TokenSequence, chunk: Chunk, end: int) -> None:
        if chunk.state_snapshot >= 0:
            self._awaited[chunk.state_snapshot] = self._use(sequence, RECURRENT, end)

    def share(self, sequence: TokenSequence, start: int, end: int) -> None:
        self._saver.offer(self._block_uses(sequence, start, end))

    def finish(self, chunks: Sequence[Chunk]) -> None:
        self._num_steps += 1
        for chunk in chunks if self._awaited else ():
            self._saver.offer(self._awaited.pop(chunk.state_snapshot, {}))

    def release(self, sequence: TokenSequence) -> None:
        self._loader.drop(sequence)
        self._admitted_ns.pop(sequence, None)

    def restart(self) -> None:
        """A copy that was begun may be of what a failed step should have computed."""
        self._loader.drop_all()
        self._saver.forget()
        self._awaited.clear()
        self._admitted_ns.clear()

    def _start_threads(self) -> None:
        """Unless this process has them. A forked child has none of its parent's."""
        if self._process != os.getpid():
            self._process = os.getpid()
            self._saver = Saver(self._folder, self._backend, self._groups, self._formats)
            self._loader = Loader(self._folder, self._backend, self._groups, self._formats, self._budget)

    def _block_uses(self, sequence: TokenSequence, start: int, end: int) -> Uses:
        """Of the blocks that the tokens from `start` to `end` complete."""
        uses: Uses = {}
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            for group in self._groups:
                if group.has_blocks:
                    uses |= self._use(sequence, group, (index + 1) * BLOCK_TOKENS)
        return uses

    def _use(self, sequence: TokenSequence, group: CacheGroup, length: int) -> Uses:
        """A later entry counts as used a little earlier, so that a prefix is evicted from its end."""
        return {Entry(group, sequence.prefix_hash(length)): self._admitted_ns[sequence] - length * _TOKEN_NS}
