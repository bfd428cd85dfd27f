"""The output of `run-batch`: a journal of finished rows, from which it is written whole."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from headrace.core.errors import HeadraceError, OptionError
from headrace.server.protocols.common import Json

_VERSION = 2
_VERSION_LINE = re.compile(rb'\{"journal_version":([0-9]{1,9})')
_KEY_BYTES = 32


def is_error(row: bytes) -> bool:
    return not row.endswith(b'"error":null}\n')


class Journal:
    """Finished rows beside the output, each line a key, a space and a row. A torn last line is dropped.

    The file only grows, so an interruption cannot harm what it holds. A line such as {"journal_version":2} gives the
    version of the rows after it. Those before any such line have version 1.
    """

    def __init__(self, output: Path) -> None:
        self._output = output.resolve()
        self.path = self._output.with_name(self._output.name + ".partial")
        self.old_keys: set[bytes] = set()  # of version 1
        self._offsets: dict[bytes, int] = {}
        self._length = 0
        self._version = 1  # at the end of the file
        if output.exists() and not output.is_file():
            raise OptionError(f"{output} is not a regular file. Name one with --output-file.")
        try:
            self._file = self.path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"Another run is writing {output}. Wait for it, or name another --output-file.") from None
        except OSError as error:
            raise OptionError(f"Cannot write beside {output}: {error.strerror}. Check --output-file.") from None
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
            if not record.endswith(b"}\n") or b"\0" in record:
                break
            if declared:
                self._version = int(declared[1])
            else:
                self._offsets[record[:_KEY_BYTES]] = self._length
                if self._version == 1:
                    self.old_keys.add(record[:_KEY_BYTES])
            self._length += len(record)
        self._file.truncate(self._length)

    def __enter__(self) -> "Journal":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._length:
            self.path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it tries again to write what `append` could not
            self._file.close()

    def __contains__(self, key: bytes) -> bool:
        return key in self._offsets

    def read(self, key: bytes) -> bytes:
        self._file.seek(self._offsets[key] + _KEY_BYTES + 1)
        return self._file.readline()

    def alias(self, key: bytes, old_key: bytes) -> None:
        """Unless `key` has a row, gives it that of `old_key` until the journal is closed."""
        self._offsets.setdefault(key, self._offsets[old_key])

    def append(self, key: bytes, row: Json) -> None:
        if self._version != _VERSION:
            self._write(b'{"journal_version":%d}\n' % _VERSION)
            self._version = _VERSION
        self._offsets[key] = self._write(key + b" " + msgspec.json.encode(row) + b"\n")

    def publish(self, keys: Iterable[bytes]) -> int:
        """Writes these rows as the output, and removes the journal. Returns how many are errors."""
        unfinished, num_errors = self.path.with_suffix(".writing"), 0
        try:
            with self._writing(), unfinished.open("wb") as file:
                for key in keys:
                    file.write(row := self.read(key))
                    num_errors += is_error(row)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._output)
        finally:
            unfinished.unlink(missing_ok=True)
        self._length = 0
        return num_errors

    def _write(self, record: bytes) -> int:
        """Returns its offset."""
        with self._writing():
            self._file.write(record)
            self._file.flush()
        self._length += len(record)
        return self._length - len(record)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HeadraceError(
                f"Cannot write {self._output}: {error.strerror}. Make room, and the same command goes on from the "
                "rows that are finished."
            ) from None
