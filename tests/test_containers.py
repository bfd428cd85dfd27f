"""PyTorch files, models in memory, TensorRT-LLM checkpoints, and the published configs."""

import json
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import copy_checkpoint, edit_json, write_tiny
from support.scoring import complete, our_logprobs, random_tokens

from headrace import LLM, ModelError
from headrace.core.options import EngineOptions
from headrace.engine.binding import bind
from headrace.engine.model import Model
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.tensor import Tensor

TOKENS = random_tokens(40)


def assert_same_bits(llm, folder):
    assert our_logprobs(llm, TOKENS).tolist() == our_logprobs(LLM(folder), TOKENS).tolist()


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files(tmp_path, zipped, monkeypatch):
    original = write_tiny(tmp_path / "a", "qwen2-moe", dtype=torch.bfloat16)
    folder = copy_checkpoint(original, tmp_path / "b")
    torch.save(
        load_file(original / "model.safetensors"), folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    assert_same_bits(LLM(folder, load_format="pt"), original)
    (folder / "model.safetensors").unlink()
    assert_same_bits(LLM(folder), original)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match="pip install torch"):
        LLM(folder)


def test_a_pickle_of_more_than_tensors_is_not_run(qwen_copy):
    class Marker:
        def __reduce__(self):
            return open, (str(qwen_copy / "ran"), "w")

    torch.save({"a": Marker()}, qwen_copy / "pytorch_model.bin")
    with pytest.raises(ModelError, match="more than tensors"):
        LLM(qwen_copy, load_format="pt")
    assert not (qwen_copy / "ran").exists()


@pytest.mark.parametrize("name", ["qwen2", "neox", "qwen3-next"])
def test_a_model_in_memory(tiny, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name))
    assert_same_bits(LLM(model), tiny(name))
    expected = complete(LLM(tiny(name)), "Hi")
    assert complete(LLM(model), "Hi") == expected
    assert (
        complete(LLM(model, tokenizer=transformers.PreTrainedTokenizerFast.from_pretrained(tiny(name))), "Hi")
        == expected
    )


