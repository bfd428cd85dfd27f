"""What the Triton kernels can take. It does not import Triton."""

from headrace.program.ops import CacheFormat

_MAX_HEAD_BYTES = 1024  # a tile of wider heads overflows the shared memory of smaller GPUs


def fits_attention_kernel(head_dim: int, keys: CacheFormat, values: CacheFormat, chunk_length: int) -> bool:
    return not chunk_length and all(
        cache.number in ("float32", "float16") and cache.head_bytes(head_dim) <= _MAX_HEAD_BYTES
        for cache in (keys, values)
    )
