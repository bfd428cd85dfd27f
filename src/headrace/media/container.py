"""Opens a file of sound or video with PyAV, which is the extra [video]."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from headrace.core.errors import RequestError
from headrace.media.limits import MediaLimits

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg also reads playlists and scripts, which name other files and URLs. These formats hold their own data.
_FORMATS = (
    "mov,matroska,avi,flv,asf,mpeg,mpegts,ogg,gif,apng,h264,hevc,ivf,m4v,mpegvideo,yuv4mpegpipe,"
    "aac,ac3,eac3,aiff,amr,ape,caf,flac,mp3,w64,wav,wv"
)


@contextmanager
def open_container(data: bytes, limits: MediaLimits, remedy: str) -> Iterator["InputContainer"]:
    """FFmpeg's errors become RequestError, in the block too. `remedy` is a sentence that names formats to send."""
    try:
        import av
    except ImportError:
        raise RequestError(
            f"It is damaged, or in a format that needs PyAV: pip install 'headrace[video]'. {remedy}"
        ) from None
    allowed = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    bounds = {"max_pixels": str(min(limits.max_image_pixels, 2**31 - 1))}  # Opening a file decodes a few frames.
    try:
        with av.open(
            io.BytesIO(data), "r", options=bounds, container_options=allowed, metadata_errors="ignore"
        ) as container:
            yield container
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:  # The last two come from seeking outside the file.
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"It is damaged, or not in a supported format ({reason}). {remedy}") from None
