"""The factors by which some AWQ and SmoothQuant checkpoints multiply a matrix's inputs."""

from dataclasses import replace

from headrace.core.weight import Quantized, Weight
from headrace.program import ops
from headrace.program.program import Program
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.floats import Floats
from headrace.weights.quantized.tensorrt import INPUT_SCALES


def with_input_scales(program: Program, checkpoint: Checkpoint) -> Program:
    """Matrices that scale one value alike share the result, so that their products are still fused."""
    stored, used = checkpoint.tensors, []
    if not any(name.endswith(INPUT_SCALES) for name in stored):
        return program
    result: list[ops.Op] = []
    scaled: dict[tuple[ops.Value, bytes], ops.Value] = {}
    for op in program.ops:
        if isinstance(op, ops.Linear | ops.Experts) and (name := _scales_name(op.weights[0].name)) in stored:
            key = op.x, stored[name].whole().tobytes()
            if key not in scaled:
                scaled[key] = ops.Value(f"{op.out.name}:scaled", op.x.width)
                result.append(ops.Affine(scaled[key], op.x, 1.0, Weight(name, op.weights[0].axes[-1:]), None))
            op = replace(op, x=scaled[key])
            used.append(name)
        if isinstance(op, ops.Experts) and isinstance(getattr(stored.get(op.up.name), "dtype", None), Quantized):
            used += [_scales_name(op.up.name), _scales_name(op.down.name)]  # the gate's again, and a part of `up`
        result.append(op)
    return replace(program, ops=tuple(result), skipped=(*program.skipped, *used))


def adapter_factors(checkpoint: Checkpoint) -> dict[str, tuple[Floats | None, Floats | None]]:
    """By matrix, what an adapter's columns are multiplied by and its rows are divided by, to undo those scales."""
    columns = {
        name.removesuffix(INPUT_SCALES) + "weight": 1 / tensor.whole()
        for name, tensor in checkpoint.tensors.items()
        if name.endswith(INPUT_SCALES)
    }
    rows = {name.replace("down_proj", "up_proj"): own for name, own in columns.items() if ".experts.down_proj" in name}
    return {name: (columns.get(name), rows.get(name)) for name in (*columns, *rows)}


def _scales_name(matrix: str) -> str:
    return matrix.removesuffix("weight") + INPUT_SCALES
