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
from support.tensorrt import write_tensorrt

from headrace import LLM, ModelError
from headrace.core.options import EngineOptions
from headrace.loading.match_tensors import bind
from headrace.loading.model import Model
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
    first, fused = load_file(tmp_path / "rank0.safetensors"), "transformer.layers.0.attention.qkv.weight"
    save_file(
        {name: one[: -1 if name == fused else None].clone() for name, one in first.items()},
        tmp_path / "rank0.safetensors",
    )
    with pytest.raises(ModelError, match=f"{fused}' must be"):
        LLM(tmp_path)
    (tmp_path / f"rank{tp * pp - 1}.safetensors").unlink()
    with pytest.raises(ModelError, match=f"no rank{tp * pp - 1}"):
        LLM(tmp_path)
    edit_json(tmp_path / "config.json", quantization={"quant_algo": "NVFP4"})
    with pytest.raises(ModelError, match="NVFP4"):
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
    checkpoint = Checkpoint(name, tensors, model.shape.hidden.size)
    assert bind(model.program, checkpoint, model.family.other_tensor_names).weights == model.program.weights
