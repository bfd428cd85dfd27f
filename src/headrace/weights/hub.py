"""A repository on the Hugging Face Hub, and its copy in the hub client's cache."""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, NoReturn

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.resources import format_bytes
from headrace.weights import download

_PATIENCE_SECONDS = 3  # for the hub's answer, when the cache has the model

# In the last three only the cache is read. A hub is "slow" if it has had only the short time to answer.
_State = Literal["reachable", "unchanged", "slow", "unreachable", "refusing"]


def cache_folder(download_dir: str | None) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # which the client reads as it is imported
    from huggingface_hub import constants

    return Path(os.path.expanduser(download_dir or constants.HF_HUB_CACHE))


def repository_folder(name: str, download_dir: str | None) -> Path:
    return cache_folder(download_dir) / "--".join(["models", *name.split("/")])


def hub_name(name: str) -> str:
    """Without what Ollama's users and a browser's address add to it."""
    return re.sub(r"(?i)^(?:https?://)?(?:hf|huggingface)\.co/|:latest$", "", name)


_reads_only_cache = ContextVar("reads_only_cache", default=False)


@contextlib.contextmanager
def only_cached() -> Iterator[None]:
    """A repository that is opened in the block never asks the hub."""
    token = _reads_only_cache.set(True)
    try:
        yield
    finally:
        _reads_only_cache.reset(token)


