"""Removes one model from the hub's cache, and leaves whatever another model needs."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.core.checks import closest, show
from headrace.core.errors import ModelError
from headrace.loading import hub_cache
from headrace.weights import download, ollama
from headrace.weights.hub import hub_name

if TYPE_CHECKING:
    from huggingface_hub import DeleteCacheStrategy


@dataclass(frozen=True)
class Removal:
    name: str
    filenames: list[str]  # as the repository has them
    num_bytes: int  # that it frees
    _strategy: "DeleteCacheStrategy"
    _other_paths: list[Path]
    _emptied: Path | None  # the repository's folder, if nothing stays in it

    def execute(self) -> None:
        try:
            self._strategy.execute()
            for path in self._other_paths:
                path.unlink(missing_ok=True)
            if self._emptied:
                shutil.rmtree(self._emptied)
        except OSError as error:
            raise ModelError(f"Cannot remove {error.filename}: {error.strerror}. Check its permissions.") from None


def plan_removal(name: str, download_dir: str | None = None, weight_cache_dir: str | None = None) -> Removal:
    """Nothing is removed before `execute`."""
    info, repositories = hub_cache.scan(download_dir)
    model = _only_model(name, repositories)
    assert info
    repository = model.repository
    others = [other for other in repository.models() if other != model]
    files, partials = model.files, model.partial_files
    for other in others:
        files = {file: filename for file, filename in files.items() if file not in other.files}
        partials = {path: filename for path, filename in partials.items() if path not in other.partial_files}
    # Naming a GGUF model downloads the repository's config.json too.
    rest = {file: filename for file, filename in repository.files.items() if file not in files}
    is_last = not others and all(filename == "config.json" for filename in rest.values())
    if is_last:
        files, partials = repository.files, repository.partial_files
    # A link that someone has made by hand may lead to a file that is not the cache's.
    links = [file for file in files if not file.blob_path.is_relative_to(repository.folder)]
    strategy = info.delete_files(*(file for file in files if file not in links))
    return Removal(
        model.name,
        sorted({*files.values(), *(f"{filename} (unfinished)" for filename in partials.values())}),
        strategy.expected_freed_size + download.count_bytes(partials),
        strategy,
        [*partials, *(file.file_path for file in links)],
        repository.folder if is_last and not repository.folder.is_symlink() else None,
    )


def _only_model(name: str, repositories: list[hub_cache.CachedRepository]) -> hub_cache.CachedModel:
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
    if os.path.exists(os.path.expanduser(name)):
        remedy = "Only downloads are removed, by the names that `headrace list` gives"
    else:
        close = closest(name, [model.name for repository in repositories for model in repository.models()])
        remedy = f"Did you mean {close}? " * bool(close) + "`headrace list` gives the names"
    raise ModelError(f"No model named {show(name)} has been downloaded. {remedy}.", code="model_not_found")
