"""E4M3 numbers as bytes, since GPUs before compute capability 8.9 have no such type. Neither way knows of NaN."""

import triton
import triton.language as tl


@triton.jit
def decode(levels: tl.tensor) -> tl.tensor:
    """As float16. Moved into place, a byte's bits are the float16 of 1/256 its value."""
    wide = levels.to(tl.uint16)
    return ((wide & 0x7F) << 7 | (wide & 0x80) << 8).to(tl.float16, bitcast=True) * 256


@triton.jit
def encode(values: tl.tensor) -> tl.tensor:
    """The nearest to each float32, which must be within 448. Ties go to the even one."""
    sizes = tl.abs(values)
    bits = sizes.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (sizes + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum's last bit is worth 2 ** -9
    signs = values.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(sizes < 0.015625, subnormal, normal) | signs).to(tl.uint8)
