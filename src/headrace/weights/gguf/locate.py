"""Finds the GGUF files that a model's name stands for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.weights.files import ModelFiles
from headrace.weights.gguf.container import MAGIC
from headrace.weights.stored import StoredFile

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|^(?!.*(?:q\d|f16|f32)).*imatrix", re.IGNORECASE)
_SUFFIX = r"(?:[-._]imat(?:rix)?)?$"  # which may follow the type


def locate(
    name: str, *, revision: str | None = None, download_dir: str | None = None, token: str | None = None
) -> list[Path]:
    """For a file, `owner/name/file.gguf`, or a folder or repository with `:TYPE`. Empty for any other name."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return []
    if os.path.isfile(path):
        if not (name.lower().endswith(".gguf") or StoredFile(path).read_opening(len(MAGIC)) == MAGIC):
            return []
        return _parts(ModelFiles(os.path.abspath(path.parent)), path.name)
    source, colon, wanted = name.rpartition(":")
    if colon and source and "/" not in wanted:
        return choose(ModelFiles(source, revision=revision, download_dir=download_dir, token=token), wanted)
    if not name.lower().endswith(".gguf") or (name.count("/") == 1 and not os.path.isdir(path.parent)):
        return []
    owner, _, rest = name.partition("/")
    repository, _, filename = rest.partition("/")
    if not filename or name.startswith((".", "/", "~")) or os.path.isdir(path.parent):
        raise ModelError(f"There is no file {name}. Check the path, or name a hub model as owner/name:Q4_K_M.")
    return _parts(
        ModelFiles(f"{owner}/{repository}", revision=revision, download_dir=download_dir, token=token), filename
    )


def choose(files: ModelFiles, wanted: str = "") -> list[Path]:
    """The one model whose file's name ends in the type `wanted`. Without a type, the only model, or none."""
    models = sorted(
        {
            _PART.sub(r"-00001-of-\1", filename)
            for filename in files.names()
            if filename.lower().endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(filename).name)
        },
        key=lambda filename: (bool(_PART.search(filename)), filename),
    )
    ending = re.compile(rf"(?:^|[-./_]){re.escape(wanted.removesuffix('.gguf'))}{_SUFFIX}", re.IGNORECASE)
    matching = [filename for filename in models if not wanted or ending.search(_stem(filename))]
    # Some repositories have a model both whole and split.
    if len(set(map(_stem, matching))) == 1:
        return _parts(files, matching[0])
    if not models:
        return files.refuse_missing(f"GGUF file of type {show(wanted)}") if wanted else []
    problem = f"no GGUF file of type {show(wanted)}" if not matching else "several GGUF models"
    raise ModelError(
        f"{files.name} has {problem}. Name one as {files.name}:TYPE, with TYPE one of {_choices(matching or models)}."
    )


def _stem(filename: str) -> str:
    return _PART.sub("", filename)[: -len(".gguf")]


def _choices(filenames: Iterable[str]) -> str:
    stems = sorted({PurePosixPath(_stem(filename)).name for filename in filenames})
    endings = [re.split(r"[-.]", re.sub(_SUFFIX, "", stem))[-1] for stem in stems]
    return ", ".join(endings if len(set(endings)) == len(stems) else stems)


def _parts(files: ModelFiles, filename: str) -> list[Path]:
    if not (match := _PART.search(filename)):
        return [files.require(filename)]
    numbers = range(1, max(1, int(match[1])) + 1)
    return [files.require(_PART.sub(f"-{number:05}-of-{match[1]}", filename)) for number in numbers]
