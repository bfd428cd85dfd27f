"""Makes an array of what a caller gave as pixels or samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import RequestError


def as_array(given: Any) -> NDArray[Any]:
    """It raises ValueError if the rows of a list differ in length."""
    if hasattr(given, "detach"):  # a tensor of PyTorch, whose bfloat16 NumPy lacks
        given = (given.float() if given.is_floating_point() else given).detach().cpu()
    if isinstance(given, list | tuple) and _has_strings(given):
        # NumPy would pad each to the longest, which can take a thousand times their memory.
        raise RequestError("It is a list of files or texts, where one file belongs. Send each by itself.")
    return np.asarray(given)


def _has_strings(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    if kinds & {str, bytes, bytearray}:
        return True
    return bool(kinds & {list, tuple}) and any(_has_strings(one) for one in items if isinstance(one, list | tuple))
