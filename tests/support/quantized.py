"""Quantised copies of a checkpoint, each with a float32 twin that holds the values it stands for.

GPTQ, AWQ and FP8 are written here from their layouts. compressed-tensors is written and decoded by its own library.
"""

import re
import zlib

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme

from support.checkpoints import copy_checkpoint, edit_json, edit_tensors

SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16}
MOE_SIZES = SIZES | {"moe_intermediate_size": 64}
_PROJECTION = re.compile(r"(.*\.(?:\w+_proj|in_proj_qkv|in_proj_z|dense\w*|query_key_value))\.weight")


def write_quantized(source, folder, config, encode):
    """`encode(module, weight)` gives a module's tensors and its decoded weight, or None to leave it alone."""
    decoded = {}

    def quantize(tensors):
        for name in list(tensors):
            if (match := _PROJECTION.fullmatch(name)) and (result := encode(match[1], tensors[name])):
                del tensors[name]
                parts, decoded[name] = result
                tensors |= {f"{match[1]}.{part}": tensor.contiguous() for part, tensor in parts.items()}

    edit_tensors(copy_checkpoint(source, folder / "quantized"), quantize)
    edit_json(folder / "quantized" / "config.json", quantization_config=config)
    edit_tensors(copy_checkpoint(source, folder / "decoded"), lambda tensors: tensors.update(decoded))
    return folder / "quantized", folder / "decoded"


def pack_words(values, bits):
    """Along the last axis, lowest bits first."""
    stream = (values.to(torch.int64)[..., None] >> torch.arange(bits) & 1).reshape(*values.shape[:-1], -1, 32)
    return (stream << torch.arange(32)).sum(-1).to(torch.int32)


def _round_groups(weight, groups, bits, symmetric):
    top = 2**bits - 1
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([(-part.abs() if symmetric else part).amin(1).clamp(max=0) for part in members], 1)
    high = torch.stack([(part.abs() if symmetric else part).amax(1).clamp(min=0) for part in members], 1)
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    if not symmetric:
        zeros[0, 0] = 0  # which GPTQ's first format stores as the largest value
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return levels, scales, zeros, (levels - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits=4, group_size=32, *, sym=True, desc_act=False, v2=False, exceptions=()):
    """`exceptions` pairs a part of a module's name with other settings for it, or with None for floats."""
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}

    def encode(module, weight):
        changes = next((changes for part, changes in exceptions if part in module), {})
        if changes is None:
            return None
        own, width = config | changes, weight.shape[1]
        groups = torch.arange(width) // (width if own["group_size"] < 0 else own["group_size"])
        if own["desc_act"]:
            groups = groups[torch.randperm(width, generator=torch.Generator().manual_seed(zlib.crc32(module.encode())))]
        levels, scales, zeros, decoded = _round_groups(weight, groups, own["bits"], own["sym"])
        stored_zeros = (zeros.T - int(not v2)) % 2 ** own["bits"]
        parts = {"qweight": pack_words(levels, own["bits"]).T, "qzeros": pack_words(stored_zeros, own["bits"])}
        spurious = {"bias": torch.zeros(len(weight)).half()} if module.endswith(("o_proj", "up_proj")) else {}
        return parts | spurious | {"scales": scales.T, "g_idx": groups.int()}, decoded

    return config | {"checkpoint_format": "gptq_v2" if v2 else "gptq"}, encode


def awq(group_size=32):
    def interleaved(values):
        return pack_words(values.T.reshape(values.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(module, weight):
        levels, scales, zeros, decoded = _round_groups(weight, torch.arange(weight.shape[1]) // group_size, 4, False)
        return {"qweight": interleaved(levels), "qzeros": interleaved(zeros), "scales": scales.T}, decoded

    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}, encode


def auto_round(packing, scheme, **settings):
    """`scheme` with the config that AutoRound writes, which has no g_idx beside it."""
    config, encode_plainly = scheme

    def encode(module, weight):
        if result := encode_plainly(module, weight):
            result[0].pop("g_idx", None)
        return result

    own = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int", "autoround_version": "0.16.1"}
    return {key: config[key] for key in ("bits", "group_size", "sym") if key in config} | own | settings, encode


def float4(kind):
    """Random codes, decoded by compressed-tensors. ModelOpt has the same bytes, and the inverse of the factor."""
    is_mx = kind == "mxfp4"
    weights = {"type": "float", "num_bits": 4, "strategy": "group" if is_mx else "tensor_group"}
    format = "mxfp4-pack-quantized" if is_mx else "nvfp4-pack-quantized"
    scheme = QuantizationScheme(targets=["Linear"], weights=weights | {"group_size": 32 if is_mx else 16})

    def encode(module, weight):
        generator = torch.Generator().manual_seed(zlib.crc32(module.encode()))
        codes = torch.randint(256, (len(weight), weight.shape[1] // 2), generator=generator, dtype=torch.uint8)
        steps = torch.randint(3, (len(weight), weight.shape[1] // scheme.weights.group_size), generator=generator)
        scales = (121 + steps).to(torch.uint8) if is_mx else (3 + steps).to(torch.float8_e4m3fn)
        parts = {"weight_packed": codes, "weight_scale": scales}
        parts |= {} if is_mx else {"weight_global_scale": torch.tensor([128.0])}
        decoded = BaseCompressor.get_value_from_registry(format).decompress(parts, scheme)["weight"].float()
        if kind == "modelopt":
            parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(1 / 128)}
        return parts | {"input_scale" if kind == "modelopt" else "input_global_scale": torch.ones(1)}, decoded

    if kind == "modelopt":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, encode
    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, encode


def fp8(block=None, *, per_channel=False):
    def encode(module, weight):
        rows, columns = block or (1 if per_channel else len(weight), weight.shape[1])
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
        spread = (
            (peaks / 448).repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
        )
        values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = {
            "weight_scale_inv" if block else "weight_scale": peaks / 448 if block or per_channel else peaks[0, 0] / 448
        }
        return {"weight": values, "input_scale": torch.tensor(0.1), **scales}, values.float() * spread

    return {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block and list(block)}, encode


def compressed(format, scale_dtype=torch.float32, **weights):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=format)
    compressor, arguments = BaseCompressor.get_value_from_registry(format), scheme.weights

    def encode(module, weight):
        sizes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, arguments.group_size)}
        size = tuple(sizes.get(arguments.strategy) or arguments.block_structure)
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0]
        top = 448 if arguments.type == "float" else 2 ** (arguments.num_bits - 1) - 1
        scales = ((peaks[0] if arguments.strategy == "tensor" else peaks) / top).to(scale_dtype)
        is_mx = format == "mxfp8-quantized"
        scales = scales.log2().ceil().exp2() if is_mx else scales
        state = {"weight": weight, "weight_scale": scales.float()}
        if not arguments.symmetric:
            state["weight_zero_point"] = (torch.arange(scales.numel()) % 5 - 2).reshape(scales.shape).to(torch.int8)
        stored = compressor.compress(state, scheme)
        decoded = compressor.decompress(stored, scheme)["weight"].float().contiguous()
        return stored | ({} if is_mx else {"weight_scale": scales}), decoded

    groups = {"group_0": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}, encode
