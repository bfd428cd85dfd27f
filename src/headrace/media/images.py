"""Reads an image."""

from typing import Any

import numpy as np

from headrace.core.errors import RequestError
from headrace.media.decoded import Pixels
from headrace.media.limits import MediaLimits


def read_image(given: Any, limits: MediaLimits) -> Pixels:
    pixels = np.asarray(given.convert("RGB") if hasattr(given, "convert") else given)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.dtype != np.uint8:
        raise RequestError("It is neither a PIL image nor an array of bytes, [height, width, 3]. Convert it.")
    limits.check_pixels(*pixels.shape[:2])
    return pixels