class Repository:
    """Asks the hub once whether it is there. Its client would wait for each file, and for minutes for a missing one."""

    def __init__(self, name: str, revision: str | None, download_dir: str | None, token: str | None) -> None:
        self._name, self._revision, self._token = name, revision, token
        self._cache = cache_folder(download_dir)
        self._folder = repository_folder(name, download_dir)
        self._state: _State | None = "unreachable" if _reads_only_cache.get() else None
        self._commit: str | None = None
        self._sizes: dict[str, int] | None = None
        self._blobs: dict[str, str] = {}  # their names in the cache, by file

    @property
    def is_offline(self) -> bool:
        """Whether the hub may have files that `find` and `names` do not give."""
        return self._state in ("slow", "unreachable", "refusing")

    def try_again(self) -> bool:
        """For when the cache lacks something needed. Whether a slow hub answers, now that it has the full time."""
        if self._state != "slow":
            return False
        self._state = self._ask("config.json", is_patient=True)
        return not self.is_offline

    def find(self, filename: str) -> Path | None:
        """All files come from the commit that the first came from, even if the branch moves on."""
        path = self._fetch(filename, self._commit or self._revision)
        if path and not self._commit:
            self._commit = path.parents[len(Path(filename).parts) - 1].name
        return path

    def _fetch(self, filename: str, revision: str | None) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, hf_hub_url, try_to_load_from_cache

        try:
            self._state = self._state or self._ask(filename)
            if self._state != "reachable":
                cached = try_to_load_from_cache(self._name, filename, self._cache, revision)
                if cached is not None or self.is_offline:  # the cache also knows what the hub lacks
                    return Path(cached) if isinstance(cached, str) else None
            # The client's own transfer is the quicker, so it is kept for a load that has nothing to resume.
            if download.watcher.get() or filename in download.partial_files(self._folder).values():
                with contextlib.suppress(errors.EntryNotFoundError):  # which the client has to see and note
                    url = hf_hub_url(self._name, filename, revision=revision)
                    download.fetch_blob(url, self._token, self._folder, filename)
            path = hf_hub_download(self._name, filename, revision=revision, cache_dir=self._cache, token=self._token)
            return Path(path)
        except ModelError:
            raise
        except errors.HFValidationError:
            raise ModelError(
                f"{show(self._name)} is neither a folder nor a hub name of the form owner/name.", code="model_not_found"
            ) from None
        except errors.RevisionNotFoundError:
            raise ModelError(
                f"{self._name} has no revision {show(self._revision)}. Name a branch, tag or commit."
            ) from None
        except errors.GatedRepoError:
            raise ModelError(
                f"{self._name} is gated. Ask for access on its hub page, then set HF_TOKEN or run `hf auth login`."
            ) from None
        except Exception as error:  # the hub client passes on those of its HTTP and storage libraries
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
                raise ModelError(
                    f"{self._name} is not a folder, and the hub does not offer it: it is unknown, private or gated. "
                    "Check the name; for a private or gated model, set HF_TOKEN or run `hf auth login`.",
                    code="model_not_found",
                ) from None
            if status == 404:
                self._keep_scannable()
                return None
            reason = str(cause or error).strip().partition("\n")[0]
            raise ModelError(
                f"Cannot download {filename} of {self._name} to {self._cache}: {reason}. "
                "Try again, or set another download_dir.",
                code="download_failed",
            ) from None

    def _keep_scannable(self) -> None:
        """The client notes the commit of a missing file. Its scan skips a repository that lacks that snapshot."""
        with contextlib.suppress(OSError):
            commit = (self._folder / "refs" / (self._revision or "main")).read_text()
            if re.fullmatch("[0-9a-f]{40}", commit):
                (self._folder / "snapshots" / commit).mkdir(parents=True, exist_ok=True)

    def names(self) -> list[str]:
        """All the files, or without the hub those that are cached."""
        if sizes := self.sizes():
            return list(sizes)
        snapshot = self._cached_snapshot(self._revision)
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")] if snapshot else []

    def sizes(self) -> dict[str, int]:
        """The bytes of each file. Empty without the hub."""
        from huggingface_hub import RepoFile, list_repo_tree

        self.find("config.json")  # which explains a bad name or a refusal, and notices a missing network
        with contextlib.suppress(Exception):  # as in `_fetch`
            if self._sizes is None and not self.is_offline:
                revision = self._commit or self._revision
                entries = list_repo_tree(self._name, recursive=True, revision=revision, token=self._token)
                files = [entry for entry in entries if isinstance(entry, RepoFile)]
                self._sizes = {file.path: file.size for file in files}
                self._blobs = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
        return self._sizes or {}

    def is_cached(self, filename: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        with contextlib.suppress(ValueError):  # a bad name, which `find` explains
            found = try_to_load_from_cache(self._name, filename, self._cache, self._commit or self._revision)
            return isinstance(found, str)
        return False

    def check_disk(self, filenames: Collection[str]) -> int:
        """Returns the bytes that are missing of these files, and raises if the disk has no room for them.

        A new commit shares the blobs of the files that it has not changed.
        """
        sizes = self.sizes()
        listed = [name for name in filenames if name in sizes and not self.is_cached(name)]
        filenames = [name for name in listed if not os.path.exists(self._folder / "blobs" / self._blobs[name])]
        begun = [path for path, name in download.partial_files(self._folder).items() if name in filenames]
        needed = sum(sizes[name] for name in filenames) - download.count_bytes(begun)
        free = shutil.disk_usage(next(filter(os.path.exists, (self._folder, *self._folder.parents)))).free
        if needed > free:
            raise ModelError(
                f"No space left for {self._name}: it needs {format_bytes(needed)} in {self._cache}, whose disk has "
                f"{format_bytes(free)} free. Make room, as with `headrace list` and `headrace rm`, or set "
                "another download_dir.",
                code="disk_full",
            )
        return needed

    def preview(self, filename: str, num_bytes: int) -> bytes:
        """The opening of a file that `find` would download. Empty for any other, or on an error, which it explains."""
        from huggingface_hub import constants, get_session, hf_hub_url, try_to_load_from_cache
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        revision = self._commit or self._revision
        with contextlib.suppress(Exception):  # as in `_fetch`
            self._state = self._state or self._ask(filename)
            if self.is_offline or try_to_load_from_cache(self._name, filename, self._cache, revision):
                return b""
            url = hf_hub_url(self._name, filename, revision=revision)
            headers = build_hf_headers(token=self._token) | {"Range": f"bytes=0-{num_bytes - 1}"}
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as response:
                return bytes(next(response.raise_for_status().iter_bytes(num_bytes)))
        return b""

    def refuse_missing(self, what: str) -> NoReturn:
        if self._state == "refusing":
            raise ModelError(
                f"The hub does not offer {self._name}, which is gated, private or gone, and its {what} is not in the "
                "local cache. Ask for access on its hub page, then set HF_TOKEN or run `hf auth login`."
            )
        if self.is_offline:
            raise ModelError(
                f"The hub cannot be reached, and {what} of {self._name} is not in the local cache. Check the network "
                "and HF_HUB_OFFLINE, give a slow hub more seconds with HF_HUB_ETAG_TIMEOUT, or name a folder.",
                code="hub_unreachable",
            )
        at = f" at revision {self._revision}" if self._revision else ""
        raise ModelError(
            f"The hub has no {what} for {self._name}{at}. Check the name, or name a folder that exists.",
            code="model_not_found",
        )

    def _cached_snapshot(self, revision: str | None) -> Path | None:
        from huggingface_hub import snapshot_download

        with contextlib.suppress(OSError, ValueError):
            return Path(
                snapshot_download(
                    self._name, revision=revision, cache_dir=self._cache, local_files_only=True, allow_patterns=[]
                )
            )
        return None

    def _cached_place(self, filename: str, revision: str | None) -> Path | None:
        """A path that two revisions share only if they are the same commit. None if the cache lacks the revision.

        The file is tried first because importing `snapshot_download` would add 0.1 s to every start.
        """
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self._name, filename, self._cache, revision)
        return Path(cached) if isinstance(cached, str) else self._cached_snapshot(revision)

    def _ask(self, filename: str, *, is_patient: bool = False) -> _State:
        from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._name, filename, revision=self._revision)
        if constants.HF_HUB_OFFLINE:
            return "unreachable"
        cached = self._cached_place(filename, self._revision)
        is_patient = is_patient or not (cached and _holds_weights(cached if cached.is_dir() else cached.parent))
        try:
            timeout = constants.HF_HUB_ETAG_TIMEOUT if is_patient else _PATIENCE_SECONDS
            commit = get_hf_file_metadata(url, token=self._token, timeout=timeout).commit_hash
        except Exception as error:  # as in `_fetch`
            response = getattr(error, "response", None)
            if response is None or (cached and (response.status_code == 429 or response.status_code >= 500)):
                if cached:
                    logger.info("The hub does not answer, so %s is read from the cache.", self._name)
                return "unreachable" if is_patient else "slow"
            if cached and (response.status_code in (401, 403) or isinstance(error, errors.RepositoryNotFoundError)):
                logger.info("The hub does not offer %s without access to it, so it is read from the cache.", self._name)
                return "refusing"
            commit = response.headers.get("X-Repo-Commit")
        return "unchanged" if cached and commit and cached == self._cached_place(filename, commit) else "reachable"


def _holds_weights(folder: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin", ".gguf") for path in folder.rglob("*"))


def repository_of(folder: Path) -> str | None:
    """The hub name of the model that `folder` holds, if it is a commit's folder in a hub cache."""
    if not re.fullmatch("[0-9a-f]{40}", folder.name):
        return None
    from huggingface_hub import scan_cache_dir

    folder = folder.resolve()
    for parent in folder.parents:
        with contextlib.suppress(OSError):
            for repository in scan_cache_dir(parent).repos:
                if any(revision.snapshot_path == folder for revision in repository.revisions):
                    return repository.repo_id
    return None
