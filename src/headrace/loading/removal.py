"""Removes models from the hub's cache, and leaves whatever another model needs."""

import contextlib
import glob
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.core.checks import closest, show
from headrace.core.errors import ModelError
from headrace.loading import hub_cache
from headrace.weights import download, ollama
from headrace.weights.hub import hub_name, repository_folder

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, DeleteCacheStrategy


_CLIENTS_FOLDERS = ("blobs", "refs", "snapshots", "trees", ".no_exist")


@dataclass(frozen=True)
class Removal:
    names: list[str]
    filenames: list[str]  # each after its repository's name
    num_bytes: int  # that it frees
    _strategy: "DeleteCacheStrategy"
    _other_paths: list[Path]
    _emptied: list[Path]  # the folders of the repositories in which no model stays

    def execute(self) -> None:
        try:
            self._strategy.execute()
            for path in (*self._strategy.blobs, *self._other_paths):  # the client only logs a blob that has stayed
                path.unlink(missing_ok=True)
            for folder in self._emptied:
                for own in (folder / name for name in _CLIENTS_FOLDERS):
                    if own.is_dir() and not own.is_symlink():
                        shutil.rmtree(own)
                with contextlib.suppress(OSError):  # someone has put a file of their own there
                    folder.rmdir()
        except OSError as error:
            raise ModelError(f"Cannot remove {error.filename}: {error.strerror}. Check its permissions.") from None


def plan_removal(*names: str, download_dir: str | None = None) -> Removal:
    """Nothing is removed before `execute`."""
    info, repositories = hub_cache.scan(download_dir)
    models = list(dict.fromkeys(_only_model(name, repositories, download_dir) for name in names))
    assert info
    files: dict[CachedFileInfo, str] = {}
    loose: dict[Path, str] = {}
    links: list[CachedFileInfo] = []
    emptied = []
    for repository in dict.fromkeys(model.repository for model in models):
        own_files, own_loose, is_emptied = _unshared(repository, models)
        files |= {file: f"{repository.name}/{name}" for file, name in own_files.items()}
        loose |= {path: f"{repository.name}/{name}" for path, name in own_loose.items()}
        emptied += [repository.folder] * is_emptied
        # A link that someone has made by hand may lead to a file that is not this repository's.
        blobs = repository.folder / "blobs"
        links += [file for file in own_files if file.blob_path != file.file_path and file.blob_path.parent != blobs]
        _refuse_linked_folders(repository, [blobs, *(file.file_path.parent for file in own_files)])
    strategy = info.delete_files(*(file for file in files if file not in links))
    other_paths = [*loose, *(file.file_path for file in links)]
    doomed = [
        *strategy.files,
        *strategy.blobs,
        *other_paths,
        *(path for one in emptied for path in one.glob("blobs/*")),
    ]
    staying = [file for one in info.repos for revision in one.revisions for file in revision.files if file not in files]
    theirs = [path for store in ollama.stores() for path in glob.glob(f"{glob.escape(str(store))}/blobs/*")]
    _refuse_breaking_links([*(file.file_path for file in staying), *map(Path, theirs)], doomed)
    return Removal(
        [model.name for model in models],
        sorted({*files.values(), *loose.values()}),
        strategy.expected_freed_size + download.count_bytes(loose),
        strategy,
        other_paths,
        emptied,
    )


def _refuse_linked_folders(repository: hub_cache.CachedRepository, folders: list[Path]) -> None:
    """The repository's own folder may be a link, as when it has been moved to another disk."""
    for folder in folders:
        if not folder.resolve().is_relative_to(repository.folder.resolve()):
            raise ModelError(
                f"{folder} leads out of the cache, to {folder.resolve()}, so nothing has been removed. "
                f"If the model is not needed, delete {repository.folder}, which leaves the files there."
            )


def _refuse_breaking_links(staying: list[Path], doomed: list[Path]) -> None:
    """Tools that save space make one model's file a link to another's."""
    places = {path.parent.resolve() / path.name for path in doomed}
    for start in filter(os.path.exists, staying):  # so its links have an end
        path = start
        while path.is_symlink():
            path = path.parent / path.readlink()
            if (place := path.parent.resolve() / path.name) in places:
                raise ModelError(
                    f"{start} is a link that leads to {place}, so nothing has been removed. "
                    "Remove its model too, or put a copy in the link's place."
                )


def _unshared(
    repository: hub_cache.CachedRepository, leaving: list[hub_cache.CachedModel]
) -> tuple[dict["CachedFileInfo", str], dict[Path, str], bool]:
    """The files that only these models need, the blobs that no file leads to, and whether that is all it has."""
    files: dict[CachedFileInfo, str] = {}
    loose: dict[Path, str] = {}
    staying = [model for model in repository.models() if model not in leaving]
    for model in set(repository.models()) - set(staying):
        files |= model.files
        loose |= {path: f"{name} (unfinished)" for path, name in model.partial_files.items()}
    for model in staying:
        needed, begun = model.files, model.partial_files
        files = {file: name for file, name in files.items() if file not in needed}
        loose = {path: name for path, name in loose.items() if path not in begun}
    # Naming a GGUF model downloads the repository's config.json too.
    if staying or any(name != "config.json" for file, name in repository.files.items() if file not in files):
        return files, loose, False
    linked = {file.blob_path for file in repository.files}
    unlinked = [path for path in (repository.folder / "blobs").glob("*") if path not in linked and path.is_file()]
    return repository.files, {path: f"blobs/{path.name}" for path in unlinked} | loose, True


def _only_model(
    name: str, repositories: list[hub_cache.CachedRepository], download_dir: str | None
) -> hub_cache.CachedModel:
    found = [model for repository in repositories for model in repository.named(hub_name(name))]
    found = [model for model in found if model.name == name] or found
    if (manifest := ollama.find_manifest(name)) and not any(model.name.lower() == name.lower() for model in found):
        raise ModelError(
            f"{manifest.name} is Ollama's, and Headrace only reads its files. Run `ollama rm {manifest.name}`.",
            code="read_only",
        )
    if len(found) > 1:
        raise ModelError(
            f"{show(name)} may mean {' or '.join(model.name for model in found)}. Name each one to remove."
        )
    if found:
        return found[0]
    if not name.count(":") and os.path.isdir(folder := repository_folder(name, download_dir)):
        raise ModelError(
            f"The cache's record of {name} is damaged, so it is not clear which files are its own. "
            f"If nothing in {folder} is needed, delete that folder."
        )
    if os.path.exists(os.path.expanduser(name)):
        remedy = "Only downloads are removed, by the names that `headrace list` gives"
    else:
        close = closest(name, [model.name for repository in repositories for model in repository.models()])
        remedy = f"Did you mean {close}? " * bool(close) + "`headrace list` gives the names"
    raise ModelError(f"No model named {show(name)} has been downloaded. {remedy}.", code="model_not_found")
