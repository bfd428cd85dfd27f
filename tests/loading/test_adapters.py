"""Adapters against PEFT, and the same bits among other adapters and on any split."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import ATTENTION, MLP, peft_logprobs, write_adapter
from support.checkpoints import SMOL, edit_json, write_tiny
from support.first_qwen import TWIN, write_first_qwen
from support.models import loader
from support.scoring import PROSE, our_logprobs, random_tokens

from headrace import LLM, RequestError, SamplingParams

TOKENS = random_tokens(70)
EXACT = {"enable_lora": True, "dtype": "float32", "max_num_batched_tokens": 48}
EXPERTS = {"target_modules": [*ATTENTION, *MLP, "gate", "shared_expert_gate"]}
PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 16, "down_proj": 1},
    "alpha_pattern": {r".*\.0\.mlp\.up_proj": 3, "q_proj.weight": 64},
}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}


def check(llm, request, model, tokens=TOKENS):
    ours = our_logprobs(llm, tokens, lora_request=request)
    np.testing.assert_allclose(ours, peft_logprobs(model, tokens), atol=0.001)
    assert abs(ours - our_logprobs(llm, tokens)).mean() > 0.02


@pytest.mark.parametrize("backend", ["cpu", "reference", "torch"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {}),
        ("qwen2", {"target_modules": ["k_proj"], "layers_to_transform": [1], "lora_alpha": 32}),
        ("qwen2", {"use_rslora": True, "lora_alpha": 5, **PATTERNS}),
        ("qwen2", ENDS),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama-biased", {"target_modules": ["q_proj"], "modules_to_save": ["up_proj"]}),
        ("neox", {}),
        ("neox", {"target_modules": ["embed_in", "lm_head"]}),
        ("qwen2-moe", EXPERTS),
        ("qwen3-moe", {"target_modules": ["down_proj"], "r": 16}),
        ("qwen3-moe", {"target_modules": ["gate"], "alpha_pattern": {"0.mlp.gate.weight": 30, "1.mlp.gate": 1}}),
        ("qwen3-next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}),
        ("qwen3.5", {}),
        ("qwen2", {"virtual_tokens": 19}),
        ("neox", {"virtual_tokens": 1, "size": 5}),
        ("qwen2-moe", {"virtual_tokens": 50}),
    ],
)
def test_against_peft(tiny, tmp_path, name, settings, backend):
    check(LLM(tiny(name), backend=backend, **EXACT), *write_adapter(tiny(name), tmp_path, **settings))


@pytest.mark.parametrize("settings", [{"size": 0.15, "r": 16}, {"virtual_tokens": 8}])
def test_real_weights(real, tmp_path, settings):
    llm = LLM(real(SMOL), **EXACT)
    check(llm, *write_adapter(real(SMOL), tmp_path, **settings), llm.get_tokenizer().encode(PROSE))


def edit_adapter(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}
    save_file(
        {name: tensor.contiguous() for name, tensor in edit(tensors).items()}, folder / "adapter_model.safetensors"
    )


def test_experts_as_modules_of_their_own(tiny, tmp_path):
    """As they were saved before transformers fused them."""
    request, model = write_adapter(tiny("qwen3-moe"), tmp_path, target_modules=MLP)

    def unfuse(tensors):
        for name, tensor in tensors.items():
            scope, part = name.split(".experts.")
            modules, half = ["gate_proj", "up_proj"] if "base_layer" in part else ["down_proj"], part[-8]
            each = (
                tensor.reshape(7, -1, tensor.shape[1])
                if half == "A"
                else tensor.reshape(len(tensor), -1, 7).permute(2, 0, 1)
            )
            for expert, matrix in enumerate(each):
                rows = [matrix] * len(modules) if half == "A" else matrix.chunk(len(modules))
                for module, own in zip(modules, rows, strict=True):
                    yield f"{scope}.experts.{expert}.{module}.lora_{half}.weight", own.clone()

    edit_adapter(tmp_path, lambda tensors: dict(unfuse(tensors)))
    edit_json(
        tmp_path / "adapter_config.json", rank_pattern={"(gate|up)_proj": 8}, alpha_pattern={"(gate|up)_proj": 16}
    )
    check(LLM(tiny("qwen3-moe"), **EXACT), request, model)


def test_fused_experts_with_inputs_and_outputs_swapped(tiny, tmp_path):
    request, model = write_adapter(tiny("qwen3-moe"), tmp_path, target_modules=MLP)

    def other_half(name, tensors):
        if "lora_A" in name:
            b = tensors[name.replace("lora_A", "lora_B")]
            return b.reshape(len(b), -1, 7).permute(2, 1, 0).flatten(0, 1)
        a = tensors[name.replace("lora_B", "lora_A")]
        return a.reshape(7, -1, a.shape[1]).permute(2, 1, 0).flatten(1)

    edit_adapter(tmp_path, lambda tensors: {name: other_half(name, tensors) for name in tensors})
    check(LLM(tiny("qwen3-moe"), **EXACT), request, model)


def test_the_first_qwens_fused_projection(tiny, tmp_path):
    """Against the Qwen2 model with the same weights, whose three projections get the parts of B."""
    source = write_tiny(tmp_path / "qwen2", "qwen2", **TWIN)
    request, model = write_adapter(source, tmp_path / "adapter", target_modules=[*ATTENTION, *MLP])
    for layer in model.base_model.model.model.layers:
        for other in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            other.lora_A["default"].weight.data.copy_(layer.self_attn.q_proj.lora_A["default"].weight)
    names = {"self_attn.o_proj": "attn.c_proj", "gate_proj": "w2", "up_proj": "w1", "down_proj": "c_proj"}
    names |= {"self_attn.q_proj": "attn.c_attn", "model.layers": "transformer.h"}

    def convert(tensors):
        for name, tensor in tensors.items():
            if "q_proj.lora_B" in name:
                tensor = torch.cat([tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
            if "k_proj" not in name and "v_proj" not in name:
                for old, new in names.items():
                    name = name.replace(old, new)
                yield name, tensor

    edit_adapter(tmp_path / "adapter", lambda tensors: dict(convert(tensors)))
    check(LLM(write_first_qwen(source, tmp_path), **EXACT), request, model, TOKENS[:64])  # its trained length


def test_a_changed_copy_of_a_tied_embedding_changes_the_head(tiny, tmp_path):
    request, model = write_adapter(tiny("qwen2"), tmp_path, target_modules=["embed_tokens"])
    model.get_input_embeddings().base_layer.weight.data[300:] += 0.2
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    check(LLM(tiny("qwen2"), **EXACT), request, model)


@pytest.mark.parametrize("settings", [{}, {"virtual_tokens": 3}])
@pytest.mark.parametrize("base", ["SequenceClassification", "CausalLM"])
def test_classifiers(tmp_path, base, settings):
    folder = write_tiny(tmp_path / "base", "qwen3", kind=base, num_labels=3)
    request, model = write_adapter(
        folder, tmp_path / "a", kind="SequenceClassification", task_type="SEQ_CLS", **settings
    )
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 3}
    llm = LLM(folder, hf_overrides=overrides, **EXACT)
    (result,) = llm.classify(TOKENS, lora_request=request, use_tqdm=False)
    expected = model(input_ids=torch.tensor([TOKENS])).logits[0].softmax(-1).tolist()
    assert (result.prompt_token_ids, result.outputs.probs) == (TOKENS, pytest.approx(expected, abs=1e-4))
    if base == "CausalLM":
        with pytest.raises(RequestError, match="no classification head"):
            llm.classify(TOKENS)


def test_embeddings_with_an_adapter_that_was_trained_without_the_head(tiny, tmp_path):
    request, model = write_adapter(tiny("qwen3"), tmp_path, kind="")
    llm = LLM(tiny("qwen3"), runner="pooling", **EXACT)
    adapted, plain = llm.embed([TOKENS] * 2, lora_request=[request, None], use_tqdm=False)
    expected = torch.nn.functional.normalize(model(input_ids=torch.tensor([TOKENS]))[0][0, -1], dim=0).tolist()
    assert adapted.outputs.embedding == pytest.approx(expected, abs=1e-4) != plain.outputs.embedding


@pytest.mark.parametrize(
    ("name", "settings"), [("qwen2", ENDS | {"target_modules": "all-linear"}), ("qwen2-moe", EXPERTS), ("neox", {})]
)
def test_int4s_rescaled_channels(tiny, tmp_path, name, settings):
    """An adapter that outweighs its base shows any channel whose factor it has missed."""
    request, model = write_adapter(tiny(name), tmp_path, size=1, **settings)
    llm = LLM(tiny(name), quantization="int4", **EXACT)
    merged = LLM(model.merge_and_unload(), dtype="float32")
    engine = llm._engine.client.core
    load = engine.scheduler.cache.adapters._load
    assert load._scaling.factors
    errors = [abs(our_logprobs(llm, TOKENS, lora_request=request) - our_logprobs(merged, TOKENS)).mean()]
    load._scaling = type(load._scaling)({})
    engine = llm._engine.client.core
    engine.scheduler.restart()
    errors.append(abs(our_logprobs(llm, TOKENS, lora_request=request) - our_logprobs(merged, TOKENS)).mean())
    assert errors[0] < 0.8 * errors[1], errors


@pytest.mark.parametrize(
    ("name", "format", "layout"),
    [
        ("qwen2", None, {"tensor_parallel_size": 3}),
        ("qwen2", "int4", {"tensor_parallel_size": 3, "pipeline_parallel_size": 2}),
        ("qwen2", "gptq", {"tensor_parallel_size": 3}),
        ("qwen2", "gguf", {"context_parallel_size": 2, "tensor_parallel_size": 2}),
        ("neox", "int8", {"tensor_parallel_size": 3}),
        ("qwen2-moe", "int4", {"tensor_parallel_size": 3}),
        ("qwen2-moe", None, {"tensor_parallel_size": 2, "enable_expert_parallel": True, "context_parallel_size": 2}),
        ("qwen3.5", None, {"tensor_parallel_size": 3}),
        ("qwen2", "int8", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
    ],
)
def test_the_same_bits_alone_among_others_and_split(tmp_path, name, format, layout):
    load = loader(tmp_path, name, format)
    ends = {"target_modules": ["embed_in" if name == "neox" else "embed_tokens", "lm_head"]}
    kinds = [
        EXPERTS if "moe" in name else {},
        {"r": 16},
        ends,
        {"modules_to_save": ["lm_head"]},
        {"virtual_tokens": 20},
    ]
    requests = [
        None,
        *(write_adapter(tmp_path / "a", tmp_path / f"{i}", seed=i, **one)[0] for i, one in enumerate(kinds)),
    ]
    sampled = SamplingParams(seed=1, max_tokens=14, logprobs=2, prompt_logprobs=0, ignore_eos=True, frequency_penalty=1)
    greedy = SamplingParams(temperature=0, max_tokens=14, ignore_eos=True, logit_bias={7: 3})
    jobs = [(request, params) for params in (sampled, greedy) for request in requests]

    def run(llm, jobs):
        adapters, params = zip(*jobs, strict=True)
        results = llm.generate([TOKENS[:40]] * len(jobs), params, lora_request=adapters, use_tqdm=False)
        return [(result.prompt_logprobs, result.outputs) for result in results]

    solo = load(enable_lora=True, max_loras=1, enable_prefix_caching=False, enable_head_screening=False, num_threads=1)
    alone = [run(solo, [job])[0] for job in jobs]
    assert len({repr(one) for one in alone[: len(requests)]}) == len(requests)
    assert run(load(), jobs[:1]) == alone[:1]
    assert run(load(enable_lora=True, num_threads=3), jobs) == alone
    with load(enable_lora=True, max_loras=2, max_num_batched_tokens=37, kv_cache_tokens=192, **layout) as llm:
        assert run(llm, jobs) == alone
