"""Compiles each Triton kernel for a GPU that is not there, as its launcher would. Run it with compute capabilities."""

import sys
from dataclasses import replace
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
WARP_GROUP_ROWS = 64  # from which sm_90 multiplies with instructions of its own, and needs other shared memory


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def launch_all(plugin):
    """At Qwen2.5-7B's sizes, with a prompt beside a stream."""
    chunks = [Chunk([0] * 99, 0, [list(range(7))]), Chunk([0], 1000, [list(range(63))])]
    shape = StepShape.of(chunks)
    (step,) = steps_by_table(shape, upload(StepMaker([99], 0, 0, 0).arrays(chunks, shape, range(100)), META))
    x = empty(100, 3584)
    plugin.norm(x, floats(128), None, 1e-6, False)
    plugin.add_norm(x, x, floats(3584), floats(3584), 1e-6, True)
    for kind in ("silu", "gelu"):
        plugin.gated_activation(x, x, kind)
    plugin.causal_conv(x, floats(4, 3584), floats(9, 3, 3584), step)
    for scan in (plugin.gated_delta, plugin.state_space):
        scan(x[:, :1024], x[:, :1024], x[:, :2048], floats(100, 16), floats(100, 16), floats(9, 16, 128, 128), step)
    launch_attention(plugin, x, step)
    launch_products(plugin, x)


def launch_attention(plugin, x, step):
    """Each width of a head has its own tiles, and the features are dealt among them."""

    def layer(keys, values, size, window=0, chunk_length=0, **features):
        planes = (CachePlane(CacheFormat(number), 100, 512 // size, size, META) for number in (keys, values))
        return AttentionLayer(*planes, size, 0.1, True, window, chunk_length, **features)

    k, sinks = x[:, :512], floats(28)
    for one in (
        layer("float16", "float16", 128),
        layer("int8", "float8", 128, window=128, sinks=sinks),
        layer("float32", "float32", 256, window=4096),
        layer("float16", "float16", 512, cap=50.0, sinks=sinks, first_key=1500),
    ):
        plugin.attention([plugin.rope_cache(x, k, k, floats(100, 128), one, step)], one, step)
    plugin.cache(k, k, dual := layer("float16", "float16", 256, chunk_length=4096), step)
    plugin.attention([x] * 3, dual, replace(step, decode_tiles=step.decode_tiles[:0]))
    pools = plugin.choose_pools(k, floats(100, 4, 128), 512, step)
    plugin.attention([x, pools], layer("float16", "float16", 256, pool_length=4), step)


def launch_products(plugin, x):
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


def compile_for(capability, *, has_forerunner):
    """After another capability, it compiles each kernel once, and then only tiles that get other instructions."""
    target, run, done = GPUTarget("cuda", capability, 32), triton.JITFunction.run, set()
    stand_ins = {
        "get_current_target": lambda: target,
        "get_current_device": lambda: capability,  # by which the kernels keep what they have compiled
        "get_current_stream": lambda _: 0,
    }
    triton.runtime.driver.set_active(SimpleNamespace(**stand_ins))

    def compile_only(kernel, *arguments, warmup, **options):
        num_rows = options.get("BLOCK_M") or options.get("TOKENS", 0) * options.get("HEADS", 0)
        if has_forerunner and kernel.fn in done and num_rows < WARP_GROUP_ROWS:
            return
        done.add(kernel.fn)
        compiled = run(kernel, *arguments, warmup=True, **options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_BYTES, (compiled.name, compiled.metadata.shared, options)
        print(compiled.name, capability, compiled.metadata.shared, f"sm_{capability}" in compiled.asm["ptx"])

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch_all(TritonPlugin(META, None))


if __name__ == "__main__":
    for index, argument in enumerate(sys.argv[1:]):
        compile_for(int(argument), has_forerunner=index > 0)
