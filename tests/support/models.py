"""Tiny models in each kind of weight format."""

import functools

from headrace import LLM
from support.checkpoints import write_tiny
from support.gguf_files import WIDE, Type, write_gguf
from support.quantized import MOE_SIZES, awq, fp8, gptq, write_quantized

_KERNEL_FORMATS = "Q6_K Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q2_K Q3_K IQ4_XS IQ2_S IQ3_XXS NVFP4 BF16"
_SCHEMES = {
    "gptq": gptq(group_size=64, desc_act=True, exceptions=[("down", {"bits": 8, "group_size": 16, "sym": False})]),
    "awq": awq(),
    "fp8": fp8((128, 128)),
}


def loader(folder, name, format, **sizes):
    """A function from further options to an LLM."""
    if format == "gguf":  # each of its first 15 matrices in another of the kernels' formats
        kinds = (Type[kind] for kind in _KERNEL_FORMATS.split() * 9)
        source = write_tiny(
            folder / "a", name, **WIDE | {"moe_intermediate_size": 256, "linear_value_head_dim": 64} | sizes
        )
        return functools.partial(LLM, write_gguf(source, folder / "b", lambda _: next(kinds))[0])
    if format in _SCHEMES:
        source = write_tiny(folder / "a", name, **MOE_SIZES | sizes)
        return functools.partial(LLM, write_quantized(source, folder, *_SCHEMES[format])[0])
    options = (
        {"kv_cache_dtype": format.split()[0]} if format and format.endswith(" cache") else {"quantization": format}
    )
    return functools.partial(LLM, write_tiny(folder / "a", name, **sizes), **options)
