"""Quantises a TensorRT-LLM checkpoint in place, as its converters and ModelOpt do, and gives its values as floats.

Each writer takes a matrix [outputs, inputs], and returns the module's tensors and the matrix that they stand for.
"""

import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import edit_json

ROW_ORDERS = {
    8: [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15],
    4: [start + step for start in (0, 2, 4, 6) for step in (0, 1, 8, 9, 16, 17, 24, 25)],
}
WORD_ORDERS = {8: [0, 2, 1, 3], 4: [0, 2, 4, 6, 1, 3, 5, 7]}
INPUT_FACTORS = {
    "attention.qkv": ("input_layernorm.scale_to_int", 3.0),
    "attention.dense": ("attention.quantization_scaling_factor", 5.0),
    "mlp.fc": ("post_layernorm.scale_to_int", 7.0),
    "mlp.gate": ("post_layernorm.scale_to_int", 7.0),
    "mlp.proj": ("mlp.quantization_scaling_factor", 11.0),
}


def cutlass(levels, bits, layout):
    """From signed levels [outputs, inputs] to int8 [inputs, packed outputs]."""
    outputs, inputs = levels.shape
    levels = levels.int()
    if layout != "sm100":
        levels = levels.reshape(-1, len(ROW_ORDERS[bits]))[:, ROW_ORDERS[bits]]
        if layout == "sm80":
            levels = levels.reshape(outputs * bits // 16, 16 // bits, inputs // 64, 64).transpose(1, 2)
        levels = levels.reshape(-1, 32 // bits)[:, WORD_ORDERS[bits]] + (1 << bits - 1)
    levels = levels.flatten() & (1 << bits) - 1
    packed = levels if bits == 8 else levels[::2] | levels[1::2] << 4
    return packed.to(torch.uint8).view(torch.int8).reshape(inputs, -1)


def _rounded(w, bits, span, dtype=torch.float32):
    groups = w.reshape(len(w), -1, span)
    middle = 1 << bits - 1
    scales = (groups.abs().amax(-1, keepdim=True) / middle).clamp(min=1e-4).to(dtype)
    levels = (groups / scales).round().clamp(-middle, middle - 1)
    return levels.reshape(w.shape), scales[..., 0], (levels * scales).reshape(w.shape)


def _input_scales(w, seed):
    return 0.5 + torch.rand(w.shape[1], generator=torch.Generator().manual_seed(seed))


def weight_only(bits, layout):
    def write(w, module, seed):
        levels, scales, values = _rounded(w, bits, w.shape[1], torch.float16)
        packed = cutlass(levels, bits, "sm80" if module == "experts" else layout)
        return {"weight": packed, "per_channel_scale": scales[:, 0]}, values

    return write


def without_plugin(w, module, seed):
    return {"weight": w.T, "per_channel_scale": w.amax(1)}, w


def gptq(bits, span, layout, *, zero_points=False):
    def write(w, module, seed):
        levels, scales, values = _rounded(w, bits, span, torch.float16)
        steps = torch.arange(scales.shape[1]).expand_as(scales) % 3 - 1 if zero_points else torch.zeros_like(scales)
        parts = {"weights_scaling_factor": scales.T, "zero": (steps * scales).T}
        offsets = (steps * scales.float()).repeat_interleave(span, 1)
        return {"weight": cutlass(levels, bits, layout).view(torch.float16), **parts}, values + offsets

    return write


def awq(w, module, seed):
    factors = _input_scales(w, seed)
    levels, scales, values = _rounded(w / factors, 4, 32)
    nibbles = levels.to(torch.int8) & 15
    parts = {"weights_scaling_factor": scales, "prequant_scaling_factor": factors}
    return {"weight": nibbles[::2] | nibbles[1::2] << 4, **parts}, values * factors


def smooth_quant(w, module, seed):
    factors = _input_scales(w, seed)
    levels, scales, values = _rounded(w / factors, 8, w.shape[1])
    parts = {"weights_scaling_factor": scales[:, 0], "prequant_scaling_factor": factors}
    return {"weight": levels.to(torch.int8), "activation_scaling_factor": torch.ones(1), **parts}, values * factors


def smooth_quant_plugin(*, static):
    def write(w, module, seed):
        divisors = _input_scales(w, seed) if module in ("attention.dense", "mlp.proj") else torch.ones(w.shape[1])
        levels, scales, values = _rounded(w * divisors, 8, w.shape[1])
        parts = {"weight": levels.to(torch.int8), "per_channel_scale": scales.T}
        if module in ("attention.dense", "mlp.proj"):
            parts["smoother"] = divisors[None]
        if static:
            parts["act_scale"] = torch.tensor([[0.25]])
            parts["per_channel_scale"] = scales.T / 0.25 / INPUT_FACTORS[module][1]
        return parts, values / divisors

    return write


def float8(*, by_channel=False, dtype=torch.float8_e4m3fn):
    def write(w, module, seed):
        scales = (w.abs().amax(1) if by_channel else w.abs().max()[None]) / 448
        rounded = (w / scales[:, None]).to(torch.float8_e4m3fn)
        name = "per_channel_scale" if by_channel else "weights_scaling_factor"
        return {"weight": rounded.view(dtype), name: scales}, rounded.float() * scales[:, None]

    return write


def quantize_tensorrt(folder, twin, algorithm, write, *, head=False, **settings):
    shutil.copytree(folder, twin)
    for rank, path in enumerate(sorted(folder.glob("rank*.safetensors"))):
        tensors = load_file(path)
        floats = dict(tensors)
        for name, w in floats.items():
            scope, module = name.removesuffix(".weight"), name.removesuffix(".weight").split(".", 3)[-1]
            if not (module.endswith(("qkv", "dense", "fc", ".gate", "proj")) or (head and module == "lm_head")):
                continue
            seed = zlib.crc32(scope.encode()) + rank * module.endswith(("dense", "proj"))
            if w.ndim == 3:
                parts, values = zip(*(write(one, "experts", seed) for one in w), strict=True)
                parts, values = {key: torch.stack([one[key] for one in parts]) for key in parts[0]}, torch.stack(values)
            else:
                parts, values = write(w, module, seed)
            floats[name] = values.contiguous()
            tensors |= {f"{scope}.{part}": tensor.contiguous().clone() for part, tensor in parts.items()}
            if "act_scale" in parts:
                factor, value = INPUT_FACTORS[module]
                tensors[scope.removesuffix(module) + factor] = torch.tensor([value])
        save_file(tensors, path)
        save_file(floats, twin / path.name)
    edit_json(folder / "config.json", quantization={"quant_algo": algorithm, **settings})
