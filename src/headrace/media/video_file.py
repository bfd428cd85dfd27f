"""Reads a video file with PyAV. Its packets give the times, so little is decoded but the frames that are asked for."""

import contextlib
import io
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from headrace.core.errors import RequestError
from headrace.media.decoded import Pixels, Video
from headrace.media.limits import MediaLimits

# Playlists and other formats that name further files are left out, and no protocol is allowed that could open one.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng,ivf,yuv4mpegpipe"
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
        bounds = {"max_pixels": str(min(self._limits.max_image_pixels, 2**31 - 1))}  # which the decoders hold to
        allowed = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        try:
            file = io.BytesIO(self._data)
            with av.open(file, "r", options=bounds, container_options=allowed, metadata_errors="ignore") as container:
                streams = [one for one in container.streams.video if not one.disposition & Disposition.attached_pic]
                if not streams or streams[0].codec_context is None:
                    raise RequestError(
                        "It has no video stream that can be decoded. Send a video, such as H.264 in MP4."
                    )
                streams[0].codec_context.options = bounds
                yield container, streams[0]
        except (av.FFmpegError, OSError, ValueError) as error:
            if isinstance(error, RequestError):
                raise
            raise RequestError(
                "It is damaged, or has frames of more than max_image_pixels, or is not a video file of a kind that "
                "Headrace reads. Send an MP4, MOV, WebM, MKV or AVI file."
            ) from None

    def _read_packets(self, container: InputContainer, stream: VideoStream) -> None:
        """Sets the rate, and the stamp of the frame that is on show at each of its ticks."""
        unit, stamps, end = float(stream.time_base or 1), list[int](), 0
        self._key_stamps: list[int] = []
        for number, packet in enumerate(container.demux(stream)):
            if number > _MAX_PACKETS:
                raise RequestError(f"It has over {_MAX_PACKETS} frames. Cut it into parts.")
            if not packet.size or (stamp := _stamp_of(packet)) is None:
                continue
            if packet.is_keyframe:
                self._key_stamps.append(stamp)
            if not packet.is_discard:  # a trimmed file keeps frames that only serve to decode others
                end = max(end, stamp + (packet.duration or 0)) if stamps else stamp + (packet.duration or 0)
                stamps.append(stamp)
                self._limits.check_seconds((end - stamps[0]) * unit)
        if not stamps:
            raise RequestError("It has no frames. Send another video.")
        self._key_stamps.sort()
        self.shown = np.unique(stamps)
        times, count = (self.shown - self.shown[0]) * unit, len(self.shown)
        self._limits.check_seconds(times[-1])
        mean_fps = (count - 1) / times[-1] if count > 1 else _FINE_FPS
        for rate in filter(None, (stream.average_rate, stream.guessed_rate, mean_fps)):
            if np.abs(times * float(rate) - np.arange(count)).max() < 0.25:
                self.fps = float(rate)
                return
        self.fps = min(max(mean_fps, _FINE_FPS), _MAX_FPS)
        num_ticks = max(round((end - self.shown[0]) * unit * self.fps), round(times[-1] * self.fps) + 1)
        self.shown = self.shown[np.searchsorted(times, (np.arange(num_ticks) + 0.01) / self.fps, "right") - 1]

    def _decoded(
        self, container: InputContainer, stream: VideoStream, wanted: list[int]
    ) -> Iterator[tuple[av.VideoFrame, list[int]]]:
        """Frames, each with the ascending stamps in `wanted` that it stands for. None is left without one."""
        done, last = 0, None
        for packet in container.demux(stream):
            if packet.size and (stamp := _stamp_of(packet)) is not None and self._is_needless(stamp, wanted, done):
                continue
            for frame in packet.decode():
                last, stamp = frame, frame.pts if frame.pts is not None else frame.dts
                if stamp is not None and (reached := bisect_right(wanted, stamp)) > done:
                    yield frame, wanted[done:reached]
                    done = reached
                if done == len(wanted):
                    return
        if last is None:
            raise RequestError("It is damaged: none of its frames can be decoded. Send another copy.")
        yield last, wanted[done:]

    def _is_needless(self, stamp: int, wanted: list[int], done: int) -> bool:
        """Whether a frame lies before the key frame from which the next wanted one is decoded."""
        num_keys = bisect_right(self._key_stamps, wanted[done])
        return num_keys > 0 and stamp < self._key_stamps[num_keys - 1]


def _stamp_of(packet: "av.Packet[VideoStream]") -> int | None:
    return packet.pts if packet.pts is not None else packet.dts
