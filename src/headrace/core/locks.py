"""A lock that a forked child finds free, although a thread of its parent may have held it."""

import os
import threading
import weakref


class ForkSafeLock:
    """Only for data that is whole between any two statements, as the child may find it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _free_all() -> None:
    for lock in _LOCKS:
        lock._lock = threading.Lock()


_LOCKS: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_all)
