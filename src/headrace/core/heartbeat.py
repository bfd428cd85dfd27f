"""A count that grows for as long as this process's model makes progress, even in the middle of a step."""

from collections.abc import Callable

_counters: list[Callable[[], int]] = []
_num_beats = 0


def watch(counter: Callable[[], int]) -> None:
    """For progress that is made outside Python."""
    _counters.append(counter)


def beat() -> None:
    global _num_beats
    _num_beats += 1


def count() -> int:
    return _num_beats + sum(counter() for counter in _counters)
