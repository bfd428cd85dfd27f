"""Which models the hub client's cache holds, by the names of their files alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from headrace.weights import download, weight_files
from headrace.weights.gguf import locate
from headrace.weights.hub import cache_folder

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRepoInfo, CachedRevisionInfo, HFCacheInfo


@dataclass(frozen=True)
class CachedModel:
    """It may be unfinished. Its files are those of all the cached revisions."""

    repository: "CachedRepository"
    name: str
    entry: str  # within a snapshot: a GGUF file or its first part, a checkpoint's folder, or "" for the top one

    @property
    def is_gguf(self) -> bool:
        return locate.is_model(self.entry)

    @property
    def files(self) -> dict["CachedFileInfo", str]:
        return {file: name for file, name in self.repository.files.items() if self._owns(name)}

    @property
    def partial_files(self) -> dict[Path, str]:
        return {path: name for path, name in self.repository.partial_files.items() if self._owns(name)}

    @property
    def num_bytes(self) -> int:
        blobs = {file.blob_path: file.size_on_disk for file in self.files}
        return sum(blobs.values()) + download.count_bytes(self.partial_files)

    def _owns(self, filename: str) -> bool:
        """A projector or a draft head belongs to each GGUF model of its repository."""
        if filename.lower().endswith(".gguf"):
            return self.is_gguf and (locate.first_part(filename) == self.entry or not locate.is_model(filename))
        folders = [entry for entry in self.repository.entries if filename.startswith(f"{entry}/")]
        return self.entry == max(folders, key=len, default="")


class CachedRepository:
    def __init__(self, info: "CachedRepoInfo") -> None:
        self.name, self.folder = info.repo_id, info.repo_path
        # The revision that a load would take comes first.
        self.revisions = sorted(info.revisions, key=lambda one: ("main" not in one.refs, -one.last_modified))
        self.files = {file: _name_in(revision, file) for revision in self.revisions for file in revision.files}
        self.partial_files = download.partial_files(self.folder)
        names = {*self.files.values(), *self.partial_files.values()}
        self._ggufs = sorted({locate.first_part(name) for name in names if locate.is_model(name)})
        # The folders beside modules.json hold one model's layers.
        folders = [] if "modules.json" in names else weight_files.folders_with(names, "config.json")
        self.entries = [*self._ggufs, *sorted(folders)]
        if not self.entries or any(PurePosixPath(name).name == name and is_weights(name) for name in names):
            self.entries.insert(0, "")

    def models(self) -> Iterator[CachedModel]:
        for entry in self.entries:
            if entry in self._ggufs:
                yield CachedModel(self, locate.short_name(self.name, entry, self._ggufs), entry)
            else:
                yield CachedModel(self, f"{self.name}/{entry}".rstrip("/"), entry)

    def named(self, name: str) -> list[CachedModel]:
        """The models that a name may mean, in either case."""
        name, models = name.lower().rstrip("/"), list(self.models())
        if exact := [one for one in models if name in (one.name.lower(), f"{self.name}/{one.entry}".lower())]:
            return exact
        repository, colon, kind = name.partition(":")
        if repository != self.name.lower():
            return []
        return [one for one in models if not colon or one.entry in locate.of_type(self._ggufs, kind)]


def scan(download_dir: str | None) -> tuple["HFCacheInfo | None", list[CachedRepository]]:
    if not (folder := cache_folder(download_dir)).is_dir():
        return None, []
    from huggingface_hub import scan_cache_dir

    info = scan_cache_dir(folder)
    return info, [CachedRepository(repository) for repository in info.repos if repository.repo_type == "model"]


def damaged_folders(download_dir: str | None) -> list[Path]:
    """Those of models that `scan` leaves out, as for a broken link."""
    whole = {repository.folder.name for repository in scan(download_dir)[1]}
    folders = cache_folder(download_dir).glob("models--*")
    return sorted(folder for folder in folders if folder.name not in whole and any(folder.glob("blobs/*")))


def _name_in(revision: "CachedRevisionInfo", file: "CachedFileInfo") -> str:
    return file.file_path.relative_to(revision.snapshot_path).as_posix()


def is_weights(filename: str) -> bool:
    return filename.endswith((".safetensors", ".bin", ".pt", ".onnx"))
