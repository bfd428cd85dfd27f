"""A model's files, in a folder or on the Hugging Face Hub."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.text_files import read_json_object
from headrace.weights.hub import Repository
from headrace.weights.stored import StoredFile, changed

_MAX_NAME_CHARACTERS = 1024


class ModelFiles:
    """Finds files by name, and downloads a hub model's as they are asked for. It notes the version of each."""

    def __init__(
        self, name: str, *, revision: str | None = None, download_dir: str | None = None, token: str | None = None
    ) -> None:
        self.name = name
        self._folder = Path(os.path.realpath(os.path.expanduser(name)))  # a link may be repointed during the load
        self._hub = None
        self._found: dict[Path, StoredFile] = {}
        self._missing: set[Path] = set()
        if os.path.isdir(os.path.expanduser(name)):
            if not os.access(self._folder, os.X_OK):
                raise ModelError(f"Cannot look into the folder {name}. Check its permissions.")
        elif os.path.isfile(self._folder):
            raise ModelError(f"{name} is a file, but not GGUF. Name the folder that holds config.json and the weights.")
        elif name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise ModelError(f"There is no folder {name}. Name a checkpoint's folder, or a hub model as owner/name.")
        else:
            self._hub = Repository(name, revision, download_dir, token)

    def find(self, filename: str) -> Path | None:
        """The name may come from the checkpoint. Links are followed, since the hub's cache is made of them."""
        relative = PurePosixPath(filename)
        is_plain = filename.isprintable() and "\\" not in filename and len(filename) <= _MAX_NAME_CHARACTERS
        if relative.is_absolute() or ".." in relative.parts or not is_plain:
            raise ModelError(
                f"{self.name} names the file {show(filename)}, which is outside it. Do not trust this checkpoint."
            )
        path = self._hub.find(filename) if self._hub else self._find_in_folder(filename)
        if path and path not in self._found:
            self._found[path] = StoredFile(path)
        return path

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
        return self.find(filename) or self.refuse_missing(filename)

    def refuse_missing(self, what: str) -> NoReturn:
        if self._hub:
            self._hub.refuse_missing(what)
        raise ModelError(f"{self.name} has no {what}. Check the folder, or download the checkpoint again.")

    def names(self) -> list[str]:
        if self._hub:
            return self._hub.names()
        paths = [*self._folder.glob("*"), *self._folder.glob("*/*")]
        return [path.relative_to(self._folder).as_posix() for path in paths]

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if the model has no such file."""
        path = self.find(filename)
        return read_json_object(path, ModelError) if path else {}
