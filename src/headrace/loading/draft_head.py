"""Finds a model's head for multi-token prediction, and makes a program of it."""

from dataclasses import dataclass, replace

from headrace.core.errors import ModelError
from headrace.core.weight import ROTATED_FORMATS, WeightSource
from headrace.loading.int4_rescale import Balanced
from headrace.loading.match_tensors import bind
from headrace.loading.model import Model
from headrace.loading.precision import apply_precision
from headrace.loading.readers import GgufFiles
from headrace.models.draft_head import DraftHead
from headrace.program import ops
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.program.passes import take_rows_early
from headrace.program.program import Program
from headrace.weights.checkpoint import Checkpoint

# The latest tokens that a head attends to. It bounds the head's cache, and below it no indexer leaves a token out.
WINDOW = 2048


@dataclass(frozen=True)
class PreparedHead:
    """`program` reads a token, and as its input the state at the token before. Its `hidden` is its own state."""

    program: Program
    source: WeightSource
    target: Program  # the model's, whose `hidden` is that state


def prepare_head(model: Model, target: Program, source: WeightSource) -> PreparedHead | None:
    """`target` and `source` are what `prepare` gave. None if the model has no head, and a ModelError for a bad one."""
    if not (head := model.family.draft_head):
        return None
    if isinstance(source, Balanced):  # which changes neither the state nor a weight that the head reads
        source = source.source
    if isinstance(source, Checkpoint):
        if not (checkpoint := _with_head(model, head, source)):
            return None
        source = checkpoint
    target = _returning_state(target, head.state_reader)
    embed, output = next(op for op in target.ops if isinstance(op, ops.Embed)), target.ops[-1]
    assert target.hidden
    assert isinstance(output, ops.Linear)
    g, given = Builder(cache_type=model.family.cache_type), Value("mtp:state", target.hidden.width)
    g.skip("*")
    state, last = head.build(model.family.network(model.fields), g.at("mtp"), embed.out, given)
    body = _windowed(g.finish(last))
    if isinstance(source, Checkpoint):
        body = bind(body, source, {})
    # Quantised checkpoints often keep their head in floats. Rounding it saves memory and time, and changes no output.
    options = model.options
    if options.quantization not in ROTATED_FORMATS and any(weight.is_integer for weight in target.weights):
        options = replace(options, quantization="int8")
    body = apply_precision(body, source, options)
    every_op = (embed, ops.Input(given, 0, given.width), *body.ops, replace(output, x=last))
    return PreparedHead(take_rows_early(Program(every_op, output.out, hidden=state)), source, target)


def _with_head(model: Model, head: DraftHead, checkpoint: Checkpoint) -> Checkpoint | None:
    origin = model.origin
    if isinstance(origin, GgufFiles) and not model.snapshot:
        tensors = origin.head_tensors(head.gguf_names)
    else:
        tensors = checkpoint.head_tensors()
    if not tensors:
        return None
    head.rearrange(tensors)
    return checkpoint.with_tensors(tensors)


def _returning_state(program: Program, reader: str) -> Program:
    """Every row now runs as far as the state, so the rows that are read out are taken anew."""
    taken = {op.out: op.x for op in program.ops if isinstance(op, ops.TakeRows)}
    whole = tuple(op.map(Value, lambda value: taken.get(value, value)) for op in program.ops if op.out not in taken)
    first = next(op for op in whole if f"{op.out.scope}.".startswith(f"{reader}."))
    return take_rows_early(replace(program, ops=whole, hidden=first.inputs[0]))


def _windowed(program: Program) -> Program:
    """The ops that only served an indexer are dropped."""
    kept, needed = [], {program.output}
    for op in reversed(program.ops):
        if isinstance(op, ops.Attention):
            if op.visibility.chunk_length:
                raise ModelError("A draft head cannot run with dual chunk attention. Use the method 'ngram'.")
            op = replace(op, visibility=ops.Visibility(window=WINDOW), pools=None)
        if op.out in needed:
            kept.append(op)
            needed.update(op.inputs)
    return replace(program, ops=tuple(reversed(kept)))
