"""Which of a folder's files hold the weights, in transformers' layout. No other file is downloaded."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.weights import pytorch, safetensors
from headrace.weights.files import ModelFiles
from headrace.weights.stored import StoredFile
from headrace.weights.tensor import Tensors

_INDEX = re.compile(r"\.(?:safetensors|bin)\.index(?:\.[\w-]+)?\.json$")  # a variant's name comes before `.json`
_SHARD = re.compile(r"-(\d{5})-of-(\d{5,6})(?=\.)")
# Trainers and exporters leave other .bin files, such as training_args.bin and openvino_model.bin.
_WEIGHTS = re.compile(r"(?!adapter_model)[^/]*\.safetensors|pytorch_model[^/]*\.bin")
_OTHER_LAYOUT = "consolidated"  # how the files beside a params.json begin, whose tensors have other names


def read(
    files: ModelFiles, load_format: str, *, named: str | None = None, other_stems: Sequence[str] = ()
) -> tuple[Tensors, list[StoredFile]]:
    """`named` is the file or the index that the config asks for."""
    stored = list(map(files.stored, _paths_of(files, named) if named else _find(files, load_format, other_stems)))
    tensors: Tensors = {}
    for file in stored:
        shard = pytorch.read_file(file) if file.path.suffix in (".bin", ".pt") else safetensors.read_file(file)
        if repeated := tensors.keys() & shard.keys():
            raise ModelError(
                f"The tensor {show(min(repeated))} of {file.path} is in another shard too. Download them again."
            )
        tensors |= shard
    if not tensors:
        raise ModelError(f"{stored[0].path} holds no tensors. Download it again.")
    return tensors, stored


def are_beside(config: Path, files: ModelFiles) -> bool:
    """The hub is asked only if its cache has none."""
    return bool(present_beside(config)) or any(map(_WEIGHTS.fullmatch, files.names()))


def present_beside(config: Path) -> list[str]:
    return [path.name for path in config.parent.glob("*") if _WEIGHTS.fullmatch(path.name)]


def likeliest(names: Collection[str], load_format: str) -> list[str]:
    """The files that `read` will want, as far as their names tell. Empty if they have none of the usual names."""
    for usual in ["model.safetensors"] * (load_format != "pt") + ["pytorch_model.bin"] * (load_format != "safetensors"):
        if found := [usual] * (usual in names) or [name for name in names if _SHARD.sub("", name) == usual]:
            return found
    return []


def folders_with(names: Collection[str], filename: str) -> list[str]:
    """The subfolders that have `filename`, with weights beside it."""
    paths = [PurePosixPath(name) for name in names if "/" in name]
    with_weights = {path.parent for path in paths if _WEIGHTS.fullmatch(path.name.removeprefix("adapter_"))}
    return [str(path.parent) for path in paths if path.name == filename and path.parent in with_weights]


def offer(files: ModelFiles, folders: Iterable[str]) -> str:
    return f"Name one of its folders: {', '.join(os.path.join(files.name, folder) for folder in folders)}."


def _find(files: ModelFiles, load_format: str, other_stems: Sequence[str]) -> list[Path]:
    usual = [f"{stem}.safetensors" for stem in ("model", *other_stems)] * (load_format != "pt")
    usual += ["pytorch_model.bin"] * (load_format != "safetensors")
    for filename in usual:
        for candidate in (filename, f"{filename}.index.json"):
            if files.find(candidate):
                return _paths_of(files, candidate)
    if files.try_again():
        return _find(files, load_format, other_stems)
    names = files.names()
    for suffix in dict.fromkeys(PurePosixPath(filename).suffix for filename in usual):
        if len(choices := _checkpoints_among(files, names, suffix)) > 1:
            raise ModelError(
                f"{files.name} has several sets of weights: {', '.join(choices)}. Choose one, as with "
                f"""hf_overrides='{{"transformers_weights": "{choices[0]}"}}'."""
            )
        if choices:
            logger.info("%s has no %s, so its weights are read from %s.", files.name, usual[0], choices[0])
            return _paths_of(files, choices[0])
    return files.refuse_missing(" or ".join(usual) + ", whole or in shards")


def _checkpoints_among(files: ModelFiles, names: Collection[str], suffix: str) -> list[str]:
    """Each set of weights with that suffix, by its index, its only file or its first shard."""
    names = [name for name in names if "/" not in name and not name.startswith(_OTHER_LAYOUT)]
    indexes = [name for name in names if _INDEX.search(name) and f"{suffix}.index" in name]
    listed = {shard for index in indexes for shard in _shards_in(files, index)}
    loose = [name for name in names if name.endswith(suffix) and _WEIGHTS.fullmatch(name) and name not in listed]
    return sorted({*indexes, *(_SHARD.sub(r"-00001-of-\2", name) for name in loose)})


def _paths_of(files: ModelFiles, filename: str) -> list[Path]:
    if _INDEX.search(filename):
        return list(map(files.require, _shards_in(files, filename)))
    if match := _SHARD.search(filename):  # whose index is lost
        numbers = range(1, max(1, int(match[2])) + 1)
        return [files.require(_SHARD.sub(f"-{number:05}-of-{match[2]}", filename)) for number in numbers]
    return [files.require(filename)]


def _shards_in(files: ModelFiles, index: str) -> list[str]:
    path, shards = files.require(index), files.json(index).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(isinstance(shard, str) for shard in shards.values())):
        raise ModelError(f"{path} is damaged: it has no weight_map from tensors to files. Download it again.")
    return sorted(set(shards.values()))
