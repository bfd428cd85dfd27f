"""Reads a video file with PyAV. Its packets give the times, so little is decoded but the frames that are asked for."""

import contextlib
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream
from numpy.typing import NDArray

from headrace.core.errors import RequestError
from headrace.media.container import open_container
from headrace.media.decoded import Pixels, Video
from headrace.media.limits import MediaLimits

_REMEDY = "Send an MP4, MOV, WebM, MKV, AVI or GIF file."
_BARE_STREAMS = ("h264", "hevc")  # which have no times
_IN_DECODING_ORDER = ("avi", "asf", *_BARE_STREAMS)  # whose times do not say in which order the frames are shown
_FINE_FPS = 30.0  # frames that come at uneven times are shown at this rate, at least
_MAX_FPS = 1000.0
_MAX_PACKETS = 1 << 22


def read_video_file(data: bytes, limits: MediaLimits) -> Video:
    file = _VideoFile(data, limits)
    return Video(len(file.shown), file.fps, file.height, file.width, file.frames, needs_sampling=True)


class _VideoFile:
    """Stamps are the presentation times of frames, in the stream's own unit."""

    def __init__(self, data: bytes, limits: MediaLimits) -> None:
        self._data, self._limits = data, limits
        with self._opened() as (container, stream):
            limits.check_pixels(stream.codec_context.height, stream.codec_context.width)
            self._pixel_aspect = stream.sample_aspect_ratio or Fraction(1)
            self._read_packets(container, stream)
        self.height, self.width, _ = self.frames([0], lambda pixels: pixels)[0].shape
        # Some cameras and discs store pixels that are not square. The tower's resizing stretches them.
        if self._is_sideways:
            self.height = max(1, round(self.height * self._pixel_aspect))
        else:
            self.width = max(1, round(self.width * self._pixel_aspect))

    def frames(self, indices: Sequence[int], shrink: Callable[[Pixels], Pixels]) -> list[Pixels]:
        self._limits.check_frames(len(indices))
        wanted = [int(self.shown[index]) for index in indices]
        found: dict[int, Pixels] = {}
        with self._opened() as (container, stream):
            for frame, stamps in self._decoded(container, stream, sorted(set(wanted))):
                self._limits.check_pixels(frame.height, frame.width)
                self._is_sideways = bool((turns := round(frame.rotation / 90)) % 2)
                pixels = np.rot90(frame.to_ndarray(format="rgb24").astype(np.uint8, copy=False), turns)
                found |= dict.fromkeys(stamps, shrink(np.ascontiguousarray(pixels)))
        return [found[stamp] for stamp in wanted]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        with open_container(self._data, self._limits, _REMEDY) as container:
            streams = [one for one in container.streams.video if not one.disposition & Disposition.attached_pic]
            if not streams or streams[0].codec_context is None:
                raise RequestError(f"It has no video stream that can be decoded. {_REMEDY}")
            decoder = streams[0].codec_context
            decoder.thread_type = "AUTO"
            # A later frame may be larger than the header says. Decoders count their padding too.
            decoder.options = {"max_pixels": str(min(2 * self._limits.max_image_pixels, 2**31 - 1))}
            yield container, streams[0]

    def _read_packets(self, container: InputContainer, stream: VideoStream) -> None:
        is_bare = container.format.name in _BARE_STREAMS
        unit = 1 / float(stream.guessed_rate or _FINE_FPS) if is_bare else float(stream.time_base or 1)
        stamps, key_stamps, end = list[int](), list[int](), -math.inf
        for number, packet in enumerate(container.demux(stream)):
            if number > _MAX_PACKETS:
                raise RequestError(f"It has over {_MAX_PACKETS} frames. Cut it into parts.")
            if not packet.size or (stamp := number if is_bare else _stamp_of(packet)) is None:
                continue
            if packet.is_keyframe:
                key_stamps.append(stamp)
            if not packet.is_discard:  # a trimmed file keeps frames that only serve to decode others
                stamps.append(stamp)
                end = max(end, stamp + (1 if is_bare else packet.duration or 0))
        self._key_stamps, self._stamps = sorted(key_stamps), np.unique(stamps)
        if key_stamps:  # a recording may begin with frames that depend on ones before it
            self._stamps = self._stamps[self._stamps >= min(key_stamps)]
        if not len(self._stamps):
            raise RequestError(f"It has no frames. {_REMEDY}")
        self._limits.check_seconds(seconds := (end - int(self._stamps[0])) * unit)
        times = (self._stamps - self._stamps[0]) * unit
        self.fps, places = _ticks(times, seconds, (stream.average_rate, stream.guessed_rate))
        self.shown = self._stamps[places]

    def _decoded(
        self, container: InputContainer, stream: VideoStream, wanted: list[int]
    ) -> Iterator[tuple[av.VideoFrame, list[int]]]:
        """Frames, each with the ascending stamps in `wanted` that it stands for. None is left without one."""
        is_counted, in_turn = container.format.name in _IN_DECODING_ORDER, map(int, self._stamps)
        done, last = 0, None
        for packet in container.demux(stream):
            # All that comes before the next wanted frame's key frame is passed over.
            num_keys = 0 if is_counted else bisect_right(self._key_stamps, wanted[done])
            if packet.size and num_keys and (stamp := _stamp_of(packet)) is not None:
                if stamp < self._key_stamps[num_keys - 1]:
                    continue
                if stamp == self._key_stamps[num_keys - 1] and last is not None and packet.is_keyframe:
                    stream.codec_context.flush_buffers()
            for frame in packet.decode():
                last, stamp = frame, next(in_turn, None) if is_counted else _stamp_of(frame)
                if stamp is not None and (reached := bisect_right(wanted, stamp)) > done:
                    yield frame, wanted[done:reached]
                    done = reached
                if done == len(wanted):
                    return
        if last is None:
            raise RequestError("It is damaged: none of its frames can be decoded. Send another copy.")
        yield last, wanted[done:]


def _stamp_of(part: "av.Packet[VideoStream] | av.VideoFrame") -> int | None:
    return part.pts if part.pts is not None else part.dts


def _ticks(
    times: NDArray[np.floating], seconds: float, stated_rates: Sequence[Fraction | None]
) -> tuple[float, NDArray[np.integer]]:
    """An even rate, and the frame that is on show at each of its ticks."""
    places = np.arange(len(times))
    mean_fps = float(places[-1] / times[-1]) if len(times) > 1 else _FINE_FPS
    for rate in map(float, filter(None, (*stated_rates, mean_fps))):
        if np.abs(times * rate - places).max() < 0.25:
            return rate, places
    fps = min(max(mean_fps, _FINE_FPS), _MAX_FPS)
    num_ticks = max(round(seconds * fps), math.ceil(times[-1] * fps) + 1)
    return fps, np.searchsorted(times, (np.arange(num_ticks) + 0.01) / fps, "right") - 1
