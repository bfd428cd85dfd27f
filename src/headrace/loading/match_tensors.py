"""Matches a program's weights with a checkpoint's tensors, leaving none over on either side."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, Weight
from headrace.loading.input_scales import with_input_scales
from headrace.program.passes import map_weights
from headrace.program.program import Program
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.floats import read_pieces


def bind(program: Program, checkpoint: Checkpoint, other_names: Mapping[str, str]) -> Program:
    """`other_names` are those under which a weight may have been saved instead."""
    program, stored = with_input_scales(program, checkpoint), checkpoint.tensors
    names = {weight.name: _stored_name(weight.name, stored, other_names) for weight in program.weights}
    for a, b in program.ties:
        if names[b] not in stored:
            names[b] = names[a]
        elif names[a] not in stored:
            names[a] = names[b]
    _check_names(program, checkpoint, set(names.values()))
    program = _rename(program, names)
    for weight in program.weights:
        checkpoint.stored_format(weight.name)
        if stored[weight.name].shape != weight.stored_shape:
            expected = ", ".join(f"{axis.name} {axis.size}" for axis in weight.axes)
            raise ModelError(
                f"The tensor {weight.name} of {checkpoint.name} has shape {list(stored[weight.name].shape)}, but "
                f"config.json implies [{expected}]. Check that the config belongs to these weights."
            )
    # Where both of a tied pair are stored, transformers shares them only if they are equal.
    weights = {weight.name: weight.take(()) for weight in program.weights}
    pairs = [(weights[names[a]], weights[names[b]]) for a, b in program.ties]
    return _rename(program, {b.name: a.name for a, b in pairs if a == b or _equal(checkpoint, a, b)})


def bind_ties(program: Program) -> Program:
    """For weights that come from no checkpoint."""
    return _rename(program, {b: a for a, b in program.ties})


def _rename(program: Program, names: dict[str, str]) -> Program:
    return map_weights(program, lambda weight: replace(weight, name=names.get(weight.name, weight.name)))


def _stored_name(name: str, stored: Collection[str], other_names: Mapping[str, str]) -> str:
    """A model that was saved without its head has no `model.` before its names."""
    candidates = (name, other_names.get(name, name), name.partition(".")[2] if name.count(".") > 1 else name)
    spellings = (spelling for candidate in candidates for spelling in (candidate, _tensorflow_name(candidate)))
    return next((spelling for spelling in spellings if spelling in stored), name)


def _tensorflow_name(name: str) -> str:
    """The first checkpoints that were converted from TensorFlow keep its names for a norm's weights."""
    return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")


def _check_names(program: Program, checkpoint: Checkpoint, wanted: set[str]) -> None:
    def listed(names: Collection[str]) -> str:
        return ", ".join(map(show, sorted(names)[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    if missing := wanted - checkpoint.tensors.keys():
        raise ModelError(
            f"{checkpoint.name} lacks the tensors {listed(missing)}, which its config.json calls for. "
            "Check that the download is complete and that the config belongs to these weights."
        )
    spare = checkpoint.tensors.keys() - wanted
    unclaimed = [name for name in spare if not any(fnmatchcase(name, pattern) for pattern in program.skipped)]
    if unclaimed := [name for name in unclaimed if not _is_spurious_bias(checkpoint, name)]:
        raise ModelError(
            f"{checkpoint.name} has the tensors {listed(unclaimed)}, for which its config.json has no place. "
            "Leaving them out could change the results: check that the config belongs to these weights."
        )


def _is_spurious_bias(checkpoint: Checkpoint, name: str) -> bool:
    """Some quantisers give every projection a bias of zeros."""
    tensor = checkpoint.tensors[name]
    is_bias = name.endswith(".bias") and tensor.dtype in FLOAT_FORMATS
    return is_bias and bool(checkpoint.scheme.packing) and not tensor.whole().any()


def _equal(checkpoint: Checkpoint, a: Weight, b: Weight) -> bool:
    pieces = zip(read_pieces(checkpoint, a), read_pieces(checkpoint, b), strict=True)
    return all((ours == theirs).all() for ours, theirs in pieces)
