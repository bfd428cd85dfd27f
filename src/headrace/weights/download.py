"""Downloads a file into the hub client's cache, and goes on where an earlier try ended.

The client itself throws a partial file away. Given the whole blob, it only makes the snapshot's link.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from headrace.core.errors import ModelError

_PARTIAL = re.compile(r"[0-9a-f]+\.headrace\.(.*)\.incomplete")
_MAX_NAME_CHARACTERS = 160  # of a file's name within its partial file's, which may have 255
_READ_BYTES = 1 << 20
_NUM_TRIES = 4  # in a row that bring no byte
_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class Progress:
    filename: str
    digest: str  # the file's hash on the hub
    completed: int  # bytes
    total: int


Watcher = Callable[[Progress], None]
watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


class Cancelled(BaseException):
    """Carries a watcher's error past the handlers of the network's errors."""


@contextmanager
def watching(on_progress: Watcher) -> Iterator[None]:
    """This thread's downloads report to `on_progress`, which can end them by raising, and they can be resumed."""

    def report(progress: Progress) -> None:
        try:
            on_progress(progress)
        except Exception as error:
            raise Cancelled(error) from None

    token = watcher.set(report)
    try:
        yield
    except Cancelled as cancelled:
        raise cancelled.args[0] from None
    finally:
        watcher.reset(token)


def partial_files(repository: Path) -> dict[Path, str]:
    """Those in a repository's folder of the cache, each with the name of the file that it is to become."""
    paths = (repository / "blobs").glob("*.incomplete")
    return {path: unquote(match[1]) for path in paths if (match := _PARTIAL.fullmatch(path.name))}


def count_bytes(partials: Iterable[Path]) -> int:
    total = 0
    for path in partials:
        with suppress(FileNotFoundError):  # its download has just ended
            total += path.stat().st_size
    return total


def fetch_blob(url: str, token: str | None, repository: Path, filename: str) -> None:
    """Does nothing for a file that the client has to fetch itself."""
    from huggingface_hub import constants, get_hf_file_metadata
    from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

    about = get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    digest, total, commit = about.etag or "", about.size or 0, about.commit_hash or ""
    is_plain = all(re.fullmatch("[0-9a-f]{40,64}", name) for name in (digest, commit))
    if not is_plain or not 0 < total <= constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    blob, snapshot = repository / "blobs" / digest, repository / "snapshots" / commit
    if blob.exists() or (snapshot / filename).exists():
        return
    lock = repository.parent / ".locks" / repository.name / f"{digest}.lock"  # the client's own
    for folder in (blob.parent, snapshot, lock.parent):
        folder.mkdir(parents=True, exist_ok=True)
    partial = blob.with_name(f"{digest}.headrace.{quote(filename, safe='')[-_MAX_NAME_CHARACTERS:]}.incomplete")
    with WeakFileLock(lock):
        if blob.exists():
            return
        for path, name in partial_files(repository).items():
            if name == filename and path != partial:  # of a version that the hub has replaced
                path.unlink(missing_ok=True)
        transfer = _Transfer(partial, Progress(filename, digest, 0, total))
        transfer.finish(url, build_hf_headers(token=token) | {"Accept-Encoding": "identity"})
        os.replace(partial, blob)


class _Transfer:
    def __init__(self, partial: Path, file: Progress) -> None:
        self._partial, self._file = partial, file
        self._hash, self._num_bytes = hashlib.sha256(), 0
        with partial.open("a+b") as earlier:
            earlier.seek(0)
            while piece := earlier.read(_READ_BYTES):
                self._count(piece)

    def finish(self, url: str, headers: Mapping[str, str]) -> None:
        from huggingface_hub.errors import HfHubHTTPError

        num_failures = 0
        self._report()
        while (before := self._num_bytes) < self._file.total:
            try:
                self._receive(url, headers)
            except Exception as error:  # the HTTP library's classes differ between the client's releases
                is_final = isinstance(error, OSError)
                if isinstance(error, HfHubHTTPError):
                    is_final = error.response.status_code < 500 and error.response.status_code not in (408, 429)
                num_failures = 1 if self._num_bytes > before else num_failures + 1
                if is_final or num_failures == _NUM_TRIES:
                    raise
                time.sleep(_PAUSE_SECONDS * (num_failures - 1))
            else:
                break
        # Large files are named by their SHA-256, and small ones by Git's hash.
        has_other_hash = len(self._file.digest) == 64 and self._hash.hexdigest() != self._file.digest
        if has_other_hash or self._num_bytes != self._file.total:
            self._partial.unlink()
            raise ModelError(
                f"{self._file.filename} arrived damaged, and has been thrown away. Try again.", code="download_failed"
            )

    def _receive(self, url: str, headers: Mapping[str, str]) -> None:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import hf_raise_for_status  # type: ignore[attr-defined]

        headers = {**headers, "Range": f"bytes={self._num_bytes}-"} if self._num_bytes else headers
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with (
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response,
            self._partial.open("ab") as file,
        ):
            hf_raise_for_status(response)
            if response.status_code != 206:  # it sends all of it
                file.truncate(0)
                self._hash, self._num_bytes = hashlib.sha256(), 0
            for piece in response.iter_bytes():
                file.write(piece)
                self._count(piece)
                if self._num_bytes > self._file.total:
                    return
                self._report()

    def _count(self, piece: bytes) -> None:
        self._hash.update(piece)
        self._num_bytes += len(piece)

    def _report(self) -> None:
        if on_progress := watcher.get():
            on_progress(Progress(self._file.filename, self._file.digest, self._num_bytes, self._file.total))
