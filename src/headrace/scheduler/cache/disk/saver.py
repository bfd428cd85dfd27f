"""Copies computed blocks and states out of the back end between steps, and has a thread write them."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

from headrace.core.cache_groups import CacheAccess, CacheGroup, Planes
from headrace.core.log import logger
from headrace.scheduler.cache.base import StoredCache
from headrace.scheduler.cache.disk.entry_format import PIECE_BYTES, EntryFormat
from headrace.scheduler.cache.disk.folder import Entry, PrefixFolder
from headrace.scheduler.cache.disk.worker import Worker

Uses = dict[Entry, int]  # the time of each one's use, in nanoseconds

_MAX_PENDING_BYTES = 256 << 20  # of copies that are not written yet. One more piece may be begun below it
_MAX_UNSAVED = 1 << 16
_USE_BYTES = 200  # that one item of `Uses` takes
_RETRY_SECONDS = 60.0


class _Copy(NamedTuple):
    finish: Callable[[], Planes]
    group: CacheGroup
    uses: Uses
    due_step: int  # after which `finish` does not wait for any step


class Saver:
    """What a slow disk leaves unsaved waits in the cache itself, and is lost only if it is evicted from there first."""

    def __init__(
        self,
        folder: PrefixFolder,
        backend: CacheAccess,
        caches: Mapping[CacheGroup, StoredCache],
        formats: Mapping[CacheGroup, EntryFormat],
    ) -> None:
        self._folder, self._backend, self._caches, self._formats = folder, backend, caches, formats
        self._writer = _Writer(folder)
        self._worker = Worker("headrace-disk-writer")
        self._unsaved: OrderedDict[Entry, int] = OrderedDict()
        self._num_new_bytes = 0  # offered since the last `advance`
        self._copies: deque[_Copy] = deque()
        self._jobs: deque[tuple[Future[Uses | None], int]] = deque()  # each with the bytes that it holds
        self._submit(partial(self._writer.attempt, folder.trim), 0)

    def offer(self, uses: Uses) -> None:
        """Entries that the steps begun so far leave in the cache."""
        self._num_new_bytes += sum(self._formats[entry.group].num_bytes for entry in uses)
        self._enqueue(uses)

    def refresh(self, uses: Uses) -> None:
        """Entries that a sequence has found in the cache. Those that the disk has lost are saved again."""
        self._enqueue({entry: uses.pop(entry) for entry in list(uses) if entry in self._unsaved})
        if uses and self._num_pending_bytes < 2 * _MAX_PENDING_BYTES:
            self._submit(partial(_touch_all, self._folder, uses), len(uses) * _USE_BYTES)

    def advance(self, num_finished: int, num_in_flight: int) -> None:
        """Between steps, of which so many have finished and are in flight. It waits for none, nor for the disk."""
        while self._jobs and self._jobs[0][0].done():
            self._enqueue(self._jobs.popleft()[0].result() or {})
        if self._writer.is_paused:
            self._unsaved.clear()
        if self._unsaved and (room := _MAX_PENDING_BYTES - self._num_pending_bytes) > 0:
            # A large model's step computes more than a piece, and would otherwise outrun even the fastest disk.
            self._begin_copies(max(PIECE_BYTES, min(room, self._num_new_bytes)), num_finished + num_in_flight)
        self._num_new_bytes = 0
        while self._copies and (self._copies[0].due_step <= num_finished or not num_in_flight):
            self._write(self._copies.popleft())

    def flush(self, seconds: float) -> None:
        """Waits until all that was offered is written, but no longer than this."""
        deadline = time.monotonic() + seconds
        while self._unsaved or self._copies or self._jobs:
            self.advance(0, 0)
            if threading.current_thread() is self._worker.thread:  # the garbage collector may call from any thread
                return
            if self._jobs and wait([self._jobs[0][0]], deadline - time.monotonic()).not_done:
                logger.warning("%s is too slow, so the latest prefixes have not been saved.", self._folder.path)
                return

    def clear(self) -> None:
        """Has the model's entries removed, after the writes that are under way."""
        self.forget()
        self._jobs.clear()  # so that nothing which they find missing is saved again
        self._submit(partial(self._writer.attempt, self._folder.clear), 0)

    def forget(self) -> None:
        """All that has not reached the writer."""
        self._unsaved.clear()
        self._copies.clear()

    @property
    def _num_pending_bytes(self) -> int:
        copying = sum(len(copy.uses) * self._formats[copy.group].num_bytes for copy in self._copies)
        return copying + sum(num_bytes for _, num_bytes in self._jobs)

    def _enqueue(self, uses: Uses) -> None:
        for entry, used_ns in uses.items():
            if len(self._unsaved) < _MAX_UNSAVED:
                self._unsaved[entry] = max(used_ns, self._unsaved.get(entry, 0))

    def _begin_copies(self, max_bytes: int, due_step: int) -> None:
        chosen: dict[CacheGroup, tuple[Uses, list[int]]] = {}
        num_bytes = 0
        while self._unsaved and num_bytes < max_bytes:
            entry, used_ns = self._unsaved.popitem(last=False)
            entry_bytes = self._formats[entry.group].num_bytes
            index = self._caches[entry.group].locate(entry.prefix_hash)
            if index is not None and self._folder.has_room_for(entry_bytes):
                uses, indices = chosen.setdefault(entry.group, ({}, []))
                uses[entry] = used_ns
                indices.append(index)
                num_bytes += entry_bytes
        for group, (uses, indices) in chosen.items():
            self._copies.append(_Copy(self._backend.begin_read(group, indices), group, uses, due_step))

    def _write(self, copy: _Copy) -> None:
        planes, format = copy.finish(), self._formats[copy.group]
        entries = ((*use, format.pack(planes, index)) for index, use in enumerate(copy.uses.items()))
        write = partial(self._folder.write, entries)  # so the entries are packed on the writer's thread
        self._submit(partial(self._writer.attempt, write), len(copy.uses) * format.num_bytes)

    def _submit(self, job: Callable[[], Uses | None], num_bytes: int) -> None:
        """The entries that `job` returns are saved."""
        self._jobs.append((self._worker.submit(job), num_bytes))


class _Writer:
    """A failure, such as a full disk, stops the writing for a while. Only the first is logged."""

    def __init__(self, folder: PrefixFolder) -> None:
        self._path = folder.path
        self._failed_at: float | None = None

    @property
    def is_paused(self) -> bool:
        return self._failed_at is not None and time.monotonic() < self._failed_at + _RETRY_SECONDS

    def attempt(self, change: Callable[[], None]) -> None:
        try:
            change()
        except FileNotFoundError:
            pass  # The user has just deleted the folder, and the next write makes it again.
        except (OSError, MemoryError) as error:
            if self._failed_at is None:
                logger.warning(
                    "Cannot write to the prefix cache in %s (%s), so new prefixes are not saved until that is mended. "
                    "Free some space, lower prefix_cache_dir_bytes, or choose another prefix_cache_dir.",
                    self._path,
                    getattr(error, "strerror", "out of memory"),
                )
            self._failed_at = time.monotonic()


def _touch_all(folder: PrefixFolder, uses: Uses) -> Uses:
    """Returns those that are missing."""
    return {entry: used_ns for entry, used_ns in uses.items() if not folder.touch(entry, used_ns)}
