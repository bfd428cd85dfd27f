"""The metadata and tensors of a GGUF file, or of the parts of a split one.

The gguf package's reader takes seconds over a large vocabulary, and trusts the header's sizes.
"""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.weights.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, BlockType, type_name
from headrace.weights.stored import FileRows, StoredFile, damaged
from headrace.weights.tensor import MAX_NAME_CHARACTERS, Tensor, Tensors, dtype_of

MAGIC = b"GGUF"
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MANY_STRINGS = 100
_USUAL_HEADER_BYTES, _MAX_HEADER_BYTES = 16 << 20, 128 << 20
_MAX_ENTRIES = 1 << 16  # of the metadata, and of the tensor table
_MAX_ITEMS = 1 << 21  # in all the arrays; a vocabulary of 250,000 has about three times that, with its types and merges


@dataclass
class Contents:
    files: Sequence[StoredFile]
    metadata: dict[str, Any]
    tensors: Tensors = field(default_factory=dict)
    widened: Counter[BlockType] = field(default_factory=Counter)  # tensors, by their type
    asked: set[str] = field(default_factory=set)  # the keys under the architecture's name that have been looked up


def read_contents(paths: Sequence[Path]) -> Contents:
    files = list(map(StoredFile, paths))
    first, *others = map(_read_file, files)
    for number, part in enumerate((first, *others)):
        position = (part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1)
        if position != (number, len(paths)):
            raise ModelError(
                f"{paths[number]} is part {show(position[0])} (from 0) of a model in {show(position[1])} files, but "
                f"is named as part {number} of {len(paths)}. Give the files their names, NAME-00001-of-0000N.gguf."
            )
    for part in others:
        if repeated := first.tensors.keys() & part.tensors.keys():
            raise damaged(part.files[0].path, f"its tensor {show(min(repeated))} is in another part too")
        first.tensors |= part.tensors
        first.widened += part.widened
    first.files = files
    return first


def architecture_in(opening: bytes) -> str | None:
    """From a file's first bytes alone, since the converter writes it first."""
    key = b"general.architecture"
    _, found, rest = opening.partition(struct.pack(f"<Q{len(key)}sI", len(key), key, _STRING))
    end = 8 + int.from_bytes(rest[:8], "little")
    return rest[8:end].decode("utf-8", "replace") if found and end <= len(rest) else None


def _read_file(file: StoredFile) -> Contents:
    path = file.path
    for limit in (_USUAL_HEADER_BYTES, _MAX_HEADER_BYTES):
        data = file.read_opening(limit)
        if not data.startswith(MAGIC):
            raise ModelError(f"{path} is not a GGUF file: it begins with {show(data[:4])}. Download it again.")
        try:
            return _Header(file, data).parse()
        except struct.error:  # the data has run out
            continue
    raise damaged(path, f"its header does not end within its first {len(data)} bytes")


