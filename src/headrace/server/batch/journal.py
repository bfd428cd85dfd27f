"""The output of `run-batch`: a journal of finished rows, from which it is written whole."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from headrace.core.errors import HeadraceError, OptionError
from headrace.server.protocols.common import Json

_KEY_BYTES = 32


class Journal:
    """Finished rows beside the output, each line a key, a space and a row. A torn last line is dropped."""

    def __init__(self, output: Path) -> None:
        self._output = output.resolve()
        self.path = self._output.with_name(self._output.name + ".partial")
        self._offsets: dict[bytes, int] = {}
        if output.exists() and not output.is_file():
            raise OptionError(f"{output} is not a regular file. Name one with --output-file.")
        try:
            self._file = self.path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"Another run is writing {output}. Wait for it, or name another --output-file.") from None
        except OSError as error:
            raise OptionError(f"Cannot write beside {output}: {error.strerror}. Check --output-file.") from None
        self._file.seek(0)
        self._length = 0
        for record in self._file:
            if not record.endswith(b"}\n") or b"\0" in record:
                break
            self._offsets[record[:_KEY_BYTES]] = self._length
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

    def append(self, key: bytes, row: Json) -> None:
        record = key + b" " + msgspec.json.encode(row) + b"\n"
        with self._writing():
            self._file.write(record)
            self._file.flush()
        self._offsets[key] = self._length
        self._length += len(record)

    def publish(self, keys: Iterable[bytes]) -> int:
        """Writes these rows as the output, and removes the journal. Returns how many are errors."""
        unfinished, num_errors = self.path.with_suffix(".writing"), 0
        try:
            with self._writing(), unfinished.open("wb") as file:
                for key in keys:
                    self._file.seek(self._offsets[key] + _KEY_BYTES + 1)
                    file.write(row := self._file.readline())
                    num_errors += not row.endswith(b'"error":null}\n')
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._output)
        finally:
            unfinished.unlink(missing_ok=True)
        self._length = 0
        return num_errors

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HeadraceError(
                f"Cannot write {self._output}: {error.strerror}. Make room, and the same command goes on from the "
                "rows that are finished."
            ) from None
