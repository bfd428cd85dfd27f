"""Video files whose frames tell their own numbers."""

import io
from fractions import Fraction

import av
import numpy as np

_BITS, _STRIPE = 8, 8


def numbered(number, height=48):
    """A stripe for each bit, which no codec blurs away."""
    stripes = np.repeat([255 * (number >> bit & 1) for bit in range(_BITS)], _STRIPE).astype(np.uint8)
    return np.broadcast_to(stripes[None, :, None], (height, _BITS * _STRIPE, 3)).copy()


def number_of(frame):
    return sum(int(level > 128) << bit for bit, level in enumerate(frame[4, _STRIPE // 2 :: _STRIPE, 1]))


def video_file(frames, kind="mp4", codec="libx264", *, fps=10, seconds=None, prepare=None, **options):
    """`seconds` has each frame's time, where they are uneven. `prepare` may alter the stream."""
    file = io.BytesIO()
    with av.open(file, "w", format=kind) as container:
        stream = container.add_stream(codec, rate=fps, options={"threads": "1", **options})
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = {"gif": "rgb8", "ffv1": "bgr0"}.get(codec, "yuv420p")
        stream.codec_context.time_base = unit = Fraction(1, 1000) if seconds else 1 / Fraction(fps)
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = round(1000 * seconds[number]) if seconds else number, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
