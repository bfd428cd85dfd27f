"""A load reads one version of a model, and a loaded model no longer needs its files."""

import json
import os
import shutil

import numpy as np
import pytest
from support import pinned, seeded
from support.hub import Hub, point_at
from support.servers import Server

from headrace import LLM, GenerationError, LoRARequest, ModelError, SamplingParams
from headrace.backends.cpu import packing
from headrace.engine import build
from headrace.loading.model import Model
from headrace.quantizer import run as quantizer
from headrace.quantizer.options import QuantizeOptions
from headrace.weights.files import ModelFiles

CONFIG = pinned.QWEN2
WEIGHTS = "model.safetensors"
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=1)


@pytest.fixture
def models(tmp_path):
    """Two models whose files have the same sizes."""
    for name, sign in (("a", 1), ("b", -1)):
        tensors = {key: (sign * one).astype(one.dtype) for key, one in seeded.tensors_of(CONFIG).items()}
        seeded.write_tokenizer(seeded.write_checkpoint(tmp_path / name, CONFIG, tensors))
    return tmp_path / "a", tmp_path / "b"


def output(llm, adapter=None):
    request = adapter and LoRARequest(adapter.name, 1, str(adapter))
    (completion,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, GREEDY, lora_request=request)[0].outputs
    return completion.token_ids, completion.cumulative_logprob


def load(model, **options):
    return LLM(model, kv_cache_tokens=256, num_threads=1, **options)


def before_first_call(monkeypatch, owner, name, action):
    original, pending = getattr(owner, name), [action]

    def wrapper(*arguments, **keywords):
        while pending:
            pending.pop()()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, wrapper)


def repoint(link, target):
    link.unlink()
    link.symlink_to(target)


def replace_file(old, new):
    os.replace(shutil.copy2(new, f"{old}.new"), old)


def overwrite_file(old, new):
    """In place, and with its old times."""
    state = old.stat()
    with old.open("r+b") as file:
        file.write(new.read_bytes())
    os.utime(old, ns=(state.st_atime_ns, state.st_mtime_ns))


def truncate_file(old, _):
    os.truncate(old, 100)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_link_that_is_repointed_during_a_load_gives_the_first_model(models, tmp_path, monkeypatch, quantization):
    (link := tmp_path / "current").symlink_to(models[0])
    expected = [output(load(model, quantization=quantization, weight_cache_gb=0)) for model in models]
    options = {"quantization": quantization, "weight_cache_dir": tmp_path / "packed"}
    before_first_call(monkeypatch, packing, "_new_matrix", lambda: repoint(link, models[1]))
    assert [output(load(model, **options)) for model in (link, *models)] == [expected[0], *expected]
    assert expected[0] != expected[1]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("change", [replace_file, overwrite_file, truncate_file])
def test_a_file_that_changes_during_a_load_is_an_error_and_poisons_no_cache(
    models, tmp_path, monkeypatch, quantization, change
):
    untouched = shutil.copytree(models[0], tmp_path / "untouched")
    options = {"quantization": quantization, "weight_cache_dir": tmp_path / "packed"}
    before_first_call(monkeypatch, packing, "_new_matrix", lambda: change(models[0] / WEIGHTS, models[1] / WEIGHTS))
    with pytest.raises(ModelError, match=f"{WEIGHTS} changed while it was being read"):
        load(models[0], **options)
    assert output(load(untouched, **options)) == output(load(untouched, quantization=quantization, weight_cache_gb=0))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json"])
def test_a_small_file_that_changes_or_appears_during_a_load_is_an_error(models, monkeypatch, name):
    def change():
        path = models[0] / name
        path.write_text(path.read_text() + " " if path.exists() else "{}")

    before_first_call(monkeypatch, build, "fingerprint", change)
    with pytest.raises(ModelError, match=f"{name} changed while"):
        load(models[0])


def test_a_link_to_a_gguf_file_that_is_repointed_is_an_error(tmp_path, monkeypatch):
    first, second = (seeded.write_gguf(tmp_path, pinned.LLAMA | seeded.WIDE, "Q4_K"), tmp_path / "second")
    shutil.copy(first, second)
    (link := tmp_path / "current.gguf").symlink_to(first)
    before_first_call(monkeypatch, packing, "_new_matrix", lambda: repoint(link, second))
    with pytest.raises(ModelError, match=r"current\.gguf changed while"):
        load(link)


def test_a_mapped_pytorch_file_that_shrinks_is_an_error(models, monkeypatch):
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(models[0] / WEIGHTS), path := models[0] / "pytorch_model.bin")
    before_first_call(monkeypatch, packing, "_new_matrix", lambda: truncate_file(path, None))
    with pytest.raises(ModelError, match=r"pytorch_model\.bin changed while"):
        load(models[0], load_format="pt")


