"""A model's files, in a folder or on the Hugging Face Hub."""

import os
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.text_files import read_json_object
from headrace.weights.hub import Repository
from headrace.weights.stored import StoredFile, changed

_MAX_NAME_CHARACTERS = 1024


class ModelFiles:
    """Finds files by name, and downloads a hub model's as they are asked for. It notes the version of each.

    A hub model is `owner/name`, or `owner/name/folder` for one of several in a repository.
    """

    def __init__(
        self, name: str, *, revision: str | None = None, download_dir: str | None = None, token: str | None = None
    ) -> None:
        self.name = name
        self._folder = Path(os.path.realpath(os.path.expanduser(name)))  # a link may be repointed during the load
        self._hub = None
        self._subfolder = ""  # of the repository, with its slash
        self._found: dict[Path, StoredFile] = {}
        self._missing: set[Path] = set()
        if os.path.isdir(os.path.expanduser(name)):
            if not os.access(self._folder, os.X_OK):
                raise ModelError(f"Cannot look into the folder {name}. Check its permissions.")
        elif os.path.isfile(self._folder):
            raise ModelError(f"{name} is a file, but not GGUF. Name the folder that holds config.json and the weights.")
        elif name.startswith((".", "/", "~")) or (name.count("/") > 1 and os.path.isdir(name.partition("/")[0])):
            raise ModelError(f"There is no folder {name}. Name a checkpoint's folder, or a hub model as owner/name.")
        else:
            parts = name.rstrip("/").split("/")
            self._hub = Repository("/".join(parts[:2]), revision, download_dir, token)
            self._subfolder = "".join(f"{part}/" for part in parts[2:])

    @property
    def is_on_hub(self) -> bool:
        return self._hub is not None

    @property
    def is_offline(self) -> bool:
        """Whether only the cached part of a hub model is in reach."""
        return self._hub is not None and self._hub.is_offline

    def try_again(self) -> bool:
        """Call it before giving up for want of a file. If it is true, more files have come into reach."""
        return self._hub is not None and self._hub.try_again()

    def find(self, filename: str) -> Path | None:
        """Links are followed, since the hub's cache is made of them."""
        filename = self._checked(filename)
        path = self._hub.find(filename) if self._hub else self._find_in_folder(filename)
        if path and path not in self._found:
            self._found[path] = StoredFile(path)
        return path

    def preview(self, filename: str, num_bytes: int) -> bytes:
        """The opening of a file that has yet to be downloaded. Empty for any other."""
        return self._hub.preview(self._checked(filename), num_bytes) if self._hub else b""

    def is_missing(self, filename: str) -> bool:
        """Whether `find` would have to download it."""
        return self._hub is not None and not self._hub.is_cached(self._checked(filename))

    def sizes(self) -> dict[str, int]:
        """The bytes of each file that the hub offers."""
        inside = self._hub.sizes().items() if self._hub else ()
        return {name.removeprefix(self._subfolder): size for name, size in inside if name.startswith(self._subfolder)}

    def check_disk(self, filenames: Collection[str]) -> int:
        """Returns the bytes that are still to be downloaded of these, and raises if there is no room for them."""
        return self._hub.check_disk(list(map(self._checked, filenames))) if self._hub else 0

    def _checked(self, filename: str) -> str:
        """The name may come from the checkpoint."""
        filename = filename if filename.startswith("/") else self._subfolder + filename
        relative = PurePosixPath(filename)
        is_plain = filename.isprintable() and "\\" not in filename and len(filename) <= _MAX_NAME_CHARACTERS
        if relative.is_absolute() or ".." in relative.parts or not is_plain:
            raise ModelError(
                f"{self.name} names the file {show(filename)}, which is outside it. Do not trust this checkpoint."
            )
        return filename

    def _find_in_folder(self, filename: str) -> Path | None:
        if not os.path.lexists(path := self._folder / filename):
            self._missing.add(path)
            return None
        if not os.path.isfile(path):  # reading a pipe or a device might never end
            what = "not a plain file" if os.path.exists(path) else "a link to a file that is missing"
            raise ModelError(f"{path} is {what}. Copy or download it again.")
        return path

    def stored(self, path: Path) -> StoredFile:
        """The version that `find` first saw at a path that it gave."""
        return self._found[path]

    def check_unchanged(self) -> None:
        """Raises unless all that was found, or found missing, is still so. Then it was all there at one time."""
        for file in self._found.values():
            file.check_unchanged()
        for path in filter(os.path.lexists, self._missing):
            raise changed(path)

    def require(self, filename: str) -> Path:
        if not (path := self.find(filename)) and self.try_again():
            path = self.find(filename)
        return path or self.refuse_missing(filename)

    def refuse_missing(self, what: str) -> NoReturn:
        if self._hub:
            self._hub.refuse_missing(self._subfolder + what)
        raise ModelError(f"{self.name} has no {what}. Check the folder, or download the checkpoint again.")

    def names(self) -> list[str]:
        """Without hidden files, such as the `._NAME` that macOS writes beside each file on a foreign disk."""
        if self._hub:
            inside = (name for name in self._hub.names() if name.startswith(self._subfolder))
            names = [name.removeprefix(self._subfolder) for name in inside]
        else:
            paths = [*self._folder.glob("*"), *self._folder.glob("*/*")]
            names = [path.relative_to(self._folder).as_posix() for path in paths]
        return sorted(name for name in names if "/." not in f"/{name}")

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.find(filename)
        return read_json_object(path, ModelError) if path else {}
