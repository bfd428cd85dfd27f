"""What the Triton kernels can take. It does not import Triton."""

from headrace.program.ops import CacheFormat

_MAX_HEAD_BYTES = 1024  # a tile of wider heads overflows the shared memory of smaller GPUs


def operand_bytes(keys: CacheFormat, values: CacheFormat) -> int:
    """Of the widest number that attention multiplies. An 8-bit cache's are float16 by then."""
    return 4 if "float32" in (keys.number, values.number) else 2


def fits_attention_kernel(head_dim: int, keys: CacheFormat, values: CacheFormat) -> bool:
    return head_dim * operand_bytes(keys, values) <= _MAX_HEAD_BYTES
