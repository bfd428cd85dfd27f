"""Media as a tower is given them, whatever file or object they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # an image, as upright [height, width, RGB]


@dataclass(frozen=True)
class Video:
    """Only the frames that a tower asks for are decoded."""

    num_frames: int
    fps: float | None  # of the source, or None if the caller has not said
    height: int
    width: int
    # Takes ascending indices, and a function that shrinks each frame as soon as it is decoded.
    frames: Callable[[Sequence[int], Callable[[Pixels], Pixels]], list[Pixels]]
    needs_sampling: bool | None = None  # true of a file, and None if the caller has not said
    # Where the caller has taken the frames from a longer source: the place of each in it, and its count of frames.
    source_indices: Sequence[int] = ()
    source_length: float = 0


@dataclass(frozen=True)
class Audio:
    samples: NDArray[np.float32]  # of one channel, from -1 to 1
    rate: int