def tensorrt_layer(w, rank, tp, ep):
    """One rank's share of a layer. `w` maps the original names, less their scope, to tensors."""

    def share(name, axis=0):
        return w[name].chunk(tp, axis)[rank]

    def experts(name, axis):
        stacked = torch.stack([w[f"mlp.experts.{index}.{name}_proj.weight"] for index in range(4)])
        return stacked.chunk(ep)[rank % ep].chunk(tp // ep, axis)[rank // ep]

    copied = {
        "input_layernorm": "input_layernorm",
        "post_layernorm": "post_attention_layernorm",
        "mlp.router": "mlp.gate",
    }
    copied |= {f"attention.{x}_layernorm": f"self_attn.{x}_norm" for x in "qk"} | {
        "mlp.shared_expert_gate": "mlp.shared_expert_gate"
    }
    out = {f"{new}.weight": w[f"{old}.weight"] for new, old in copied.items() if f"{old}.weight" in w}
    out["attention.dense.weight"] = share("self_attn.o_proj.weight", 1)
    for kind in (kind for kind in ("weight", "bias") if f"self_attn.q_proj.{kind}" in w):
        kv = [w[f"self_attn.{x}_proj.{kind}"].chunk(min(tp, 2))[rank * min(tp, 2) // tp] for x in "kv"]
        out[f"attention.qkv.{kind}"] = torch.cat([share(f"self_attn.q_proj.{kind}"), *kv])
    if "mlp.gate.weight" not in w:
        dense = {
            "fc": share("mlp.gate_proj.weight"),
            "gate": share("mlp.up_proj.weight"),
            "proj": share("mlp.down_proj.weight", 1),
        }
        return out | {f"mlp.{name}.weight": tensor for name, tensor in dense.items()}
    return out | {
        "mlp.fc.weight": torch.cat([experts("up", 1), experts("gate", 1)], 1),
        "mlp.proj.weight": experts("down", 2),
        "mlp.shared_expert.fc.weight": torch.cat([share(f"mlp.shared_expert.{x}_proj.weight") for x in ("up", "gate")]),
        "mlp.shared_expert.proj.weight": share("mlp.shared_expert.down_proj.weight", 1),
    }


def write_tensorrt(original, folder, tp, pp, ep):
    w, config = load_file(original / "model.safetensors"), json.loads((original / "config.json").read_text())
    table = w["model.embed_tokens.weight"]
    head = torch.nn.functional.pad(w.get("lm_head.weight", table), (0, 0, 0, -len(table) % tp))
    for stage, layers in enumerate(torch.arange(3).tensor_split(pp)):
        for rank in range(tp):
            tensors = (
                {"transformer.vocab_embedding.weight": table.chunk(tp, 1)[rank] if pp > 1 else table}
                if stage == 0
                else {}
            )
            if stage == pp - 1:
                tensors |= {"transformer.ln_f.weight": w["model.norm.weight"], "lm_head.weight": head.chunk(tp)[rank]}
            for local, index in enumerate(layers.tolist()):
                own = {
                    name.split(".", 3)[3]: tensor
                    for name, tensor in w.items()
                    if name.startswith(f"model.layers.{index}.")
                }
                tensors |= {
                    f"transformer.layers.{local}.{name}": t for name, t in tensorrt_layer(own, rank, tp, ep).items()
                }
            save_file(
                {name: t.clone().contiguous() for name, t in tensors.items()},
                folder / f"rank{stage * tp + rank}.safetensors",
            )
    same = [
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    ]
    edit_json(
        folder / "config.json",
        **{name: config.get(name) for name in (*same, "max_position_embeddings", "moe_intermediate_size")},
        architecture=config["architectures"][0],
        hidden_act="swiglu" if "num_experts" in config else "silu",
        qwen_type=config["model_type"],
        head_size=config.get("head_dim", 18),
        norm_epsilon=config["rms_norm_eps"],
        rotary_base=config["rope_parameters"]["rope_theta"],
        moe={"num_experts": 4 * ("num_experts" in config), "top_k": 3, "normalization_mode": 0},
        moe_shared_expert_intermediate_size=48,
        mapping={"world_size": tp * pp, "tp_size": tp, "pp_size": pp},
        quantization={"quant_algo": None},
    )


@pytest.mark.parametrize(("tp", "pp", "ep"), [(1, 1, 1), (2, 2, 1), (4, 3, 2)])
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen2-moe"])
def test_tensorrt_checkpoints(tmp_path, name, tp, pp, ep):
    sparse = {
        "num_experts": 4,
        "shared_expert_intermediate_size": 48,
        "mlp_only_layers": [],
        "use_sliding_window": False,
    }
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
    original = write_tiny(tmp_path / "original", name, **sizes, **(sparse if "moe" in name else {}))
    write_tensorrt(original, tmp_path, tp, pp, ep)
    llm = LLM(tmp_path, tokenizer=original)
    assert_same_bits(llm, original)
    assert complete(llm, "Hi").text == complete(LLM(original), "Hi").text
    (tmp_path / f"rank{tp * pp - 1}.safetensors").unlink()
    with pytest.raises(ModelError, match=f"no rank{tp * pp - 1}"):
        LLM(tmp_path)
    edit_json(tmp_path / "config.json", quantization={"quant_algo": "W4A16"})
    with pytest.raises(ModelError, match="W4A16"):
        LLM(tmp_path)


def test_every_published_config_builds_its_program(published):
    configs = sorted(published.glob("configs/*/config.json"))
    assert configs
    for path in configs:
        model = Model(EngineOptions(model=str(path.parent)))
        embeds = "gte" in path.parent.name
        assert model.program.output.width == (model.shape.hidden if embeds else model.shape.vocab).size


@pytest.mark.parametrize("name", ["Qwen-7B-Chat-Int4", "Qwen2-Audio-7B-Instruct"])
def test_published_indexes_leave_no_name_unclaimed(published, name):
    folder = published / "configs" / name
    names = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])
    gptq = r"\.(qzeros|scales|g_idx)$|(c_proj|w1|w2)\.bias$"  # with the biases that its layers add
    names = {stored.replace(".qweight", ".weight") for stored in names if not re.search(gptq, stored)}
    model = Model(EngineOptions(model=str(folder)))
    shapes = {weight.name: weight.stored_shape for weight in model.program.weights}
    tensors = {n: Tensor("float16", shapes.get(n.removeprefix("language_model."), ()), None) for n in names}
    assert bind(model.program, Checkpoint(name, tensors, model.shape.hidden.size)).weights == model.program.weights
