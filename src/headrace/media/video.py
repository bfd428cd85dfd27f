"""Reads a video."""

from typing import Any

from headrace.media.decoded import Video
from headrace.media.images import read_image
from headrace.media.limits import MediaLimits


def read_video(given: Any, limits: MediaLimits) -> Video:
    frames, metadata = given if isinstance(given, tuple) else (given, {})
    limits.check_frames(len(frames))
    height, width, _ = read_image(frames[0], limits).shape
    return Video(
        len(frames),
        metadata.get("fps", 2.0),
        height,
        width,
        lambda indices, shrink: [shrink(read_image(frames[index], limits)) for index in indices],
    )