class _Header:
    def __init__(self, file: StoredFile, data: bytes) -> None:
        self._file, self._data = file, data
        self._path, self._file_bytes = file.path, file.version.num_bytes
        self._offset, self._num_items = len(MAGIC), 0

    def parse(self) -> Contents:
        version, num_tensors, num_values = self._unpack("IQQ")
        if version not in (2, 3):
            raise ModelError(
                f"{self._path} has GGUF version {version}, where Headrace reads little-endian files of versions 2 "
                "and 3. Convert the model again."
            )
        if max(num_tensors, num_values) > _MAX_ENTRIES:
            raise damaged(self._path, f"it counts {num_tensors} tensors and {num_values} settings, over {_MAX_ENTRIES}")
        contents = Contents([self._file], {})
        for _ in range(num_values):
            (key,) = self._strings(1)
            if key in contents.metadata:
                raise damaged(self._path, f"it has {show(key)} twice")
            contents.metadata[key] = self._value(key)
        entries = []
        for _ in range(num_tensors):
            (name,), (rank,) = self._strings(1), self._unpack("I")
            if len(name) > MAX_NAME_CHARACTERS:
                raise damaged(self._path, f"it has a tensor named {show(name)}")
            if not 1 <= rank <= 4:
                raise damaged(self._path, f"its tensor {show(name)} has {rank} dimensions")
            *sizes, number, offset = self._unpack(f"{rank}QIQ")
            entries.append((offset, name, number, tuple(reversed(sizes))))

        alignment = contents.metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise damaged(self._path, f"its alignment is {show(alignment)}")
        start = end = -(-self._offset // alignment) * alignment
        for offset, name, number, shape in sorted(entries):
            # Nothing lies between tensors, so this also catches most damage to an offset, a type or a size.
            if start + offset != -(-end // alignment) * alignment or name in contents.tensors or not all(shape):
                raise damaged(self._path, f"its entry for {show(name)} is inconsistent")
            contents.tensors[name], num_bytes = self._tensor(name, number, shape, start + offset)
            if (end := start + offset + num_bytes) > self._file_bytes:
                raise damaged(self._path, f"it has {self._file_bytes} bytes, but {show(name)} ends at byte {end}")
            if number in BLOCK_TYPES and BLOCK_TYPES[number].is_widened:
                contents.widened[BLOCK_TYPES[number]] += 1
        return contents

    def _tensor(self, name: str, number: int, shape: tuple[int, ...], offset: int) -> tuple[Tensor, int]:
        if dtype := FLOAT_TYPES.get(number):
            read = FileRows(self._file, offset, dtype_of(dtype), shape[1:])
            return Tensor(dtype, shape, read), math.prod(shape) * dtype_of(dtype).itemsize
        if (kind := BLOCK_TYPES.get(number)) is None:
            raise ModelError(
                f"The tensor {show(name)} of {self._path} has the type {type_name(number)}, which Headrace cannot "
                "read. Use a file of another type, such as Q4_K_M or Q8_0."
            )
        if len(shape) < 2 or shape[-1] % kind.num_values:
            raise damaged(self._path, f"its tensor {show(name)} is not a matrix of whole {kind.name} blocks")
        stored = (*shape[:-1], shape[-1] // kind.num_values * kind.num_bytes)
        read = FileRows(self._file, offset, dtype_of("uint8"), stored[1:])
        return Tensor(kind.format, shape, read), math.prod(stored)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._offset)
        self._offset += struct.calcsize("<" + layout)
        return values

    def _value(self, key: str) -> Any:
        (kind,) = self._unpack("I")
        is_array, count = kind == _ARRAY, 1
        if is_array:
            kind, count = self._unpack("IQ")
            self._num_items += count
            if self._num_items > _MAX_ITEMS:
                raise damaged(self._path, f"{show(key)} counts {count} items, where all may have {_MAX_ITEMS}")
        if kind != _STRING and kind not in _SCALARS:
            raise damaged(self._path, f"the value of {show(key)} has the unknown type {kind}")
        values: list[Any] = self._strings(count) if kind == _STRING else list(self._unpack(f"{count}{_SCALARS[kind]}"))
        if _SCALARS.get(kind) == "f" and not is_array:
            return float(str(np.float32(values[0])))  # as the config had it
        return values if is_array else values[0]

    def _strings_at_once(self, count: int) -> list[str] | None:
        """A vocabulary, several times quicker. A short string's length ends in zeros, which text does not have."""
        data = np.frombuffer(self._data, np.uint8, offset=self._offset)[: 32 * count]
        zeros = data == 0
        pairs = zeros[:-1] & zeros[1:]
        starts = 6 + np.flatnonzero(pairs[:-5] & pairs[2:-3] & pairs[4:-1] & ~zeros[6:])[:count]
        if len(starts) < count or starts[0] != 8:
            return None
        ends = starts + data[starts - 8] + 256 * data[starts - 7].astype(int)
        text = data[: ends[-1]].copy()
        if len(text) < ends[-1] or not np.array_equal(ends[:-1] + 8, starts[1:]):
            return None
        text[starts - 8] = text[starts - 7] = 0
        if len(text) - np.count_nonzero(text) != 8 * count:
            return None
        self._offset += len(text)
        return text[8:].tobytes().decode("utf-8", "replace").split("\0" * 8)

    def _strings(self, count: int) -> list[str]:
        if count > _MANY_STRINGS and (quickly := self._strings_at_once(count)):
            return quickly
        data, end, length_at = self._data, self._offset, struct.Struct("<Q").unpack_from
        strings, last = [], min(self._file_bytes, _MAX_HEADER_BYTES)
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            if end > last:
                raise damaged(self._path, f"the string at byte {start} has a length of {end - start}")
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._offset = end
        self._unpack("")
        return strings
