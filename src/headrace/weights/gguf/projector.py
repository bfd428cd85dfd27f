"""What a tower's family says of its mmproj files, which hold the tower of a GGUF model."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from headrace.weights.gguf.architecture import Settings
from headrace.weights.gguf.container import Contents
from headrace.weights.tensor import Tensors, put

_ENCODERS = {"v": "vision", "a": "audio"}  # by the first letter of their tensors' names
_INWARD_MATRIX = re.compile(r"(([va])\.blk\.\d+)\.ffn_up\.weight")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class Projector:
    """The keys of its `Settings` are the file's without `clip.`, such as `vision.patch_size`."""

    name: str  # the file's clip.projector_type
    _: KW_ONLY
    language_types: tuple[str, ...]  # a model type of each language family that it serves
    config: Callable[[Settings], Mapping[str, Any]]  # the fields that config.json has beside the language model's
    # From a tensor's name or stem to the original one. `{}` stands for the first number in it. Others keep their names.
    tensor_names: Mapping[str, str]
    # Fields by the keys of `TowerFiles.settings`, beyond image_mean and image_std.
    processor: Callable[[Settings], Mapping[str, Mapping[str, Any]]] = lambda settings: {}
    # Undoes the conversion, while the tensors still have the file's names.
    restore: Callable[[Tensors, Settings], None] = lambda tensors, settings: None


def projector_settings(contents: Contents) -> Settings:
    """Older files have the names of each MLP's two matrices the wrong way round, which is mended here."""
    settings, tensors = Settings(contents, "clip"), dict(contents.tensors)
    for match in filter(None, map(_INWARD_MATRIX.fullmatch, contents.tensors)):
        shape, width = tensors[match[0]].shape, settings.values.get(f"{_ENCODERS[match[2]]}.embedding_length")
        if shape[0] == width != shape[-1]:
            for up, down in (
                (f"{match[1]}.ffn_up.{part}", f"{match[1]}.ffn_down.{part}") for part in ("weight", "bias")
            ):
                if up in tensors and down in tensors:
                    tensors[up], tensors[down] = tensors[down], tensors[up]
    return Settings(replace(contents, tensors=tensors), "clip")


def projector_type(settings: Settings) -> object:
    """A file with both encoders has a type for each, and then this is the one for vision."""
    keys = ("projector_type", "vision.projector_type", "audio.projector_type")
    return next((settings.values[key] for key in keys if key in settings.values), "mlp")


def output_widths(settings: Settings) -> list[int]:
    """Those that the file states. In LLaVA's older files the setting is CLIP's own, so its last matrix is asked."""
    if last := settings.tensors.get("mm.2.weight"):
        return [last.shape[0]]
    widths = (settings.size(f"{encoder}.projection_dim", 0, low=0) for encoder in _ENCODERS.values())
    return [width for width in widths if width]


def processor_fields(projector: Projector, settings: Settings) -> dict[str, dict[str, Any]]:
    colors = settings.renamed({name: name for name in ("image_mean", "image_std")}, "vision.")
    usual = {"image": colors, "video": colors, "audio": {}, "processor": {}}
    own = projector.processor(settings)
    return {kind: {**fields, **own.get(kind, {})} for kind, fields in usual.items()}


def original_tensors(projector: Projector, settings: Settings) -> Tensors:
    tensors, result = dict(settings.tensors), Tensors()
    projector.restore(tensors, settings)
    for name, tensor in tensors.items():
        put(result, _original_name(name, projector.tensor_names), tensor)
    return result


def _original_name(name: str, names: Mapping[str, str]) -> str:
    for stem in (name, name.rpartition(".")[0]):
        for key in (stem, _NUMBER.sub("{}", stem, count=1)):
            if key in names:
                return names[key].format(*_NUMBER.findall(stem)) + name.removeprefix(stem)
    return name
