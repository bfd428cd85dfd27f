"""Finds a model's tower, and binds its programs to their tensors. None of it is done until a request has media."""

import copy
import importlib
import pkgutil
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from headrace.core.errors import ModelError, RequestError
from headrace.core.text_files import read_json_object
from headrace.core.weight import WeightSource
from headrace.loading.match_tensors import bind
from headrace.loading.mmproj import open_mmproj
from headrace.loading.model import Model
from headrace.loading.precision import apply_precision
from headrace.loading.prepare import declared_dtype
from headrace.loading.readers import GgufFiles
from headrace.models import towers
from headrace.models.config import Fields
from headrace.models.towers.tower import Tower, TowerFamily, TowerFiles
from headrace.program import ops
from headrace.program.builder import Builder
from headrace.program.passes import take_rows_early
from headrace.program.program import Program
from headrace.weights.dummy import DummyWeights
from headrace.weights.floats import Floats, read_floats
from headrace.weights.identity import digest_of_fields

# The file of each kind of settings, and the key under which newer releases nest them in processor_config.json.
_SETTINGS = {
    "image": ("preprocessor_config.json", "image_processor"),
    "video": ("video_preprocessor_config.json", "video_processor"),
    "audio": ("preprocessor_config.json", "feature_extractor"),
}


@cache
def tower_families() -> dict[str, TowerFamily]:
    names = (module.name for module in pkgutil.iter_modules(towers.__path__, f"{towers.__name__}."))
    declared = [family for name in names for family in getattr(importlib.import_module(name), "TOWERS", ())]
    return {model_type: family for family in declared for model_type in family.model_types}


@dataclass(frozen=True)
class PreparedTower:
    programs: dict[str, Program]
    source: WeightSource
    tables: dict[str, Floats]


class ModelTower:
    """It raises RequestError if the model takes no media."""

    def __init__(self, model: Model) -> None:
        self._model = model
        if model.options.language_model_only:
            raise RequestError("This model was loaded with language_model_only. Send text, or load it without that.")
        families, self._mmproj = tower_families(), None
        if isinstance(model.origin, GgufFiles):
            self._mmproj = open_mmproj(model, model.origin, families.values())
            family = self._mmproj.family if self._mmproj else None
        elif model.options.mmproj:
            raise RequestError("This is not a GGUF model, so it has no use for mmproj. Load it without that.")
        else:
            family = families.get(model.outer_type)
        if not family:
            raise RequestError(f"This model takes only text. These take media: {', '.join(families)}.")
        if not model.has_weight_files and model.options.load_format != "dummy":
            raise RequestError("A tower is not kept from a model in memory. Save the model, and name its folder.")
        mmproj, options = self._mmproj, model.options
        fields, settings = (
            (mmproj.config(), mmproj.processor_settings()) if mmproj else (model.fields, self._settings())
        )
        is_on_cpu = options.backend in ("cpu", "reference") or options.device == "cpu"
        self._files = TowerFiles(fields, settings, model.max_model_len, is_on_cpu)
        self.tower: Tower = family.tower(self._files)

    @cached_property
    def identity(self) -> str:
        """With the language model's own, all that decides the rows which come of an item's data."""
        options, settings = self._model.options, {kind: one.values for kind, one in self._files.settings.items()}
        own_files = [self._model.digests.of_files(self._mmproj.contents.files)] if self._mmproj else []
        return digest_of_fields([settings, options.quantization, options.dtype, *own_files])

    def prepare(self) -> PreparedTower:
        programs, tables = self.programs(), self.tower.tables()
        source: WeightSource = DummyWeights(declared_dtype(self._model))
        if self._model.options.load_format != "dummy":
            opened = self._mmproj.checkpoint() if self._mmproj else self._model.open_checkpoint()
            source = checkpoint = copy.copy(opened)
            checkpoint.tensors = self.tower.tensors(checkpoint.tensors)
            lookups = [ops.Lookup(ops.Value(name, 1), table, "position", 0) for name, table in tables.items()]
            every_op = (*(op for program in programs.values() for op in program.ops), *lookups)
            bind(Program(every_op, every_op[-1].out, skipped=self.tower.skipped), checkpoint, {})
        # A tower's time goes to multiplying and not to reading, so 4 bits would cost accuracy and gain no speed.
        given = self._model.options
        options = replace(
            given, quantization="int8" if given.quantization in ("int4", "int8") else None, kv_cache_dtype="auto"
        )
        programs = {name: take_rows_early(apply_precision(one, source, options)) for name, one in programs.items()}
        return PreparedTower(programs, source, {name: read_floats(source, table) for name, table in tables.items()})

    def programs(self) -> dict[str, Program]:
        """As they are before any weight is read."""
        programs = {}
        for name, build in self.tower.programs().items():
            g = Builder(cache_type=self.tower.cache_type)
            output = build(g)
            programs[name] = replace(g.finish(output), hidden=output)
        return programs

    def _settings(self) -> dict[str, Fields]:
        def read(filename: str) -> dict[str, Any]:
            path = self._model.origin.find(filename)
            return read_json_object(path, ModelError) if path else {}

        processor = Fields(read("processor_config.json"), self._model.described("processor_config.json"))
        settings = {
            kind: Fields(processor.section(key) or read(filename), self._model.described(filename))
            for kind, (filename, key) in _SETTINGS.items()
        }
        return settings | {"processor": processor}
