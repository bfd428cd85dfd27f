"""Reads a sound."""

from typing import Any

import numpy as np

from headrace.media.decoded import Audio
from headrace.media.limits import MediaLimits


def read_audio(given: Any, limits: MediaLimits) -> Audio:
    samples, rate = given if isinstance(given, tuple) else (given, 16000)
    limits.check_seconds(len(samples) / rate)
    return Audio(np.asarray(samples, np.float32), rate)
