"""Reads a sound from a file's bytes or from samples, and mixes it down to one channel."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import soxr
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.media.arrays import as_array
from headrace.media.decoded import Audio
from headrace.media.limits import MediaLimits

# Every supported model hears this rate. Samples without a rate are taken to have it, and a file is brought to it
# while it is decoded, so that its own rate and channels do not decide how much memory it takes.
SPEECH_RATE = 16000
_MIN_RATE, _MAX_RATE = 1000, 768_000
_MAX_CHANNELS = 64
_MAX_SAMPLE = 2.0**31  # The spectrogram of far larger ones would overflow.


def read_audio(given: Any, limits: MediaLimits) -> Audio:
    """`given` is a file's bytes, samples, or (samples, rate). Channels may be on either axis of the samples."""
    audio = _from_file(bytes(given), limits) if isinstance(given, bytes | bytearray) else _from_samples(given, limits)
    if not len(audio.samples):
        raise RequestError("It holds no samples. Send a recording that is not empty.")
    return audio


def resampled(audio: Audio, rate: int) -> NDArray[np.float32]:
    """At least one sample."""
    if audio.rate == rate:
        return audio.samples
    samples: NDArray[np.float32] = soxr.resample(audio.samples, audio.rate, rate)
    return samples if len(samples) else audio.samples[:1]


def _from_file(data: bytes, limits: MediaLimits) -> Audio:
    from headrace.media.audio_files import decoded_blocks

    def checked() -> Iterator[Audio]:
        seconds = 0.0  # A header may give no length, or a wrong one.
        for block, rate in decoded_blocks(data, limits):
            seconds += len(block) / _checked_rate(rate)
            limits.check_seconds(seconds, is_whole=False)
            yield Audio(_mixed(block), rate)

    nothing = np.zeros(0, np.float32)
    pieces = [nothing]
    for rate, blocks in itertools.groupby(checked(), lambda block: block.rate):
        if rate == SPEECH_RATE:
            pieces += [block.samples for block in blocks]
            continue
        stream = soxr.ResampleStream(rate, SPEECH_RATE, num_channels=1)
        pieces += [stream.resample_chunk(block.samples) for block in blocks]
        pieces.append(stream.resample_chunk(nothing, last=True))
    return Audio(np.concatenate(pieces), SPEECH_RATE)


def _from_samples(given: Any, limits: MediaLimits) -> Audio:
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and not isinstance(given[0], numbers.Real)
    has_rate = is_pair and not isinstance(given[1], list | tuple) and not getattr(given[1], "ndim", 0)
    values, rate = given if has_rate else (given, None)
    rate = SPEECH_RATE if rate is None else _checked_rate(rate)
    try:
        samples = as_array(values)
    except RequestError:
        raise
    except ValueError:
        raise RequestError("Its channels differ in length. Give each the same number of samples.") from None
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        what = f"an array of {samples.dtype} with the shape {samples.shape}" if samples.ndim else show(values)
        raise RequestError(f"It is {what}. Give a file, or (samples, rate) with numbers on one or two axes.")
    if samples.ndim == 1 or not samples.size:
        samples = samples.reshape(samples.size, 1)
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    if samples.shape[1] > _MAX_CHANNELS:
        raise RequestError(f"It has {samples.shape[1]} channels, but the limit is {_MAX_CHANNELS}. Mix them down.")
    limits.check_seconds(len(samples) / rate)
    return Audio(_mixed(_scaled(samples)), rate)


def _checked_rate(rate: Any) -> int:
    if not isinstance(rate, numbers.Real) or not _MIN_RATE <= float(rate) <= _MAX_RATE:
        raise RequestError(f"Its sample rate is {show(rate)}. Give one from {_MIN_RATE} to {_MAX_RATE} Hz.")
    return round(float(rate))


def _scaled(samples: NDArray[Any]) -> NDArray[np.floating]:
    """Integers are PCM, whose whole range becomes -1 to 1."""
    if samples.dtype.kind == "f":
        return samples
    if samples.itemsize == 8:  # Python's own integers, which do not say what their range is
        if np.abs(samples).max(initial=0) > 1:
            raise RequestError("Its samples are integers of no known range. Give floats from -1 to 1, or int16.")
        return samples.astype(np.float32)
    half = np.float32(2 ** (8 * samples.itemsize - 1))
    return samples.astype(np.float32) / half - np.float32(samples.dtype.kind == "u")


def _mixed(samples: NDArray[np.floating]) -> NDArray[np.float32]:
    """From [samples, channels]. Adding one channel at a time rounds alike for every layout in memory."""
    if not float(np.abs(samples).max(initial=0)) <= _MAX_SAMPLE:
        raise RequestError("It has samples that are NaN, infinite or huge. Give samples from -1 to 1.")
    total = samples[:, 0].astype(np.float32)
    for channel in samples.T[1:]:
        total += channel.astype(np.float32)
    total /= np.float32(samples.shape[1])
    return total
