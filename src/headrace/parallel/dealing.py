"""Shares things out unevenly, in place of padding them."""

from collections.abc import Sequence
from itertools import pairwise

Deal = tuple[range, ...]  # what each taker gets


def deal(count: int, num_takers: int, unit: int = 1) -> Deal:
    """Runs of whole units, the longer ones first. Only the last unit may be short."""
    share, num_longer = divmod(-(-count // unit), num_takers)
    ends = [min(count, unit * (share * index + min(index, num_longer))) for index in range(num_takers + 1)]
    return tuple(range(first, end) for first, end in pairwise(ends))


def deal_groups(sizes: Sequence[int], num_takers: int) -> Deal:
    """Each taker gets whole groups or, if there are too few of them, a part of one."""
    starts = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
    if num_takers <= len(sizes):
        return tuple(range(starts[groups.start], starts[groups.stop]) for groups in deal(len(sizes), num_takers))
    return tuple(
        range(start + part.start, start + part.stop)
        for start, size, takers in zip(starts, sizes, deal(num_takers, len(sizes)), strict=False)
        for part in deal(size, len(takers))
    )


def scaled(runs: Deal, factor: int) -> Deal:
    return tuple(range(run.start * factor, run.stop * factor) for run in runs)


def bounds(runs: Deal) -> tuple[int, ...]:
    return (0, *(run.stop for run in runs))
