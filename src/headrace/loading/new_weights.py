"""Takes a snapshot of what `update_weights` is given: named arrays, a model in memory, or files."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, ROTATED_FORMATS
from headrace.loading.model import Model
from headrace.loading.model_facts import ModelFacts
from headrace.loading.readers import GgufFiles
from headrace.loading.sentence_layers import Normalize
from headrace.weights import pytorch, safetensors, weight_files
from headrace.weights.files import ModelFiles
from headrace.weights.quantized.scheme import read_scheme
from headrace.weights.snapshot import Description, Snapshot, take_snapshot
from headrace.weights.stored import StoredFile
from headrace.weights.tensor import Tensor, Tensors, dtype_of

_EXPECTED = "a folder, a model, a mapping of names to arrays, or pairs of a name and an array"
_FLOAT16_MAX = 65504.0  # which also keeps the float16 scales of int8 and int4 finite

_check = Checker(ModelError)


def snapshot_of(weights: object, model: ModelFacts, earlier: Snapshot | None) -> Snapshot:
    """Tensors that come without a config are read with that of the `earlier` update, or else with the model's."""
    if isinstance(weights, Snapshot):  # of an engine that has ended
        return weights
    options = model.options
    largest = _FLOAT16_MAX if options.dtype == "float16" or options.quantization in ROTATED_FORMATS else math.inf
    description = _without_config(model, earlier)
    if not isinstance(weights, str | os.PathLike):
        return take_snapshot(_named_tensors(weights, bool(description.scheme.method)), description, largest)
    name = _check.text("weights", os.fsdecode(weights))
    if (tensors := _bare_tensors(name)) is not None:
        return take_snapshot(tensors.items(), replace(description, name=name), largest)
    return _of_checkpoint(name, model, largest)


def _without_config(model: ModelFacts, earlier: Snapshot | None) -> Description:
    fields, name = model.fields, "The update"
    if earlier:
        return replace(earlier.description, name=name, naming=model.family.naming, files_identity=None)
    scheme = read_scheme(fields.section("quantization_config") or fields.section("compression_config"), name)
    return Description(name=name, hidden_size=model.shape.hidden.size, scheme=scheme, naming=model.family.naming)


def _bare_tensors(name: str) -> Tensors | None:
    """Of one file of weights, or of a folder that has such files and no config."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path) and path.suffix in (".safetensors", ".bin", ".pt", ".pth"):
        return (safetensors.read_file if path.suffix == ".safetensors" else pytorch.read_file)(StoredFile(path))
    if os.path.isdir(path) and weight_files.are_beside(path / "config.json", files := ModelFiles(name)):
        return None if files.find("config.json") else weight_files.read(files, "auto")[0]
    return None


def _of_checkpoint(name: str, model: ModelFacts, largest: float) -> Snapshot:
    options = model.options
    other = Model(
        replace(
            options,
            model=name,
            revision=None,
            load_format="auto",
            quantization=None,
            tokenizer=options.tokenizer or options.model,
        )
    )
    has_layers = any(not isinstance(layer, Normalize) for one in (model, other) for layer in one.task.files.layers)
    if has_layers and other.task.files.digest != model.task.files.digest:
        raise ModelError(f"{name} has other layers after its pooling, which an update cannot change. Load it anew.")
    checkpoint = other.open_checkpoint()
    tensors = checkpoint.as_stored
    if isinstance(other.origin, GgufFiles) and (head := other.family.draft_head):
        tensors = tensors | other.origin.head_tensors(head.gguf_names)
    description = Description(
        name=name,
        hidden_size=other.shape.hidden.size,
        scheme=checkpoint.scheme,
        naming=checkpoint.naming,
        files_identity=checkpoint.identity,
        config=other.fields.values,
    )
    snapshot = take_snapshot(tensors.items(), description, largest)
    other.check_unchanged()
    return snapshot


def _named_tensors(weights: Any, is_quantized: bool) -> Iterator[tuple[str, Tensor]]:
    named = weights.state_dict() if hasattr(weights, "state_dict") else weights
    if not isinstance(named, Iterable) or hasattr(named, "shape"):
        raise ModelError(f"weights is of type {type(weights).__name__}. Give {_EXPECTED}.")
    for pair in named.items() if isinstance(named, Mapping) else named:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ModelError(f"weights has an item of type {type(pair).__name__} without a name. Give {_EXPECTED}.")
        yield pair[0], _tensor(pair[0], pair[1], is_quantized)


def _tensor(name: str, array: Any, is_quantized: bool) -> Tensor:
    """A float type that no checkpoint has becomes float32. Only a quantised model's float8 has scales beside it."""
    if hasattr(array, "full_tensor"):
        raise ModelError(f"The tensor {show(name)} is sharded. Gather it with full_tensor(), on every trainer's rank.")
    is_torch = hasattr(array, "is_meta")
    if not (is_torch or isinstance(array, np.ndarray | np.generic)):
        raise ModelError(f"{show(name)} is of type {type(array).__name__}. Give a NumPy array or a torch tensor.")
    dtype = str(array.dtype).removeprefix("torch.") if is_torch else array.dtype.name
    if dtype.startswith("float") and dtype not in FLOAT_FORMATS and not (is_quantized and dtype == "float8_e4m3fn"):
        dtype = "float32"
        array = array.detach().float() if is_torch else array
    if is_torch:
        return pytorch.from_state_dict({name: array})[name]

    def read(first: int, count: int) -> NDArray[Any]:
        with np.errstate(over="ignore"):  # which is then refused as not finite
            return np.array(np.atleast_1d(array)[first : first + count], dtype_of(dtype), order="C")

    return Tensor(dtype, array.shape, read)
