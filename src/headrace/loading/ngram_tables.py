"""Finds a program's n-gram tables, and the constants of their hashes, in a checkpoint."""

from dataclasses import replace
from itertools import count, takewhile
from typing import NoReturn

from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS, Axis, Quantized, Weight
from headrace.program import ops
from headrace.program.program import Program
from headrace.weights.checkpoint import Checkpoint

_ONLY_TABLE = "model.ngram_embedding.weight"  # a GGUF file keeps it outside the layers


def bind_ngram_tables(program: Program, checkpoint: Checkpoint) -> Program:
    bound = (
        replace(op, table=_Finder(op, checkpoint).table()) if isinstance(op, ops.Ngrams) else op for op in program.ops
    )
    return replace(program, ops=tuple(bound))


class _Finder:
    def __init__(self, op: ops.Ngrams, checkpoint: Checkpoint) -> None:
        self._op, self._name, self._tensors = op, checkpoint.name, checkpoint.tensors
        has_prefix = f"{op.out.scope}.layer_multipliers" in self._tensors
        self._scope = op.out.scope if has_prefix else op.out.scope.partition(".")[2]

    def table(self) -> ops.NgramTable:
        stem, num_heads = f"{self._scope}.ngram_embedding", self._op.num_heads
        multipliers = self._integers("layer_multipliers", self._op.longest)
        sizes, offsets = (self._integers(f"ngram_heads_{name}", num_heads) for name in ("vocab_sizes", "offsets"))
        names = list(takewhile(self._tensors.__contains__, (f"{stem}.shard_{index}.weight" for index in count())))
        names = names or [name for name in (f"{stem}.weight", _ONLY_TABLE) if name in self._tensors][:1]
        shards = tuple(map(self._shard, names))
        num_rows = sum(shard.shape[0] for shard in shards)
        if not all(size > 0 and 0 <= offset <= num_rows - size for size, offset in zip(sizes, offsets, strict=True)):
            self._refuse(f"its heads do not lie within the {num_rows} rows that its {len(shards)} shards have")
        return ops.NgramTable(shards, multipliers, sizes, offsets)

    def _integers(self, name: str, length: int) -> tuple[int, ...]:
        tensor = self._tensors.get(f"{self._scope}.{name}")
        if not tensor or (tensor.dtype, tensor.shape) != ("int64", (length,)):
            self._refuse(f"{name} is not a tensor of {length} int64 values")
        return tuple(tensor.whole().tolist())

    def _shard(self, name: str) -> Weight:
        tensor, width = self._tensors[name], self._op.out.width // self._op.num_heads
        is_readable = isinstance(tensor.dtype, Quantized) or tensor.dtype in FLOAT_FORMATS
        if not is_readable or tensor.shape[1:] != (width,):
            self._refuse(f"{name} is {tensor.dtype} {list(tensor.shape)}, and not rows of {width} floats")
        weight = Weight(name, (Axis("ngrams", tensor.shape[0]), Axis("head_dim", width)))
        return replace(weight, format=tensor.dtype) if isinstance(tensor.dtype, Quantized) else weight

    def _refuse(self, fault: str) -> NoReturn:
        raise ModelError(
            f"The n-gram table {self._op.out.scope} of {self._name} does not fit its config.json: {fault}. "
            "Check that the download is complete and that the config belongs to these weights."
        )
