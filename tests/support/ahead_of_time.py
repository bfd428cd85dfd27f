"""Compiles each Triton kernel for a GPU that is not there, as its launcher would. Run it with compute capabilities."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from headrace.backends.torch.attention import AttentionLayer, CachePlane
from headrace.backends.torch.cuda.plugin import TritonPlugin
from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.matrices import QuantizedMatrix
from headrace.backends.torch.step import StepMaker, StepShape, steps_by_table, upload
from headrace.core.batch import Chunk
from headrace.program.ops import CacheFormat

META = torch.device("meta")
SHARED_BYTES = 99 << 10  # of the smallest GPUs from compute capability 8.0 on


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_all(plugin):
    """At Qwen2.5-7B's sizes, with a prompt beside a stream."""
    chunks = [Chunk([0] * 99, 0, [list(range(7))]), Chunk([0], 1000, [list(range(63))])]
    shape = StepShape.of(chunks)
    (step,) = steps_by_table(shape, upload(StepMaker([99], 0, 0, 0).arrays(chunks, shape, range(100)), META))
    x, weight = empty(100, 3584), empty(3584, dtype=torch.float32)
    plugin.norm(x, weight[:128], None, 1e-6, False)
    plugin.add_norm(x, x, weight, weight, 1e-6, True)
    for kind in ("silu", "gelu"):
        plugin.gated_activation(x, x, kind)
    scoring = {"cap": 50.0, "sinks": weight[:7], "first_key": 1500}
    for number, size, window, extras in (
        ("float16", 128, 0, {}),
        ("float32", 256, 4096, {}),
        ("float16", 256, 0, {}),
        ("float16", 512, 0, scoring),
    ):
        planes = (CachePlane(CacheFormat(number), 100, 512 // size, size, META) for _ in "kv")
        layer = AttentionLayer(*planes, size, 0.1, True, window, 0, **extras)
        plugin.attention(
            [plugin.rope_cache(x, x[:, :512], x[:, :512], weight[:12800].new_empty(100, 128), layer, step)], layer, step
        )

    def matrix(kind, span, *experts, **planes):
        planes = {
            name: empty(*experts, 512, 3584 // span, dtype=dtype)
            for name, dtype in {"scales": torch.float16, **planes}.items()
        }
        levels = empty(*experts, 512, 3584 // (2 if kind.endswith("4") else 1), dtype=torch.uint8)
        return QuantizedMatrix(levels, kind, span=span, middle=8, **planes)

    plugin.linear(x[:1], matrix("int4", 32, scales=torch.float32, minima=torch.float32), None)
    plugin.linear(x, matrix("int4", 128, zeros=torch.uint8), empty(512))
    plugin.linear(x[:1], matrix("int8", 16), None)
    plugin.linear(x, matrix("float8", 128), None)
    plugin.linear(x[:1], matrix("float4", 32, scales=torch.bfloat16), None)
    groups = Grouping.of(empty(100, dtype=torch.int64), 8)
    for rows, matrices in ((x, empty(8, 512, 3584)), (x, matrix("int4", 32, 8)), (empty(100, 8), empty(8, 512, 8))):
        plugin.grouped_linear(rows, matrices, groups)


def compile_for(capability):
    target, run = GPUTarget("cuda", capability, 32), triton.JITFunction.run
    stand_ins = {
        "get_current_target": lambda: target,
        "get_current_device": lambda: capability,  # by which the kernels keep what they have compiled
        "get_current_stream": lambda _: 0,
    }
    triton.runtime.driver.set_active(SimpleNamespace(**stand_ins))

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES, (compiled.name, compiled.metadata.shared, options)
        print(compiled.name, capability, compiled.metadata.shared, f"sm_{capability}" in compiled.asm["ptx"])

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch_all(TritonPlugin(META, None))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_for(int(argument))
