"""What the Triton kernels can take. It does not import Triton."""

from headrace.program.ops import CacheFormat

# By the cache's type. A tile of wider heads overflows the shared memory of smaller GPUs.
_MAX_HEAD_DIMS = {"float16": 512, "float32": 256}


def fits_attention_kernel(head_dim: int, keys: CacheFormat, values: CacheFormat, chunk_length: int) -> bool:
    return not chunk_length and all(head_dim <= _MAX_HEAD_DIMS.get(cache.number, 0) for cache in (keys, values))
