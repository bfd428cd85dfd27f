"""GPTQ, AWQ, AutoRound, FP8, FP4 and compressed-tensors checkpoints load as they are."""

import functools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import copy_checkpoint, edit_json, edit_tensors, write_tiny
from support.quantized import MOE_SIZES, SIZES, auto_round, awq, compressed, float4, fp8, gptq, write_quantized
from support.scoring import check_against_decoded, loaded_weights, our_logprobs, random_tokens

from headrace import LLM, ModelError, OptionError
from headrace.core.weight import Quantized

_MIXED = [("0.self_attn.q_proj", None), ("1.mlp.up_proj", None), ("down_proj", {"bits": 8, "group_size": 64})]
_EXCEPTIONS = {".*down_proj": {"bits": 8, "group_size": 64}}
_WIDTHS = [(part, {"bits": bits}) for part, bits in (("q_proj", 2), ("o_proj", 5), ("up_proj", 6), ("down_proj", 7))]
SCHEMES = {
    "gptq": gptq(),
    "gptq-asymmetric": gptq(sym=False, group_size=64),
    "gptq-v2": gptq(sym=False, v2=True),
    "gptq-8": gptq(8, sym=False),
    "gptq-8-channel": gptq(8, -1),
    "gptq-act-order": gptq(desc_act=True, group_size=64),
    "gptq-16": gptq(group_size=16, sym=False),
    "gptq-24": gptq(group_size=24),
    "gptq-mixed": gptq(exceptions=_MIXED),
    "awq": awq(),
    "auto-round-gptq": auto_round("auto_round:auto_gptq", gptq(exceptions=_MIXED), extra_config=_EXCEPTIONS),
    "auto-round-awq": auto_round("auto_round:auto_awq", awq(), sym=False),
    "auto-round-own": auto_round("auto_round", gptq(sym=False, v2=True)),
    "auto-round-early": auto_round(None, gptq(), quant_method="intel/auto-round", backend="auto_round:gptq:exllamav2"),
    "gptq-odd-widths": gptq(3, sym=False, exceptions=_WIDTHS),
    "gptq-odd-widths-symmetric": gptq(3, exceptions=_WIDTHS),
    "packed-3": compressed("pack-quantized", num_bits=3, strategy="group", group_size=32, symmetric=False),
    **{kind: float4(kind) for kind in ("nvfp4", "modelopt", "mxfp4")},
    "mxfp8": compressed("mxfp8-quantized", type="float", num_bits=8, strategy="group", group_size=32),
    "fp8-tensor": fp8(),
    "fp8-channel": fp8(per_channel=True),
    "fp8-128": fp8((128, 128)),
    "fp8-odd-blocks": fp8((24, 40)),
    "packed": compressed("pack-quantized", torch.bfloat16, num_bits=4, strategy="group", group_size=32),
    "packed-asymmetric": compressed("pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=False),
    "packed-8": compressed("pack-quantized", torch.float16, num_bits=8, strategy="channel", symmetric=False),
    "int8": compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "int8-tensor": compressed("int-quantized", num_bits=8, strategy="tensor"),
    "float8": compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
    "float8-blocks": compressed(
        "float-quantized", type="float", num_bits=8, strategy="block", block_structure=[16, 32]
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"qwen2": SIZES, "neox": {"intermediate_size": 160}, "qwen3.5": SIZES | {"linear_key_head_dim": 16}}
    return functools.cache(lambda name: write_tiny(tmp_path_factory.mktemp(name), name, **sizes.get(name, MOE_SIZES)))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *(("qwen2", scheme) for scheme in SCHEMES),
        *(("qwen3-moe", scheme) for scheme in ("gptq-act-order", "gptq-24", "awq", "fp8-128", "packed", "nvfp4")),
        ("neox", "awq"),
        ("qwen3.5", "gptq-act-order"),
    ],
)
def test_weights_and_logprobs_are_the_decoded_models(source, tmp_path, name, scheme):
    quantized, decoded = write_quantized(source(name), tmp_path, *SCHEMES[scheme])
    ours, theirs = loaded_weights(quantized), loaded_weights(decoded)
    assert sum(isinstance(format, Quantized) for format, _ in ours.values()) >= 8
    for weight, (_, values) in theirs.items():
        np.testing.assert_array_equal(ours[weight][1], values, weight)
    check_against_decoded(quantized, decoded)


@pytest.mark.parametrize("exception", [None, {"desc_act": False}, {"bits": 8}], ids=str)
def test_one_expert_that_differs(source, tmp_path, exception):
    scheme = gptq(desc_act=True, exceptions=[("0.mlp.experts.2.up", exception), ("1.mlp.experts.0.down", exception)])
    check_against_decoded(*write_quantized(source("qwen3-moe"), tmp_path, *scheme))


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_experts(source, tmp_path, transposed):
    quantized, decoded = write_quantized(source("qwen3-moe"), tmp_path, *fp8((32, 32)))

    def fuse(tensors):
        for scope in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for fused, parts in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
                for old, new in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                    each = [torch.cat([tensors.pop(f"{scope}.{e}.{part}.{old}") for part in parts]) for e in range(7)]
                    tensors[f"{scope}.{fused}{new}"] = torch.stack([one.T if transposed else one for one in each])

    edit_tensors(quantized, fuse)
    check_against_decoded(quantized, decoded)


