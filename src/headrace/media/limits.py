"""How large a medium may be. A reader checks a file's header against these before it decodes anything."""

from dataclasses import dataclass

from headrace.core.errors import RequestError
from headrace.core.media_options import MAX_IMAGE_PIXELS, MAX_MEDIA_SECONDS, MAX_VIDEO_FRAMES


@dataclass(frozen=True, kw_only=True)
class MediaLimits:
    """Each is the engine option of its name."""

    max_image_pixels: int = MAX_IMAGE_PIXELS  # of one image, or of one frame
    max_video_frames: int = (
        MAX_VIDEO_FRAMES  # of one video: those that are given one by one, or that are decoded from a file
    )
    max_media_seconds: float = MAX_MEDIA_SECONDS  # of one sound or video

    def check_pixels(self, height: int, width: int) -> None:
        if height * width > self.max_image_pixels:
            raise RequestError(
                f"It has {width} by {height} pixels, but the limit is {self.max_image_pixels} in all. "
                "Shrink it, or raise max_image_pixels."
            )

    def check_frames(self, num_frames: int) -> None:
        if num_frames > self.max_video_frames:
            raise RequestError(
                f"It has {num_frames} frames, but the limit is {self.max_video_frames}. "
                "Send fewer, or raise max_video_frames."
            )

    def check_seconds(self, seconds: float, *, is_whole: bool = True) -> None:
        """`is_whole` is false for what has been decoded so far."""
        if seconds > self.max_media_seconds:
            length = f"{seconds:.0f}" if is_whole else f"over {self.max_media_seconds:g}"
            raise RequestError(
                f"It lasts {length} seconds, but the limit is {self.max_media_seconds:g}. "
                "Cut it into parts, or raise max_media_seconds."
            )
