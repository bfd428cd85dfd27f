"""Tells before a model's weights are downloaded that they will not fit, and what would.

The estimates err low. The engine makes the exact check once it has the files.
"""

import math
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import NoReturn

from headrace.core import resources
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.resources import format_bytes
from headrace.loading.match_tensors import bind_ties
from headrace.loading.readers import GgufFiles
from headrace.models.config import Fields
from headrace.program.program import Program
from headrace.weights import weight_files
from headrace.weights.files import ModelFiles
from headrace.weights.gguf import locate

_WORKING_BYTES = 128 << 20
_BYTES_PER_WEIGHT = {"int8": 1.03, "int4": 0.53}

# A model that is only pulled need not fit beside what is running now.
memory_to_fit: ContextVar[Callable[[], int] | None] = ContextVar("memory_to_fit", default=None)


def count_weights(program: Program) -> int:
    return sum({weight.name: math.prod(weight.stored_shape) for weight in bind_ties(program).weights}.values())


def check_gguf(origin: GgufFiles, options: EngineOptions) -> None:
    model, files = origin.located, origin.located.files
    if not any(map(files.is_missing, model.parts)):
        return
    architecture = origin.preview_architecture()
    sizes, room = files.sizes(), math.inf if architecture and architecture.leaves_tables_on_disk else _room(options)
    models = locate.models_in(files)
    totals = {
        name: sum(sizes.get(part, 0) for part in locate.Located(files, name).parts)
        for name in (*models, model.filename)
    }
    own, bits = locate.model_and_bits(model.filename)
    share = min(1, _BYTES_PER_WEIGHT.get(options.quantization or "", 2) * 8 / bits) if bits >= 16 else 1
    if (needed := share * totals[model.filename]) > room:
        fitting = [name for name in models if totals[name] <= room and locate.model_and_bits(name)[0] == own]
        if best := max(fitting, key=totals.__getitem__, default=None):
            name = locate.short_name(files.name, best, models)
            _refuse(options, needed, room, f"{name} would fit, with {format_bytes(totals[best])}")
        _refuse(options, needed, room, None)
    _announce(files, model.parts)


def check_checkpoint(files: ModelFiles, fields: Fields, program: Program, options: EngineOptions) -> None:
    if not files.is_on_hub or weight_files.present_beside(files.require("config.json")):
        return
    sizes, room, num_weights = files.sizes(), _room(options), count_weights(program)
    wanted = weight_files.likeliest(sizes, options.load_format)
    settings = fields.section("quantization_config") or fields.section("compression_config")
    is_wide = fields.get("dtype", fields.get("torch_dtype")) == "float32" and not options.dtype.endswith("16")
    most_bytes = 1 if settings else _BYTES_PER_WEIGHT.get(options.quantization or "", 4 if is_wide else 2)
    needed = min(most_bytes * num_weights, sum(sizes[name] for name in wanted) or (0 if settings else math.inf))
    if sizes and needed > room:
        for name, num_bytes in () if settings else _BYTES_PER_WEIGHT.items():
            if num_bytes * num_weights <= room:
                size = format_bytes(num_bytes * num_weights)
                _refuse(options, needed, room, f"With quantization={name!r} (-q {name}) it would fit, in {size}")
        _refuse(options, needed, room, None)
    _announce(files, wanted)


def _room(options: EngineOptions) -> float:
    """For the weights. A device's memory and a cluster's are known only later."""
    is_here = options.backend in ("cpu", "reference") and options.distributed_executor_backend != "ray"
    if options.skip_memory_check or not is_here:
        return math.inf
    return (memory_to_fit.get() or resources.available_memory)() - _WORKING_BYTES


def _refuse(options: EngineOptions, needed: float, room: float, choice: str | None) -> NoReturn:
    most = max(0, room) / _BYTES_PER_WEIGHT["int4"]
    count = f"{most / 1e9:.1f} billion" if most >= 1e9 else f"{most / 1e6:.0f} million"
    choice = choice or f"Choose a smaller model: at 4 bits, up to about {count} parameters would fit"
    raise ModelError(
        f"{options.model} needs {format_bytes(needed + _WORKING_BYTES)} of memory, but only "
        f"{format_bytes(room + _WORKING_BYTES)} is available, so its weights were not downloaded. {choice}. "
        "To download it anyway, pass skip_memory_check=True (--skip-memory-check).",
        code="model_too_large",
    )


def _announce(files: ModelFiles, filenames: Collection[str]) -> None:
    if (num_bytes := files.check_disk(filenames)) > 0:
        logger.info("Downloading the weights of %s: %s.", files.name, format_bytes(num_bytes))
