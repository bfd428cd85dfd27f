"""A model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import os
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.text_files import read_json_object


class ModelFiles:
    """Finds files by name, and downloads a hub model's as they are asked for."""

    def __init__(self, name: str, *, revision: str | None = None, download_dir: str | None = None) -> None:
        self.name = name
        self._revision = revision
        self._download_dir = download_dir and os.path.expanduser(download_dir)
        self._unreachable = False
        path = os.path.expanduser(name)
        self._folder = Path(path) if os.path.isdir(path) else None
        if self._folder is None and os.path.exists(path):
            raise ModelError(f"{name} is a file, but not GGUF. Name the folder that holds config.json and the weights.")
        if self._folder is None and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise ModelError(f"There is no folder {name}. Name a checkpoint's folder, or a hub model as owner/name.")

    def find(self, filename: str) -> Path | None:
        relative = PurePosixPath(filename)
        if relative.is_absolute() or ".." in relative.parts or "\\" in filename or not filename.isprintable():
            raise ModelError(
                f"{self.name} names the file {show(filename)}, which is outside it. Do not trust this checkpoint."
            )
        if self._folder is None:
            return self._download(filename)
        return self._folder / filename if os.path.lexists(self._folder / filename) else None

    def require(self, filename: str) -> Path:
        return self.find(filename) or self.refuse_missing(filename)

    def refuse_missing(self, what: str) -> NoReturn:
        if self._folder is not None:
            raise ModelError(f"{self.name} has no {what}. Check the folder, or download the checkpoint again.")
        if self._unreachable:
            raise ModelError(
                f"The hub cannot be reached, and {what} of {self.name} is not in the local cache. "
                "Check the network and HF_HUB_OFFLINE, or name a folder."
            )
        at = f" at revision {self._revision}" if self._revision else ""
        raise ModelError(f"The hub has no {what} for {self.name}{at}. Check the name, or name a folder that exists.")

    def names(self) -> list[str]:
        """All the files, or without the hub those that are cached."""
        if self._folder is not None:
            paths = [*self._folder.glob("*"), *self._folder.glob("*/*")]
            return [path.relative_to(self._folder).as_posix() for path in paths]
        self.find("config.json")  # which explains a bad name or a refusal, and notices a missing network
        from huggingface_hub import constants, list_repo_files

        with contextlib.suppress(Exception):  # as in _download
            if not self._unreachable:
                return list_repo_files(self.name, revision=self._revision)
        snapshots = Path(
            self._download_dir or constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}", "snapshots"
        )
        return ["/".join(path.relative_to(snapshots).parts[1:]) for path in snapshots.glob("*/**/*")]

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.find(filename)
        return read_json_object(path, ModelError) if path else {}

    def _download(self, filename: str) -> Path | None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(
                    self.name,
                    filename,
                    revision=self._revision,
                    cache_dir=self._download_dir,
                    local_files_only=self._unreachable,
                )
            )
        except errors.HFValidationError:
            raise ModelError(f"{show(self.name)} is neither a folder nor a hub name of the form owner/name.") from None
        except errors.RevisionNotFoundError:
            raise ModelError(
                f"{self.name} has no revision {show(self._revision)}. Name a branch, tag or commit."
            ) from None
        except errors.GatedRepoError:
            raise ModelError(
                f"{self.name} is gated. Ask for access on its hub page, then set HF_TOKEN or run `hf auth login`."
            ) from None
        except Exception as error:  # the hub client passes on those of its HTTP and storage libraries
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403):
                raise ModelError(
                    f"{self.name} is not a folder, and the hub does not offer it: it is unknown, private or gated. "
                    "Check the name; for a private or gated model, set HF_TOKEN or run `hf auth login`."
                ) from None
            if status == 404:
                return None
            if status is None and isinstance(error, errors.LocalEntryNotFoundError):
                self._unreachable = True  # so later files come from the cache without another wait
                return None
            reason = str(cause or error).strip().partition("\n")[0]
            raise ModelError(
                f"Cannot download {filename} of {self.name}: {reason}. Try again, or set another download_dir."
            ) from None
