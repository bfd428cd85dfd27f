"""The folder of the Files and Batches APIs. It is users' data, so its format has a version.

    headrace-batches.json    {"format_version": 1}. A server holds a lock on it
    files/ID.json, ID.data   a file's record and its content
    batches/ID.json          a batch's record
    batches/ID.journal       until the batch ends, its finished rows, as `run-batch` keeps them

Records are replaced whole, and content is written before its record, so a kill at any moment leaves a usable folder.
"""

import fcntl
import re
import secrets
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from headrace.core.errors import HeadraceError, OptionError
from headrace.core.log import logger
from headrace.server.batch.output_file import replace_file

_VERSION = 1
_MARKER = "headrace-batches.json"
_OWN_NAME = re.compile(r"(?:file-|batch_)[0-9a-f]{32}\.(?:json|data|journal)")
_UNFINISHED_NAME = re.compile(r"\.headrace-[0-9a-f]{16}")


class _Marker(msgspec.Struct):
    format_version: int


class FileRecord(msgspec.Struct, kw_only=True):
    id: str
    owner: str  # a slow hash of the API key
    filename: str  # only a label
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None = None


class BatchRecord(msgspec.Struct, kw_only=True):
    id: str
    owner: str
    endpoint: str
    input_file_id: str
    input_bytes: int
    completion_window: str
    metadata: dict[str, str] | None = None
    output_seconds: int | None = None  # after which its output files expire
    model: str
    default_model: str | None = None  # for the lines that name none
    served_names: list[str]  # the models and adapters that its lines could name when it was made
    status: str = "validating"
    times: dict[str, int]  # at which it was created and reached each status
    num_requests: int = 0
    num_completed: int = 0
    num_failed: int = 0
    usage: dict[str, Any] | None = None
    error: str | None = None
    result_ids: tuple[str, str] | None = None  # for the output and the errors, chosen before either is written
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "cancelled", "failed")


Record = TypeVar("Record", FileRecord, BatchRecord)


def new_record_id(prefix: str) -> str:
    """Ids sort by their age, so a listing can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


class BatchStore:
    """Its records are in memory too. Only `write_content` may be called off the event loop."""

    def __init__(self, folder: Path) -> None:
        self._files_folder, self._batches_folder = folder / "files", folder / "batches"
        try:
            self._lock = _claim(folder)
            for part in (self._files_folder, self._batches_folder):
                part.mkdir(0o700, exist_ok=True)
            self.files = _read_records(self._files_folder, FileRecord)
            self.batches = _read_records(self._batches_folder, BatchRecord)
            self._remove_leftovers()
        except OSError as error:
            raise OptionError(f"Cannot use {folder}: {error.strerror}. Check --batch-dir.") from None

    def close(self) -> None:
        self._lock.close()

    def content_path(self, file_id: str) -> Path:
        return self._files_folder / f"{file_id}.data"

    def journal_path(self, batch: BatchRecord) -> Path:
        return self._batches_folder / f"{batch.id}.journal"

    def write_content(self, file_id: str, chunks: Iterable[bytes]) -> int:
        """Returns its size. It is no file until `save` has its record."""
        replace_file(self.content_path(file_id), chunks)
        return self.content_path(file_id).stat().st_size

    def save(self, record: FileRecord | BatchRecord) -> None:
        write = partial(replace_file, self._record_path(record), [msgspec.json.encode(record), b"\n"])
        if isinstance(record, FileRecord):
            try:
                write()
            except HeadraceError:  # nobody could delete the content that has filled the disk
                self.release_content(record.id)
                raise
            self.files[record.id] = record
            return
        write()
        self.batches[record.id] = record
        if record.has_ended:
            self.journal_path(record).unlink(missing_ok=True)
            self.release_content(record.input_file_id)

    def delete(self, record: FileRecord | BatchRecord) -> None:
        self._record_path(record).unlink(missing_ok=True)
        if isinstance(record, FileRecord):
            del self.files[record.id]
            self.release_content(record.id)
        else:
            del self.batches[record.id]

    def delete_expired(self) -> None:
        now = time.time()
        for file in [file for file in self.files.values() if file.expires_at and file.expires_at <= now]:
            self.delete(file)

    def num_bytes_of(self, owner: str) -> int:
        """Of its files, and of those that it has deleted but a batch still needs."""
        sizes = {batch.input_file_id: batch.input_bytes for batch in self.unfinished() if batch.owner == owner}
        return sum((sizes | {file.id: file.bytes for file in self.files.values() if file.owner == owner}).values())

    def unfinished(self) -> list[BatchRecord]:
        return [batch for batch in self.batches.values() if not batch.has_ended]

    def release_content(self, file_id: str) -> None:
        """Removes it, unless it has a record, even a damaged one, or is the input of a batch that has not ended."""
        path = self.content_path(file_id)
        if not path.with_suffix(".json").exists() and all(one.input_file_id != file_id for one in self.unfinished()):
            path.unlink(missing_ok=True)

    def _record_path(self, record: FileRecord | BatchRecord) -> Path:
        return (self._files_folder if isinstance(record, FileRecord) else self._batches_folder) / f"{record.id}.json"

    def _remove_leftovers(self) -> None:
        """Of a server that was killed between two steps."""
        for path in [*self._files_folder.iterdir(), *self._batches_folder.iterdir()]:
            batch = self.batches.get(path.stem)
            if _UNFINISHED_NAME.fullmatch(path.name) or (path.suffix == ".journal" and batch and batch.has_ended):
                path.unlink()
            elif path.suffix == ".data" and _OWN_NAME.fullmatch(path.name):
                self.release_content(path.stem)


def _claim(folder: Path) -> BinaryIO:
    """Checks the folder's version, or gives it one. Returns the open file that holds the lock."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    path = folder / _MARKER
    if not path.exists() and (taken := [name for name in ("files", "batches") if (folder / name).exists()]):
        raise OptionError(f"{folder} has {taken[0]}, which is not Headrace's. Name an empty --batch-dir.")
    marker = path.open("a+b", buffering=0)
    try:
        fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not path.stat().st_size:
            marker.write(msgspec.json.encode(_Marker(_VERSION)) + b"\n")
        version = msgspec.json.decode(path.read_bytes(), type=_Marker).format_version
    except BlockingIOError:
        problem = f"Another server is using {folder}. Stop it, or name another --batch-dir."
    except msgspec.DecodeError as error:
        problem = f"{path} is damaged ({error}). Restore it, or name another --batch-dir."
    else:
        if version <= _VERSION:
            return marker
        problem = (
            f"{folder} has version {version}, but this release reads up to version {_VERSION}. "
            "Upgrade Headrace, or name another --batch-dir."
        )
    marker.close()
    raise OptionError(problem)


def _read_records(folder: Path, kind: type[Record]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for path in sorted(folder.glob("*.json")):
        if _OWN_NAME.fullmatch(path.name):
            try:
                records[path.stem] = msgspec.json.decode(path.read_bytes(), type=kind)
            except (msgspec.DecodeError, ValueError) as error:
                logger.warning("%s is damaged (%s), so it is passed over and left as it is.", path, error)
    return records
