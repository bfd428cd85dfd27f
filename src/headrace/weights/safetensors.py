"""Reads safetensors files a few rows at a time."""

import json
import math

from headrace.core.checks import show
from headrace.weights.stored import FileRows, StoredFile, damaged
from headrace.weights.tensor import Tensor, Tensors, dtype_of, is_plausible

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
DTYPE_NAMES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}


def read_file(file: StoredFile) -> Tensors:
    path, file_bytes = file.path, file.version.num_bytes
    header_bytes = int.from_bytes(file.read_opening(8), "little")
    if header_bytes > min(file_bytes - 8, _MAX_HEADER_BYTES):
        raise damaged(path, f"it has {file_bytes} bytes, and gives its safetensors header {header_bytes}")
    text = file.read_opening(8 + header_bytes)[8:]
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)
    start = end = 8 + header_bytes
    tensors = {name: _locate(file, name, entry, start) for name, entry in header.items()}
    # The format allows no gaps or overlaps, which shows any damage to an offset or to the header's length.
    for (first, last), name in sorted((entry["data_offsets"], name) for name, entry in header.items()):
        if start + first != end:
            raise damaged(path, f"{show(name)} begins at byte {show(start + first)}, where {end} was due")
        if (end := start + last) > file_bytes:
            raise damaged(path, f"it has {file_bytes} bytes, but {show(name)} ends at byte {show(end)}")
    if end != file_bytes:
        raise damaged(path, f"it has {file_bytes} bytes, but its tensors end at byte {end}")
    return tensors


def _locate(file: StoredFile, name: str, entry: object, data_offset: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ) and is_plausible(name, shape):
            element = dtype_of(DTYPE_NAMES.get(dtype, "uint8"))  # a tensor of another type is never read
            num_values, num_bytes = math.prod(shape), end - begin
            if num_bytes == num_values * element.itemsize if dtype in DTYPE_NAMES else num_values <= 2 * num_bytes:
                read = FileRows(file, data_offset + begin, element, shape[1:])
                # A code such as "float32" must not pass for one of our own names.
                return Tensor(DTYPE_NAMES.get(dtype, dtype.upper()[:16]), tuple(shape), read)
    raise damaged(file.path, f"its entry for {show(name)}, {show(entry)}, is inconsistent")
