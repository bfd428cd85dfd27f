"""Runs small hand-built programs on each back end."""

import os
from dataclasses import replace
from unittest import mock

import numpy as np

from headrace.backends.choice import choose_backend
from headrace.backends.cpu import _native
from headrace.backends.cpu.backend import CpuBackend
from headrace.backends.protocol import Capacity, read_outputs
from headrace.backends.reference.backend import ReferenceBackend
from headrace.core.batch import Chunk
from headrace.core.options import EngineOptions
from headrace.core.weight import Axis
from headrace.program import ops
from headrace.program.builder import Builder
from headrace.program.passes import take_rows_early

# Sanitised, the portable kernels are too slow for whole models.
ISAS = [isa for isa in _native.supported_isas() if isa != "portable" or "HEADRACE_SANITIZED" not in os.environ]
ISAS = ISAS or ["portable"]
NUM_BLOCKS = 40


class Sketch:
    """A builder whose weights are arrays. Row i of `inputs` is token i's embedding."""

    def __init__(self, inputs):
        self.g, self.arrays, self.tensors = Builder(), {}, {}
        self.num_rows = len(inputs)
        self.x = self.g.embed(self.weight(inputs))

    def weight(self, values, format="float32", axis="any"):
        name = f"w{len(self.arrays)}"
        self.arrays[name] = np.asarray(values, np.float32)
        return replace(self.g.weight(name, *(Axis(axis, size) for size in np.shape(values))), format=format)

    def stored(self, tensor):
        """A weight that a checkpoint has quantised."""
        weight = self.weight(np.zeros(tensor.shape), tensor.dtype)
        self.tensors[weight.name] = tensor
        return weight

    def stored_format(self, name):
        return self.tensors[name].dtype if name in self.tensors else "float32"

    def column_order(self, name):
        return self.tensors[name].order

    def read_rows(self, weight, first, count):
        if weight.name in self.tensors:
            return self.tensors[weight.name].read(first, count)
        return self.arrays[weight.name][first : first + count].copy()

    def backend(self, output, isa, *, rounds_input=False, num_threads=3, num_adapters=0, num_states=1):
        program = self.g.finish(output)
        rounded = (
            replace(op, rounds_input=rounds_input) if isinstance(op, ops.Linear | ops.Experts) else op
            for op in program.ops
        )
        program = take_rows_early(replace(program, ops=tuple(rounded)))
        capacity = Capacity(
            max_rows=self.num_rows,
            num_blocks=dict.fromkeys(program.block_groups, NUM_BLOCKS),
            max_context=16 * NUM_BLOCKS,
            num_threads=num_threads,
            num_states=num_states,
            num_adapters=num_adapters,
            may_screen_head=True,
        )
        if isa in ("torch", "triton"):
            return choose_backend(EngineOptions(model="-", backend=isa, device="cpu"))(
                program, self, capacity, lambda _: None
            )
        with mock.patch.dict(os.environ, HEADRACE_ISA=isa):
            return (ReferenceBackend if isa == "numpy" else CpuBackend)(program, self, capacity, lambda weight: None)

    def chunk(self, start=0, end=None):
        tables = [list(range(NUM_BLOCKS))[::-1] for _ in self.g.finish(self.x).block_groups]
        return Chunk(list(range(start, end or self.num_rows)), start, tables)

    def check(self, output, tolerance=2e-5, **options):
        """Every instruction set gives the same bits, and those are close to the reference's. Returns them."""
        expected, first, *others = (
            read_outputs(self.backend(output, isa, **options), [self.chunk()], range(self.num_rows))
            for isa in ("numpy", *ISAS)
        )
        np.testing.assert_allclose(first, expected, atol=tolerance, rtol=tolerance)
        assert all(other.tobytes() == first.tobytes() for other in others)
        return first


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
