"""Finds the mmproj file that holds a GGUF model's tower, and the family that reads it."""

from collections.abc import Iterable
from dataclasses import dataclass

from headrace.core.checks import show
from headrace.core.errors import ModelError, RequestError
from headrace.loading.model import Model
from headrace.loading.readers import GgufFiles
from headrace.models.config import Fields
from headrace.models.towers.tower import TowerFamily
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.gguf import projector as layout
from headrace.weights.gguf.container import Contents
from headrace.weights.gguf.projector import Projector
from headrace.weights.quantized.scheme import Scheme


@dataclass(frozen=True)
class Mmproj:
    model: Model
    contents: Contents
    family: TowerFamily
    projector: Projector

    @property
    def path(self) -> str:
        return str(self.contents.files[0].path)

    def config(self) -> Fields:
        own = self.projector.config(layout.projector_settings(self.contents))
        return Fields({**self.model.fields.values, **own}, f"the metadata of {self.path}")

    def processor_settings(self) -> dict[str, Fields]:
        kinds = layout.processor_fields(self.projector, layout.projector_settings(self.contents))
        return {kind: Fields(values, f"the metadata of {self.path}") for kind, values in kinds.items()}

    def checkpoint(self) -> Checkpoint:
        tensors = layout.original_tensors(self.projector, layout.projector_settings(self.contents))
        return Checkpoint(self.path, tensors, self.model.shape.hidden.size, Scheme("gguf"))


def projectors_for(model: Model, families: Iterable[TowerFamily]) -> dict[str, tuple[TowerFamily, Projector]]:
    """Those that can serve such a language model, by name."""
    return {
        projector.name: (family, projector)
        for family in families
        for projector in family.projectors
        if set(projector.language_types) & set(model.family.model_types)
    }


def open_mmproj(model: Model, origin: GgufFiles, families: Iterable[TowerFamily]) -> Mmproj | None:
    """None if no tower serves such a language model. This is what downloads the file."""
    width = model.shape.hidden.size
    if not (known := projectors_for(model, families)):
        return None
    if not (contents := origin.mmproj_contents(model.options.mmproj)):
        raise RequestError(
            "This model takes only text, since no mmproj file lies beside it. "
            "If the model has one, put it there or name it with the option mmproj, and load the model again."
        )
    path, remedy = contents.files[0].path, "Name the model's own mmproj file with the option mmproj."
    if (architecture := contents.metadata.get("general.architecture")) != "clip":
        raise ModelError(f"{path} is not an mmproj file: its architecture is {show(architecture)}. {remedy}")
    settings = layout.projector_settings(contents)
    if (kind := str(layout.projector_type(settings))) not in known:
        raise ModelError(
            f"{path} has the projector type {show(kind)}, but for this model Headrace reads "
            f"{' and '.join(known)}. {remedy}"
        )
    if (widths := layout.output_widths(settings)) and width not in widths:
        raise ModelError(f"{path} is for a model of width {widths[0]}, but this one has {width}. {remedy}")
    return Mmproj(model, contents, *known[kind])