def test_a_rank_refuses_a_copy_that_differs_in_one_byte(models, tmp_path, monkeypatch):
    other = shutil.copytree(models[0], tmp_path / "other")
    data = bytearray((other / WEIGHTS).read_bytes())
    data[len(data) // 2] ^= 1
    (other / WEIGHTS).write_bytes(data)
    (link := tmp_path / "current").symlink_to(models[0])
    before_first_call(monkeypatch, build, "source_opener", lambda: repoint(link, other))
    with pytest.raises(ModelError, match="Its copy of the model differs"):
        load(link, tensor_parallel_size=2)


def test_a_hub_model_s_files_are_of_one_commit(models, tmp_path, monkeypatch):
    with Hub(models[0]) as hub:
        point_at(monkeypatch, hub.url)
        files = ModelFiles("owner/name", download_dir=str(tmp_path / "hub"))
        files.require("config.json")
        files.require(WEIGHTS)
        assert {path for path in hub.requests if WEIGHTS in path} == {f"/owner/name/resolve/{hub.commit}/{WEIGHTS}"}


def test_quantize_reads_one_version(models, tmp_path, monkeypatch):
    def quantize(model, out):
        quantizer.quantize(str(model), str(tmp_path / out), QuantizeOptions(method="rtn"))
        return (tmp_path / out / WEIGHTS).read_bytes()

    (link := tmp_path / "current").symlink_to(models[0])
    expected = quantize(link, "expected")
    before_first_call(monkeypatch, quantizer.Output, "add", lambda: repoint(link, models[1]))
    assert quantize(link, "repointed") == expected
    before_first_call(monkeypatch, quantizer.Output, "add", lambda: replace_file(*(one / WEIGHTS for one in models)))
    with pytest.raises(ModelError, match="changed while"):
        quantize(models[0], "replaced")
    before_first_call(monkeypatch, Model, "open_checkpoint", lambda: (models[1] / "config.json").write_text("{}"))
    with pytest.raises(ModelError, match="changed while"):
        quantize(models[1], "replaced")
    assert not list(tmp_path.glob("*replaced*"))


@pytest.mark.parametrize(
    "options", [{}, {"tensor_parallel_size": 2}, {"backend": "reference"}], ids=["cpu", "split", "reference"]
)
def test_a_loaded_model_needs_its_weights_no_more(models, options):
    """Not even to make the head's screen, which waits for the first step."""
    with load(models[0], **options) as llm, load(models[0]) as other:
        expected = output(other if not options.get("backend") else load(models[0], **options))
        overwrite_file(models[0] / WEIGHTS, models[1] / WEIGHTS)
        assert output(llm) == expected
        truncate_file(models[0] / WEIGHTS, None)
        assert output(llm) == expected


def with_saved_base(folder, module, tensors):
    """An adapter that holds an unchanged copy of a module's weight, as PEFT saves one."""
    from safetensors.numpy import save_file

    base = tensors[f"{module}.weight"].astype(np.float32)
    down, up = (seeded.tensor("any.weight", shape).astype(np.float32) for shape in ((2, base.shape[1]), (len(base), 2)))
    parts = {"base_layer": base, "lora_A": down, "lora_B": up}
    folder.mkdir()
    save_file(
        {f"base_model.model.{module}.{part}.weight": one for part, one in parts.items()},
        folder / "adapter_model.safetensors",
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [module]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_an_adapter_s_copy_of_a_weight_is_never_compared_with_another_model_s(tmp_path):
    config = CONFIG | {"tie_word_embeddings": False}
    tensors = seeded.tensors_of(config)
    model = seeded.write_checkpoint(tmp_path / "model", config, tensors)
    head = with_saved_base(tmp_path / "head", "lm_head", tensors)
    inner = with_saved_base(tmp_path / "inner", "model.layers.0.mlp.up_proj", tensors)
    llm, other = (load(model, enable_lora=True, quantization="int8") for _ in range(2))
    expected = output(other, head)
    assert output(other, inner) != output(other)
    seeded.write_checkpoint(tmp_path / "next", config, {key: -one for key, one in tensors.items()})
    replace_file(model / WEIGHTS, tmp_path / "next" / WEIGHTS)
    assert output(llm, head) == expected
    with pytest.raises(GenerationError, match=r"up_proj.*have changed since they were loaded"):
        output(llm, inner)


def test_a_running_server_needs_none_of_its_files(models, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    (temporary / "headrace-adapters-of-a-killed-server/copy").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(temporary))
    seeded.write_lora(adapter := tmp_path / "adapter", seeded.tensors_of(CONFIG))
    expected = output(load(models[0], enable_lora=True), adapter)[0]
    with Server(models[0], "--enable-lora", "--lora-modules", f"tuned={adapter}") as server:
        for path in (*models[0].iterdir(), *adapter.iterdir()):
            path.write_text("{}")
        body = {"prompt": [5, 6, 7], "temperature": 0, "max_tokens": 6}
        reply = server.post("/v1/completions", **body, structured_outputs={"json": {"enum": [12]}})
        assert reply["choices"][0]["text"].strip() == "12"
        reply = server.post("/v1/completions", **body, model="tuned", ignore_eos=True, return_token_ids=True)
        assert reply["choices"][0]["token_ids"] == list(expected)

        (copies,) = temporary.iterdir()
        assert (copies.stat().st_mode & 0o777, len(list(copies.iterdir()))) == (0o700, 1)
        server.process.terminate()
        server.process.wait()
    assert not list(temporary.iterdir())
