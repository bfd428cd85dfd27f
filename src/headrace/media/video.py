"""Reads a video from a file's bytes, or from its frames with any metadata that vLLM and transformers give them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.media.arrays import as_array
from headrace.media.decoded import Pixels, Video
from headrace.media.images import read_image
from headrace.media.limits import MediaLimits

_check = Checker(RequestError, "In its metadata, ")
_MAX_SOURCE_FRAMES = 1 << 31


def read_video(given: Any, limits: MediaLimits) -> Video:
    metadata: Any = {}
    if isinstance(given, list | tuple) and len(given) == 2 and _is_metadata(given[1]):
        given, metadata = given[0], given[1] or {}
    if isinstance(given, bytes | bytearray | memoryview):
        if not find_spec("av"):
            raise RequestError("It is a video file, which needs PyAV: pip install 'headrace[video]'. Or send frames.")
        from headrace.media.video_file import read_video_file

        return read_video_file(bytes(given), limits)
    if not (isinstance(given, list | tuple) or getattr(given, "ndim", None) == 4):
        raise RequestError(
            "It is neither a video file, a list of frames nor an array of [frames, height, width, 3]. Convert it."
        )
    if not len(given):
        raise RequestError("It has no frames. Send at least one.")
    limits.check_frames(len(given))
    fields = dict(metadata) if isinstance(metadata, Mapping) else vars(metadata)
    video = _with_metadata(_of_frames(_as_levels(given), limits), fields)
    if video.fps:
        limits.check_seconds(max(video.source_length, video.num_frames) / video.fps)
    return video


def _is_metadata(given: object) -> bool:
    return given is None or isinstance(given, Mapping) or hasattr(given, "fps")


def _as_levels(frames: Any) -> Any:
    """Qwen's own utilities give levels as floats. By itself, a dark frame of them would pass for fractions of 1."""
    if not hasattr(frames, "ndim"):
        return frames
    values = as_array(frames)
    are_levels = values.dtype.kind == "f" and values.size and values.min() >= 0 and 2 <= values.max() < 512
    return np.rint(values).clip(max=255).astype(np.uint8) if are_levels else values


def _of_frames(frames: Sequence[Any], limits: MediaLimits) -> Video:
    def read(index: int) -> Pixels:
        try:
            return read_image(frames[index], limits)
        except RequestError as error:
            error.args = (f"Frame {index}: {error}",)
            raise

    def choose(indices: Sequence[int], shrink: Callable[[Pixels], Pixels]) -> list[Pixels]:
        return [shrink(read(index) if index else first) for index in indices]

    first = read(0)
    return Video(len(frames), None, first.shape[0], first.shape[1], choose)


def _with_metadata(video: Video, metadata: Mapping[str, Any]) -> Video:
    fps, total, indices, samples = map(metadata.get, ("fps", "total_num_frames", "frames_indices", "do_sample_frames"))
    if fps is not None:
        video = replace(video, fps=_check.number("fps", fps, 1e-6, 1e6))
    if indices is not None:
        indices = indices.tolist() if hasattr(indices, "tolist") else indices
        if not isinstance(indices, list | tuple | range) or len(indices) != video.num_frames:
            _check.refuse("frames_indices", indices, f"a list of {video.num_frames} numbers, one for each frame")
        indices = [_check.integer("each of frames_indices", index, 0, _MAX_SOURCE_FRAMES) for index in indices]
        # qwen-vl-utils gives the total as a float.
        length = max(indices) + 1 if total is None else _check.number("total_num_frames", total, 1, _MAX_SOURCE_FRAMES)
        video = replace(video, needs_sampling=False, source_indices=indices, source_length=length)
    if samples is not None:
        video = replace(video, needs_sampling=_check.flag("do_sample_frames", samples))
    return video
