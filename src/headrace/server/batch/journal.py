"""The finished rows of `run-batch`, from which a later run goes on."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from headrace.core.errors import HeadraceError, OptionError
from headrace.server.batch.full_disk import no_room, no_temporary_room
from headrace.server.protocols.common import Json

_VERSION = 2
_VERSION_LINE = re.compile(rb'\{"journal_version":([0-9]{1,9})')
_RECORD_HEAD = re.compile(rb"([0-9a-f]{32}) (?:([0-9]{1,12})(\+?) )?(?=\{)")
_OPENING = re.compile(rb'\{"journal_version":|[0-9a-f]{32} \{"id":"batch_req_|\Z')
_SUFFIXES = (".partial", ".headrace-partial")  # the second is for when another file has the first name


class Length(NamedTuple):
    """How much of the context a row's longest sequence needed."""

    num_tokens: int = 0
    is_cut: bool = False  # it had no more, and more might have changed the row


class _Place(NamedTuple):
    offset: int  # of the row
    length: Length


def is_error(row: bytes) -> bool:
    return not row.endswith(b'"error":null}\n')


def journal_path(output: Path, input_path: Path) -> Path:
    """A name beside `output` that is free or holds a journal."""
    paths = [output.with_name(output.name + suffix) for suffix in _SUFFIXES]
    try:
        journals = [path for path in paths if _is_journal(path) and not path.samefile(input_path)]
    except OSError as error:
        raise OptionError(f"Cannot read {error.filename}: {error.strerror}. Check --output-file.") from None
    if not (usable := journals or [path for path in paths if not os.path.lexists(path)]):
        raise OptionError(f"Finished rows go to {paths[0]}, but that is another file. Name another --output-file.")
    return usable[0]


def _is_journal(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _OPENING.match(file.read(64)) is not None


class Journal:
    """Each line has a key, a `Length` such as 120 or 4096+, and a row. A torn or damaged line is passed over.

    The file only grows, so an interruption cannot harm what it holds. A line such as {"journal_version":2} gives the
    version of the rows after it. Version 1 has no such line, and no lengths. Only its owner can read the file.
    """

    def __init__(self, path: Path | None) -> None:
        """Without `path`, it lasts for this run only."""
        self.path = path
        self.old_keys: set[bytes] = set()  # of version 1
        self._places: dict[bytes, _Place] = {}
        self._results: set[bytes] = set()  # the keys of the rows that are not errors
        self._has_results = False  # even one that an error has since taken the place of
        self._num_bytes = 0
        self._version = 1  # at the end of the file
        self._failure: HeadraceError | None = None
        with self._writing():
            self._file: BinaryIO = _open_locked(path) if path else tempfile.TemporaryFile()  # noqa: SIM115
            self._scan()

    def _scan(self) -> None:
        self._file.seek(0)
        for record in self._file:
            declared = _VERSION_LINE.match(record)
            if declared and int(declared[1]) > _VERSION:
                self._file.close()
                raise OptionError(
                    f"{self.path} has version {int(declared[1])}, but this release reads up to version {_VERSION}. "
                    "Upgrade Headrace to go on from it, or name another --output-file."
                )
            if not record.endswith(b"\n"):
                break
            if declared:
                self._version = int(declared[1])
            self._note(record)
        self._file.truncate(self._num_bytes)

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        if self.path and not self._has_results:
            self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it tries again to write what `append` could not
            self._file.close()

    @property
    def num_results(self) -> int:
        return len(self._results)

    def length_of_result(self, key: bytes) -> Length | None:
        """None if `key` has no row, or an error."""
        return self._places[key].length if key in self._results else None

    def read(self, key: bytes) -> bytes:
        self._file.seek(self._places[key].offset)
        return self._file.readline()

    def rows(self) -> Iterator[bytes]:
        """The latest of each key, whether or not it still holds."""
        return map(self.read, self._places)

    def rename(self, old_key: bytes, key: bytes) -> None:
        """Unless `key` has a result, gives it that of `old_key` until the journal is closed."""
        if key not in self._results:
            self._places[key] = self._places[old_key]
            self._results.add(key)
        self._results.discard(old_key)

    def append(self, key: bytes, row: Json, length: Length) -> None:
        if self._version != _VERSION:
            self._write(b'{"journal_version":%d}\n' % _VERSION)
            self._version = _VERSION
        self._write(b"%s %d%s %s\n" % (key, length.num_tokens, b"+" * length.is_cut, msgspec.json.encode(row)))

    def discard(self) -> None:
        """The file goes when the journal is closed."""
        self._has_results = False

    def _write(self, record: bytes) -> None:
        if self._failure:  # a further record would be joined to the torn one
            raise self._failure
        with self._writing():
            self._file.seek(0, os.SEEK_END)
            self._file.write(record)
            self._file.flush()
        self._note(record)

    def _note(self, record: bytes) -> None:
        """Of the next line. A power cut can leave zeros in place of some bytes."""
        if (head := _RECORD_HEAD.match(record)) and record.endswith(b"}\n") and b"\0" not in record:
            key, num_tokens, cut_mark = head.groups()
            self._places[key] = _Place(self._num_bytes + head.end(), Length(int(num_tokens or 0), bool(cut_mark)))
            if num_tokens is None:
                self.old_keys.add(key)
            if is_error(record):
                self._results.discard(key)
            else:
                self._results.add(key)
                self._has_results = True
        self._num_bytes += len(record)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = no_room(self.path.parent, error) if self.path else no_temporary_room(error)
            raise self._failure from None


def _open_locked(path: Path) -> BinaryIO:
    try:
        file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise OptionError(f"Another run is writing {path}. Wait for it, or name another --output-file.") from None
    except OSError as error:
        raise OptionError(f"Cannot write in {path.parent}: {error.strerror}. Check --output-file.") from None
    with contextlib.suppress(OSError):  # it may be another user's, or on a file system without modes
        path.chmod(0o600)
    return file
