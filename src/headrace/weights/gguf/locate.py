"""Finds the GGUF files that a model's name stands for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.weights.files import ModelFiles
from headrace.weights.gguf.container import MAGIC
from headrace.weights.stored import StoredFile

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# Projectors, importance matrices, and the draft heads and tables that llama.cpp's converter names by a prefix.
_NOT_A_MODEL = re.compile(r"(?i:mmproj|^(?!.*(?:q\d|f16|f32)).*imatrix)|^(?:mtp|eagle3|dflash|dspark|ple)-")
# Elsewhere in a name these words may mark a companion, or a whole model that has one inside it.
_PERHAPS_A_COMPANION = re.compile(r"(?:^|[-._/])(?:mtp|eagle3?|dflash|dspark|draft|lora)(?:[-._/]|$)", re.IGNORECASE)
_SUFFIX = r"(?:[-._]imat(?:rix)?)?$"  # which may follow the type
_TYPE = re.compile(rf"(?:^|[-._])(?:UD-|i1-)?(?:[IT]?Q|B?FP?|MXFP|NVFP)(\d+)\w*?{_SUFFIX}", re.IGNORECASE)


@dataclass(frozen=True)
class Located:
    files: ModelFiles
    filename: str  # of the whole, or of the first part

    @property
    def parts(self) -> list[str]:
        if not (match := _PART.search(self.filename)):
            return [self.filename]
        numbers = range(1, max(1, int(match[1])) + 1)
        return [_PART.sub(f"-{number:05}-of-{match[1]}", self.filename) for number in numbers]

    def paths(self) -> list[Path]:
        """Of all the parts, which it downloads."""
        return list(map(self.files.require, self.parts))

    def mtp_head(self) -> "Located | None":
        """The `mtp-` file of this model whose type is nearest to its own.

        A folder may hold many models, so the names must agree. A repository's heads may have any one name.
        """
        heads = [name for name in first_parts(self.files) if PurePosixPath(name).name.startswith("mtp-")]
        model, bits = model_and_bits(self.filename)
        names = {head: model_and_bits(head)[0].removeprefix("mtp-") for head in heads}
        if not (self.files.is_on_hub and len(set(names.values())) == 1):
            heads = [head for head in heads if names[head] == model]

        def distance(head: str) -> tuple[bool, int]:
            return _name(head) != f"mtp-{_name(self.filename)}", abs(model_and_bits(head)[1] - bits)

        return Located(self.files, min(heads, key=distance)) if heads else None


def locate(
    name: str, *, revision: str | None = None, download_dir: str | None = None, token: str | None = None
) -> Located | None:
    """For a file, `owner/name/file.gguf`, or a folder or repository with `:TYPE`. None for any other name."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return None
    if os.path.isfile(path):
        if not (name.lower().endswith(".gguf") or StoredFile(path).read_opening(len(MAGIC)) == MAGIC):
            return None
        return Located(ModelFiles(os.path.abspath(path.parent)), first_part(path.name))
    source, colon, wanted = name.rpartition(":")
    if colon and source and "/" not in wanted:
        return choose(ModelFiles(source, revision=revision, download_dir=download_dir, token=token), wanted)
    if not name.lower().endswith(".gguf") or (name.count("/") == 1 and not os.path.isdir(path.parent)):
        return None
    owner, _, rest = name.partition("/")
    repository, _, filename = rest.partition("/")
    if not filename or name.startswith((".", "/", "~")) or os.path.isdir(path.parent):
        raise ModelError(f"There is no file {name}. Check the path, or name a hub model as owner/name:Q4_K_M.")
    files = ModelFiles(f"{owner}/{repository}", revision=revision, download_dir=download_dir, token=token)
    return Located(files, first_part(filename))


def choose(files: ModelFiles, wanted: str = "") -> Located | None:
    """The one model whose file's name has the type `wanted`. Without a type, the only model, or none."""
    models = models_in(files)
    matching = of_type(models, wanted) if wanted else models
    if not matching and files.try_again():
        return choose(files, wanted)
    if not matching and (files.is_offline or not models):
        return files.refuse_missing(f"GGUF file of type {show(wanted)}") if wanted else None
    likeliest = [name for name in matching if not _PERHAPS_A_COMPANION.search(name)] or matching
    # Some repositories have a model both whole and split, and some have older copies in a folder.
    if len(set(map(_name, likeliest))) == 1:
        top = [name for name in likeliest if "/" not in name] or likeliest
        if len(set(map(_stem, top))) == 1:
            return Located(files, top[0])
    problem = f"no GGUF file of type {show(wanted)}" if not matching else "several GGUF models"
    raise ModelError(f"{files.name} has {problem}. {_offer(files.name, likeliest or models)}")


def models_in(files: ModelFiles) -> list[str]:
    return list(filter(is_model, first_parts(files)))


def is_model(filename: str) -> bool:
    return filename.lower().endswith(".gguf") and not _NOT_A_MODEL.search(PurePosixPath(filename).name)


def type_in(filename: str) -> str:
    """As the file's name spells it, such as Q4_K_M. Empty if it has none."""
    return match[0].lstrip("-._") if (match := _TYPE.search(_name(filename))) else ""


def short_name(repository: str, filename: str, models: Sequence[str]) -> str:
    """The name that tells a file from the repository's other `models`."""
    kind = type_in(filename)
    return f"{repository}:{kind}" if kind and of_type(models, kind) == [filename] else f"{repository}/{filename}"


def first_parts(files: ModelFiles) -> list[str]:
    """Whole files come before split ones."""
    names = {first_part(name) for name in files.names() if name.lower().endswith(".gguf")}
    return sorted(names, key=lambda name: (bool(_PART.search(name)), name))


def first_part(filename: str) -> str:
    return _PART.sub(r"-00001-of-\1", filename)


def of_type(models: Sequence[str], wanted: str) -> list[str]:
    """Those that fit best. `UD-` marks Unsloth's own mix of a type, which may lie beside the plain one."""
    word = re.escape(_PART.sub("", wanted).removesuffix(".gguf"))
    for pattern in (rf"(?<!UD-){word}{_SUFFIX}", rf"{word}{_SUFFIX}", rf"{word}[-./]"):
        if found := [name for name in models if re.search(rf"(?:^|[-./_]){pattern}", _stem(name), re.IGNORECASE)]:
            return found
    return []


def _stem(filename: str) -> str:
    return _PART.sub("", filename)[: -len(".gguf")]


def _name(filename: str) -> str:
    return PurePosixPath(_stem(filename)).name


def model_and_bits(filename: str) -> tuple[str, int]:
    name = _name(filename).lower()
    return (name[: match.start()], int(match[1])) if (match := _TYPE.search(name)) else (name, 16)


def _offer(source: str, filenames: Sequence[str]) -> str:
    """By the shortest words that tell the files apart."""
    names = sorted(set(map(_name, filenames)))
    if len(names) < len(set(map(_stem, filenames))):
        return f"Name one as {source}/FILE, with FILE one of {', '.join(filenames)}."
    endings = [re.split(r"(?<!UD)[-.]", re.sub(_SUFFIX, "", name))[-1] for name in names]
    choices = endings if len(set(endings)) == len(names) else names
    return f"Name one as {source}:TYPE, with TYPE one of {', '.join(choices)}."
