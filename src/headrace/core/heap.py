"""Gives memory back to the system."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def give_back_freed() -> None:
    """glibc and torch would each keep what has been freed, for their own later use."""
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def discard_pages(views: Sequence[NDArray[Any]]) -> None:
    """Of one mapping, from the first byte of any view to the last. They stay addressable, with arbitrary contents."""
    if not (bounds := [np.lib.array_utils.byte_bounds(view) for view in views if view.size]):
        return
    first = -(-min(low for low, _ in bounds) // mmap.PAGESIZE) * mmap.PAGESIZE
    end = max(high for _, high in bounds) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)
