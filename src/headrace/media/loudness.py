"""Where a sound is quiet. All of it is in integers, so that every machine finds the same places."""

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

_FRAMES_PER_SECOND = 50
_FULL_SCALE = 1 << 17  # at which the energy of an hour still fits in 63 bits
_PAUSE_FRAMES = 12  # longer than the stop before a consonant
_SYLLABLE_FRAMES = 5
_VOWEL_HERTZ = 1000
_LAST_BIT = _FULL_SCALE >> 15  # of a file with 16


def cannot_be_speech(samples: Samples, rate: int) -> bool:
    """Whether it is shorter than a syllable, no louder than dither, or as steady as hiss, hum and tones are.

    Speech swings by more than 3 dB in the band of its vowels, even under noise that has thrice its power.
    """
    treble, vowels = (
        np.sort(_levels(samples, rate, _SYLLABLE_FRAMES, span)) for span in (1, rate // _VOWEL_HERTZ // 2)
    )
    if not len(treble) or max(int(treble[-1]), int(vowels[-1])) <= _LAST_BIT**2:
        return True
    is_long = len(samples) >= rate  # a shorter one may be a single vowel
    return is_long and all(int(levels[-1]) <= 2 * int(levels[len(levels) // 10]) for levels in (treble, vowels))


def loud_seconds(samples: Samples, rate: int, first: int) -> float:
    """For how long, from the sample `first` on, it is well above its floor and within 15 dB of its usual peaks."""
    levels = _levels(samples, rate, 1)
    if not len(levels):
        return 0.0
    floor, peak = map(int, np.sort(levels)[[len(levels) // 10, len(levels) * 19 // 20]])
    later = levels[first // (rate // _FRAMES_PER_SECOND) :]
    return int(np.count_nonzero(later > max(2 * floor, peak // 32))) / _FRAMES_PER_SECOND


def windows(samples: Samples, rate: int, longest: int) -> list[range]:
    """Runs of up to `longest` samples that meet in pauses, so that no word is cut in two."""
    cuts = [0]
    while (num_left := len(samples) - cuts[-1]) > longest:
        # The last window gets a sixth at least, since models invent words for a scrap of sound.
        earliest, latest = cuts[-1] + longest * 2 // 3, cuts[-1] + min(longest, num_left - longest // 6)
        cuts.append(earliest + _last_pause(samples[earliest:latest], rate))
    return [range(first, end) for first, end in zip(cuts, [*cuts[1:], len(samples)], strict=True)]


def _last_pause(samples: Samples, rate: int) -> int:
    """The middle of the last stretch that is about as quiet as any."""
    levels = _levels(samples, rate, _PAUSE_FRAMES)
    if not len(levels):
        return len(samples)
    quietest, usual = int(levels.min()), int(np.sort(levels)[len(levels) // 2])
    last = int(np.flatnonzero(levels <= quietest + (usual - quietest) // 256)[-1])
    return (last + _PAUSE_FRAMES // 2) * (rate // _FRAMES_PER_SECOND)


def _levels(samples: Samples, rate: int, num_frames: int, span: int = 1) -> NDArray[np.int64]:
    """The mean square in each run of so many frames.

    It is of the changes from the mean of `span` samples to that of the next, which leaves out hum and rumble.
    """
    size = rate // _FRAMES_PER_SECOND
    sums = np.cumsum(np.rint(np.clip(samples, -1, 1) * np.float32(_FULL_SCALE)).astype(np.int64))
    changes = (sums[2 * span :] - 2 * sums[span:-span] + sums[: -2 * span]) // span if len(sums) > size else sums[:0]
    changes = changes[: len(changes) // size * size].reshape(-1, size)
    totals = np.concatenate([[0], np.cumsum((changes * changes).sum(axis=1))])
    levels: NDArray[np.int64] = (totals[num_frames:] - totals[:-num_frames]) // (num_frames * size)
    return levels