def test_compressed_tensors_with_group_indices(source, tmp_path):
    _, as_gptq = gptq(desc_act=True)

    def encode(module, weight):
        parts, decoded = as_gptq(module, weight)
        stored = {
            "weight_packed": parts["qweight"].T,
            "weight_scale": parts["scales"].T,
            "weight_g_idx": parts["g_idx"],
        }
        return stored | {"weight_shape": torch.tensor(weight.shape)}, decoded

    check_against_decoded(*write_quantized(source("qwen2"), tmp_path, SCHEMES["packed"][0], encode))


@pytest.mark.parametrize(("scheme", "limit"), [("gptq", 1), ("gptq-act-order", 1.15), ("awq", 1.1), ("fp8-128", 1.15)])
def test_weights_stay_compressed(tmp_path, scheme, limit):
    source = write_tiny(tmp_path / "wide", "qwen2", hidden_size=384, intermediate_size=1024, head_dim=64)
    quantized, _ = write_quantized(source, tmp_path, *SCHEMES[scheme])
    assert LLM(quantized).stats()["weight_bytes"] <= limit * (quantized / "model.safetensors").stat().st_size


@pytest.fixture
def checkpoint(source, tmp_path):
    return write_quantized(source("qwen2"), tmp_path, *gptq(exceptions=_MIXED))[0]


def test_settings_in_a_file_of_their_own(checkpoint, tmp_path):
    old = copy_checkpoint(checkpoint, tmp_path / "old")
    (old / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_json(old / "config.json", drop=["quantization_config"])
    assert our_logprobs(LLM(old), random_tokens(9)).tolist() == our_logprobs(LLM(checkpoint), random_tokens(9)).tolist()


def test_the_quantization_option(checkpoint, tiny):
    assert LLM(checkpoint, quantization="gptq_marlin").stats()["fingerprint"] == LLM(checkpoint).stats()["fingerprint"]
    before, after = loaded_weights(checkpoint), loaded_weights(checkpoint, quantization="int4")
    assert {(str(before[name][0]), str(format)) for name, (format, _) in after.items()} == {
        *(("int4/32", "int4/32"), ("int8/64", "int8/64")),
        *(("float32", "float32"), ("float32", "int4"), ("float32", "int8")),
    }
    with pytest.raises(OptionError, match=r"'awq'.*is a gptq checkpoint"):
        LLM(checkpoint, quantization="awq")
    with pytest.raises(OptionError, match=r"'fp8'.*not quantised.*headrace quantize"):
        LLM(tiny("qwen2"), quantization="fp8")


def _transforms(location):
    return {"config_groups": {"R1": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


def test_settings_that_change_nothing_are_passed_over(source, tmp_path, caplog):
    config, encode = SCHEMES["packed"]
    config = config | {"transform_config": _transforms("weight_input"), "made_by": "us", "global_compression_ratio": 2}
    quantized, decoded = write_quantized(source("qwen2"), tmp_path, config, encode)
    ours, theirs = (our_logprobs(LLM(one, dtype="float32"), random_tokens(9)) for one in (quantized, decoded))
    np.testing.assert_allclose(ours, theirs, atol=0.001)
    assert "Ignoring 'made_by' in the quantization_config" in caplog.text


def _weights(**settings):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": settings}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"quant_method": "gptq", "bits": 1}, "bits must be 2 or .* 8, but is 1"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "adapter must be absent"),
        ({"bits": 4, "group_size": 64}, "as MLX's files do"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "'auto_round:mlx'"),
        ({"quant_method": "auto-round", "data_type": "int_asym_dq"}, "'int_asym_dq'"),
        ({"quant_method": "auto-round", "spinquant_config": {"r1": True}}, "spinquant_config"),
        ({"quant_method": "auto-round", "extra_config": {"a": {"rotation_config": {"b": 1}}}}, "rotation_config"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "group_size": "x"}, "group_size.*'x'"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "awq", "bits": 8}, "bits must be 4, but is 8"),
        ({"quant_method": "awq"}, "awq module.*do not fit|awq module.*bits to a weight"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8"}, "lacks the tensors"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "'W4A16_AWQ'"),
        ({"quant_method": "compressed-tensors", "format": "lut-b"}, "'lut-b'"),
        ({"quant_method": "compressed-tensors", "transform_config": _transforms("input")}, "transform_config"),
        ({"quant_method": "compressed-tensors", "moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (_weights(num_bits=1), "num_bits.*is 1"),
        (_weights(num_bits=6, type="float"), "float weights must be 4 or 8, but is 6"),
    ],
)
def test_unknown_settings_are_refused_by_name(checkpoint, config, message):
    edit_json(checkpoint / "config.json", quantization_config=config)
    with pytest.raises(ModelError, match=message):
        LLM(checkpoint)


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("scales", None, "lacks its scales"),
        ("scales", lambda scales: scales * torch.nan, "not finite"),
        ("scales", lambda scales: scales[:-1], "do not fit"),
        ("qweight", lambda words: words[:-1], "do not fit"),
        ("qweight", lambda words: words.short(), "do not fit.*int16"),
        ("qzeros", lambda words: words[:, :6], "do not fit"),
        ("qzeros", lambda words: words[:, :3], "1 bits to a weight"),
        ("g_idx", lambda groups: groups + 1, "do not fit"),
        ("g_idx", lambda groups: groups - 1, "do not fit"),
        ("bias", lambda bias: bias + 1, "o_proj.bias.*no place"),
    ],
)
def test_damaged_modules_are_refused(checkpoint, part, damage, message):
    name = f"model.layers.1.self_attn.o_proj.{part}"
    stored = load_file(checkpoint / "model.safetensors")[name].clone()
    edit_tensors(checkpoint, lambda t: t.update({name: damage(stored).contiguous()}) if damage else t.pop(name))
    with pytest.raises(ModelError, match=message):
        LLM(checkpoint)
