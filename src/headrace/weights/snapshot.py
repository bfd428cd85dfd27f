"""A private copy of a checkpoint's tensors, which an engine can load as often as it must, whatever becomes of them.

The copy is one temporary file. On Linux it has no name, so it is gone however its process ends.
"""

import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, Quantized
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.floats import as_floats
from headrace.weights.identity import digest_of_arrays, digest_of_fields
from headrace.weights.naming import Naming
from headrace.weights.quantized.scheme import Scheme
from headrace.weights.stored import FileRows, StoredFile, Version
from headrace.weights.tensor import NUMBER_TYPES, Order, Tensor, dtype_of

_PIECE_BYTES = 16 << 20  # that go to another host in one message


class Place(NamedTuple):
    """A tensor, and how its rows lie in the file."""

    dtype: str | Quantized
    shape: tuple[int, ...]
    order: Order | None
    offset: int
    element: str
    row_shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Description:
    """What makes a checkpoint of the tensors."""

    name: str
    hidden_size: int
    scheme: Scheme
    naming: Naming
    files_identity: str | None = None  # if they come from files
    config: Mapping[str, Any] | None = None  # if it takes the place of the model's


@dataclass(frozen=True, eq=False)
class Snapshot:
    """It can be pickled. The file lasts for as long as the object that `take_snapshot` returned."""

    description: Description
    places: Mapping[str, Place]
    identity: str
    path: Path
    version: Version

    def is_same(self, other: "Snapshot | None") -> bool:
        return other is not None and (self.path, self.version) == (other.path, other.version)

    @property
    def is_in_reach(self) -> bool:
        """On another host the path leads to nothing, or to something else."""
        return os.path.isfile(self.path) and Version.of(self.path) == self.version

    def moved_to(self, path: Path) -> "Snapshot":
        """On the host that has a whole copy of its file there."""
        return replace(self, path=path, version=Version.of(path))

    def pieces(self) -> Iterator[bytes]:
        with _OpenFile(self.path).open() as file:
            yield from iter(lambda: file.read(_PIECE_BYTES), b"")

    def open(self) -> Checkpoint:
        file, about = _OpenFile(self.path), self.description
        tensors = {
            name: Tensor(
                one.dtype, one.shape, FileRows(file, one.offset, dtype_of(one.element), one.row_shape), one.order
            )
            for name, one in self.places.items()
        }
        return Checkpoint(about.name, tensors, about.hidden_size, about.scheme, lambda: self.identity, about.naming)


class _OpenFile(StoredFile):
    """Its path is a link to a descriptor, which can be opened but not resolved."""

    def __init__(self, path: Path) -> None:
        self.path = self.real_path = path
        with self._explaining():
            self.version = Version.of(path)


def new_file() -> tuple[IO[bytes], Path]:
    """With the path by which this host's processes can read it, until it is closed."""
    file: IO[bytes]
    with _explaining_room():
        if sys.platform == "linux":
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            return file, Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        file = tempfile.NamedTemporaryFile(buffering=0, prefix="headrace-weights-")  # noqa: SIM115
        return file, Path(file.name)


def append(file: IO[bytes], data: bytes | memoryview) -> None:
    """The file has no buffer, which after a failure would fail again when it is closed."""
    rest = memoryview(data)
    with _explaining_room():
        while rest:
            rest = rest[file.write(rest) :]


@contextmanager
def _explaining_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"Cannot keep a copy of the weights in {tempfile.tempdir or 'a temporary folder'} ({error.strerror}). "
            "Set TMPDIR to a folder with room for two copies."
        ) from None


def take_snapshot(tensors: Iterable[tuple[str, Tensor]], description: Description, largest: float) -> Snapshot:
    """Each tensor is copied before the next is asked for. A matrix may have no value beyond `largest`."""
    file, path = new_file()
    places: dict[str, Place] = {}
    digests: dict[str, object] = {}
    try:
        for name, tensor in tensors:
            if name in places:
                raise ModelError(f"The tensor {show(name)} is given twice. Give each once.")
            places[name] = _place(tensor, file.tell())
            if tensor.dtype in NUMBER_TYPES or isinstance(tensor.dtype, Quantized):  # and no other is ever read
                digests[name] = [tensor.dtype, tensor.shape, digest_of_arrays(_copied(name, tensor, file, largest))]
    except BaseException:
        file.close()
        raise
    snapshot = Snapshot(
        description, places, description.files_identity or digest_of_fields(digests), path, Version.of(path)
    )
    weakref.finalize(snapshot, file.close)
    return snapshot


def _place(tensor: Tensor, offset: int) -> Place:
    element, row_shape = str(tensor.dtype) if tensor.dtype in NUMBER_TYPES else "uint8", tensor.shape[1:]
    if isinstance(tensor.dtype, Quantized) and tensor.shape[0]:
        row_shape = tensor.read(0, 1).shape[1:]
    return Place(tensor.dtype, tensor.shape, tensor.order, offset, element, row_shape)


def _copied(name: str, tensor: Tensor, file: IO[bytes], largest: float) -> Iterator[NDArray[Any]]:
    """Its pieces, as they are written."""
    for piece in as_floats(tensor).pieces() if isinstance(tensor.dtype, Quantized) else ():
        _check_values(name, tensor, piece, largest)
    for piece in tensor.pieces():
        if tensor.dtype in (*FLOAT_FORMATS, "float8_e4m3fn"):
            _check_values(name, tensor, piece, largest)
        append(file, piece.reshape(-1).view(np.uint8).data)
        yield piece


def _check_values(name: str, tensor: Tensor, piece: NDArray[Any], largest: float) -> None:
    """Without their signs, floats are in the order of their bits, with NaN last. Integers are quicker to compare."""
    bits = piece.view(f"u{piece.itemsize}")
    magnitudes = bits & ((1 << (8 * piece.itemsize - 1)) - 1)
    peak = float(np.array([magnitudes.max(initial=0)], bits.dtype).view(piece.dtype)[0])
    if np.isnan(peak) or (np.isinf(peak) and tensor.shape):  # a lone infinity is a mask's value, or a clamp's bound
        raise ModelError(
            f"The tensor {show(name)} has values that are not finite. "
            "If training has diverged, go back to earlier weights."
        )
    if peak > largest and len(tensor.shape) > 1:
        raise ModelError(
            f"The tensor {show(name)} has a value of size {peak:g}, but this engine's dtype or quantization takes up "
            f"to {largest:g}. If training has diverged, go back to earlier weights."
        )
