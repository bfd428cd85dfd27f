"""Where the rows of `run-batch` go: a file that appears whole, or a stream."""

import os
from collections.abc import Iterable
from pathlib import Path

from headrace.core.errors import HeadraceError, OptionError
from headrace.core.whole_files import write_whole
from headrace.server.batch.full_disk import no_room

_MAX_LINKS = 40  # as in Linux


class OutputStream:
    """A pipe, a device or an open descriptor, to which rows are added."""

    def __init__(self, name: str, descriptor: int) -> None:
        self._name = "standard output" if name == "-" else name
        self._descriptor = descriptor

    def write(self, row: bytes) -> None:
        rest = memoryview(row)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            raise HeadraceError(f"Cannot write to {self._name}: {error.strerror}. Check --output-file.") from None

    def close(self) -> None:
        os.close(self._descriptor)


def open_output(name: str, input_path: Path) -> Path | OutputStream:
    """A file is not touched yet. Its path has no links."""
    path = Path(name)
    try:
        number = 1 if name == "-" else _descriptor_named(path)
        target = path if number is None else number
        is_there = os.path.exists(target)
        if is_there and input_path.is_file() and os.path.samestat(os.stat(target), input_path.stat()):
            raise OptionError(f"{name} is the input file. Name another --output-file.")
        if number is not None:  # opening it by name would lose the shell's offset, and its wish to append
            return OutputStream(name, os.dup(number))
        if is_there and not path.is_file():
            return OutputStream(name, os.open(path, os.O_WRONLY))
    except OSError as error:
        raise OptionError(f"Cannot write {name}: {error.strerror}. Check --output-file.") from None
    return Path(os.path.realpath(path))


def _descriptor_named(path: Path) -> int | None:
    """The one that a path such as /dev/stdout or /dev/fd/3 leads to."""
    for _ in range(_MAX_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def replace_file(path: Path, rows: Iterable[bytes]) -> None:
    try:
        write_whole(path, rows)
    except OSError as error:
        raise no_room(path.parent, error) from None
