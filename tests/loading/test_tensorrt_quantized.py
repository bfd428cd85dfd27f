"""TensorRT-LLM's quantised checkpoints, against unquantised ones of the same values."""

import functools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tensorrt_quantized as writers
from support.adapters import write_adapter
from support.checkpoints import edit_json, write_tiny
from support.scoring import our_logprobs, random_tokens
from support.tensorrt import write_tensorrt

from headrace import LLM, ModelError
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.loading.prepare import prepare
from headrace.program import ops
from headrace.weights.quantized.cutlass import LAYOUTS, PackedMatrix
from headrace.weights.tensor import Tensor

TOKENS = random_tokens(24)
SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SPARSE = {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
SPARSE |= {"mlp_only_layers": [], "use_sliding_window": False}
DENSE_CASES = {
    "int8 sm80": ("W8A16", writers.weight_only(8, "sm80"), 1),
    "int8 sm90": ("W8A16", writers.weight_only(8, "sm90"), 2),
    "int4 sm80": ("W4A16", writers.weight_only(4, "sm80"), 2),
    "int4 sm100": ("W4A16", writers.weight_only(4, "sm100"), 4),
    "no plug-in": ("W8A16", writers.without_plugin, 2),
    "gptq": ("W4A16_GPTQ", writers.gptq(4, 128, "sm90"), 1),
    "gptq zero points": ("W4A16_GPTQ", writers.gptq(4, 128, "sm80", zero_points=True), 2),
    "gptq int8": ("W8A16_GPTQ", writers.gptq(8, 128, "sm80", zero_points=True), 2),
    "awq": ("W4A16_AWQ", writers.awq, 4),
    "smooth": ("W8A8_SQ_PER_CHANNEL", writers.smooth_quant, 2),
    "smooth by token": ("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", writers.smooth_quant_plugin(static=False), 4),
    "smooth static": ("W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN", writers.smooth_quant_plugin(static=True), 2),
    "fp8": ("FP8", writers.float8(), 4),
    "fp8 as bytes": ("FP8_PER_CHANNEL_PER_TOKEN", writers.float8(by_channel=True, dtype=torch.int8), 1),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def write(name):
        return write_tiny(tmp_path_factory.mktemp(name), name, **SIZES, **SPARSE if "moe" in name else {})

    return functools.cache(write)


def written(tmp_path, original, algorithm, write, tp, pp=1, ep=1, **settings):
    folder, twin = tmp_path / "quantised", tmp_path / "twin"
    folder.mkdir()
    write_tensorrt(original, folder, tp, pp, ep)
    writers.quantize_tensorrt(folder, twin, algorithm, write, **settings)
    return folder, twin


def logprobs(folder, lora_request=None, **options):
    with LLM(folder, num_threads=1, enable_lora=bool(lora_request), **{"dtype": "float32"} | options) as llm:
        return our_logprobs(llm, TOKENS, lora_request=lora_request)


def edit_rank(path, change):
    tensors = load_file(path)
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize("case", DENSE_CASES)
def test_each_format_gives_its_values(tmp_path, original, case):
    folder, twin = written(tmp_path, original("qwen2"), *DENSE_CASES[case], pp=2)
    expected = logprobs(twin)
    assert abs(logprobs(folder) - expected).max() < 1e-4
    if case in ("int8 sm90", "gptq zero points", "awq"):  # with rounded activations, as `-q int8` has too
        drift = abs(logprobs(folder, dtype="auto") - expected).mean()
        assert drift < 2 * abs(logprobs(twin, dtype="auto", quantization="int8") - expected).mean()


@pytest.mark.parametrize(
    ("case", "tp", "ep"), [("int4 sm100", 2, 1), ("int8 sm90", 2, 2), ("awq", 2, 1), ("fp8", 4, 2)]
)
def test_experts(tmp_path, original, case, tp, ep):
    folder, twin = written(tmp_path, original("qwen2-moe"), *DENSE_CASES[case][:2], tp, ep=ep)
    assert abs(logprobs(folder) - logprobs(twin)).max() < 1e-4


@pytest.mark.parametrize("name", ["qwen3", "qwen2-moe"])
def test_input_scales_leave_adapters_and_splits_as_they_are(tmp_path, original, name):
    folder, twin = written(tmp_path, original(name), "W4A16_AWQ", writers.awq, 2)
    experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]} if "moe" in name else {}
    adapter, _ = write_adapter(original(name), tmp_path / "adapter", target_modules=["q_proj", "o_proj"], **experts)
    adapted = logprobs(folder, adapter)
    assert abs(adapted - logprobs(twin, adapter)).max() < 1e-4
    assert adapted.tolist() == logprobs(folder, adapter, tensor_parallel_size=2).tolist()
    program, _ = prepare(Model(EngineOptions(model=str(folder))))
    inputs = {op.weight.name.split(".")[-2]: op.x for op in program.ops if isinstance(op, ops.Linear)}
    assert inputs["q_proj"] == inputs["k_proj"] == inputs["v_proj"]


