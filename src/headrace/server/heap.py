"""Returns freed memory to the system. glibc would keep, for each thread, what its largest request took."""

import asyncio
import ctypes
import platform
from collections.abc import Awaitable, Callable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_THRESHOLD_BYTES = 1 << 20  # above the 256 KB that asyncio allocates for every read
_TRIM_SECONDS = 2.0


async def keep_trimmed(until_in_use: Callable[[], Awaitable[object]]) -> None:
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):  # left alone, they rise with the largest block yet freed
        libc.mallopt(parameter, _THRESHOLD_BYTES)
    while True:
        await until_in_use()
        await asyncio.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)
