"""Finds the mmproj file of a GGUF model. A folder may hold many models, and the names of these files follow no rule."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from headrace.core.errors import ModelError
from headrace.weights.files import ModelFiles
from headrace.weights.gguf.container import read_contents
from headrace.weights.gguf.locate import Located, first_parts, model_and_bits, models_in

_PREFERRED_TYPES = ("(?<!b)fp?16", "bf16", "q8_0", "fp?32")
_FILLERS = re.compile(r"mmproj|ggml|model|[\W_]")


def find(model: Located, metadata: Mapping[str, Any], named: str | None = None) -> Located | None:
    """`metadata` is the model's. `named` is a path, or the name of a file beside the model."""
    if named:
        folder, filename = os.path.split(os.path.abspath(os.path.expanduser(named)))
        is_beside = named in model.files.names() or (model.files.is_on_hub and not os.path.isfile(named))
        if is_beside and not named.startswith((".", "/", "~")):
            return Located(model.files, named)
        return Located(ModelFiles(folder), filename)
    if not (candidates := _candidates(model)) and model.files.try_again():
        return find(model, metadata)
    if not candidates:
        return _above(model, metadata)
    own = _belonging(model, candidates, metadata)
    best = [name for name in own if _rank(name, model) == min(_rank(other, model) for other in own)]
    if len(best) != 1 or len(set(map(_label, own))) > 1:
        raise ModelError(
            f"It is not clear which mmproj file in {model.files.name} is that of {model.filename}. "
            f"If it has one, name it with the option mmproj: {', '.join(own or candidates)}."
        )
    return Located(model.files, best[0])


def _candidates(model: Located) -> list[str]:
    """Those that are not plainly another model's. On disk a folder beside the model is another model's own."""
    files, own_label = model.files, _label(model.filename)
    other_labels = set(map(_label, models_in(files))) - {own_label, ""}
    names = [name for name in first_parts(files) if "mmproj" in PurePosixPath(name).name.lower()]
    names = [name for name in names if _label(name) not in other_labels]
    near = [name for name in names if PurePosixPath(name).parent in PurePosixPath(model.filename).parents]
    return near or [name for name in names if files.is_on_hub or _label(name) == own_label != ""]


def _belonging(model: Located, candidates: Sequence[str], metadata: Mapping[str, Any]) -> list[str]:
    files, own_label = model.files, _label(model.filename)
    if own_label and (namesakes := [name for name in candidates if _label(name) == own_label]):
        return namesakes
    folders = {PurePosixPath(name).parent for name in (model.filename, *candidates)}
    is_alone = all(_label(name) == own_label for name in models_in(files) if PurePosixPath(name).parent in folders)
    if files.is_on_hub:  # a repository's models share their tower, unless they are in folders of their own
        beside = [name for name in candidates if PurePosixPath(name).parent == PurePosixPath(model.filename).parent]
        return [name for name in beside or candidates if is_alone or not _label(name)]
    title = metadata.get("general.name")
    titles = {name: read_contents(Located(files, name).paths()).metadata.get("general.name") for name in candidates}
    if alike := [name for name in candidates if title and titles[name] == title]:
        return alike
    return [name for name in candidates if is_alone and not (own_label and _label(name))]


def _above(model: Located, metadata: Mapping[str, Any]) -> Located | None:
    """A large model's parts lie in a folder that is named after their type, and its mmproj file beside that."""
    if model.files.is_on_hub:
        return None
    parent, folder = os.path.split(model.files.name)
    if not folder or model_and_bits(f"{folder}.gguf")[0]:
        return None
    return find(Located(ModelFiles(parent), f"{folder}/{model.filename}"), metadata)


def _label(filename: str) -> str:
    """What a file's name says of its model, which may be nothing."""
    name = re.sub(r"[-._]mmproj(?=\.gguf$)", "", filename, flags=re.IGNORECASE)
    return _FILLERS.sub("", model_and_bits(name)[0])


def _rank(filename: str, model: Located) -> tuple[bool, int]:
    path = PurePosixPath(filename)
    kinds = (rank for rank, kind in enumerate(_PREFERRED_TYPES) if re.search(kind, path.name, re.IGNORECASE))
    return path.parent != PurePosixPath(model.filename).parent, next(kinds, len(_PREFERRED_TYPES))