def test_a_quantised_head_and_embedding(tmp_path, original):
    folder, twin = written(tmp_path, original("qwen3"), "W8A8_SQ_PER_CHANNEL", writers.smooth_quant, 2, 2, head=True)
    name = "transformer.vocab_embedding"
    for rank in ("rank0.safetensors", "rank1.safetensors"):  # which each have half of every row
        parts, values = writers.smooth_quant_plugin(static=False)(load_file(twin / rank)[f"{name}.weight"], "", 0)
        stored = {f"{name}.weight": parts["weight"], f"{name}.per_token_scale": parts["per_channel_scale"][0]}
        edit_rank(folder / rank, lambda tensors, stored=stored: tensors.update(stored))
        edit_rank(twin / rank, lambda tensors, values=values: tensors.update({f"{name}.weight": values}))
    assert abs(logprobs(folder) - logprobs(twin)).max() < 1e-4


def test_a_padded_mlp(tmp_path, original):
    folder, twin = written(tmp_path, original("qwen2"), *DENSE_CASES["gptq zero points"], group_size=128)
    edit_rank(twin / "rank1.safetensors", lambda own: [own[name][72:].zero_() for name in own if "mlp.gate" in name])
    edit_json(folder / "config.json", intermediate_size=200)
    assert abs(logprobs(folder) - logprobs(twin)).max() < 1e-4
    edit_json(folder / "config.json", intermediate_size=100, quantization={"quant_algo": "W4A16_GPTQ"})
    with pytest.raises(ModelError, match="implies"):
        LLM(folder)


def test_a_layout_that_the_values_do_not_show_must_be_named(tmp_path, original):
    folder, twin = written(tmp_path, original("qwen2"), "W4A16_GPTQ", writers.gptq(4, 64, "sm90"), 1)
    with pytest.raises(ModelError, match="weight_layout"):
        LLM(folder)
    assert abs(logprobs(folder, hf_overrides={"weight_layout": "sm90"}) - logprobs(twin)).max() < 1e-4


@pytest.mark.parametrize(("algorithm", "cache", "number"), [("INT8", "int8", "int8"), ("FP8", "fp8", "float8")])
def test_cache_scales(tmp_path, original, algorithm, cache, number):
    folder, _ = written(tmp_path, original("qwen3"), *DENSE_CASES["fp8"][:2], 2, kv_cache_quant_algo=algorithm)
    for rank in range(2):
        scales = {"0.attention.kv": 0.25 + rank, "1.attention.k": 0.5, "1.attention.v": 2.0 - rank}
        named = {f"transformer.layers.{key}_cache_scaling_factor": torch.tensor([one]) for key, one in scales.items()}
        named["transformer.layers.0.attention.kv_cache_rcp_scaling_factor"] = torch.ones(1)
        edit_rank(folder / f"rank{rank}.safetensors", lambda tensors, named=named: tensors.update(named))
    program, _ = prepare(Model(EngineOptions(model=str(folder), kv_cache_dtype=cache)))
    formats = [
        (op.values.number, op.keys.scale, op.values.scale) for op in program.ops if isinstance(op, ops.Attention)
    ]
    assert formats == [(number, 1.25, 1.25), (number, 0.5, 2.0), (number, 0.0, 0.0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own, scope: own.update({f"{scope}.zero": own[f"{scope}.zero"] + 0.001}), "no zero points"),
        (lambda own, scope: own.update({f"{scope}.alpha": torch.ones(1)}), "alpha"),
        (lambda own, scope: own.update({f"{scope}.smoother": torch.ones(1, 5)}), "do not fit"),
        (lambda own, scope: own.pop(f"{scope}.weights_scaling_factor"), "do not fit"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, original, change, message):
    folder, _ = written(tmp_path, original("qwen2"), *DENSE_CASES["gptq"])
    edit_rank(folder / "rank0.safetensors", lambda tensors: change(tensors, "transformer.layers.1.mlp.proj"))
    with pytest.raises(ModelError, match=message):
        LLM(folder)


@pytest.mark.parametrize(("case", "part"), [("gptq zero points", "zero"), ("awq", "prequant_scaling_factor")])
def test_a_part_that_one_rank_lacks_is_refused(tmp_path, original, case, part):
    folder, _ = written(tmp_path, original("qwen2"), *DENSE_CASES[case])
    edit_rank(folder / "rank1.safetensors", lambda tensors: tensors.pop(f"transformer.layers.1.mlp.proj.{part}"))
    with pytest.raises(ModelError, match="number of rank files"):
        LLM(folder)


def test_the_layout_s_shuffle_is_undone_for_any_run_of_rows():
    for bits in (4, 8):
        levels = np.random.default_rng(bits).integers(0, 1 << bits, (24, 192))
        for layout in LAYOUTS:
            stored = writers.cutlass(torch.tensor(levels - (1 << bits - 1)), bits, layout).numpy()
            tensor = Tensor("int8", stored.shape, lambda first, count, stored=stored: stored[first : first + count])
            for first, count in ((0, 24), (5, 1), (3, 14), (23, 1)):
                found = PackedMatrix(tensor, bits, 24, 192).levels(first, count, layout)
                assert found.tolist() == levels[first : first + count].tolist()
