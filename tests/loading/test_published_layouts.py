"""Repositories as their publishers lay them out, and hubs as their users find them."""

import shutil
import threading

import huggingface_hub
import numpy as np
import pytest
import transformers
from support.adapters import write_adapter
from support.checkpoints import copy_checkpoint, edit_json, edit_tensors, write_tiny
from support.gguf_files import write_gguf
from support.hub import Hub, point_at
from support.scoring import complete, our_logprobs, random_tokens, their_logprobs

from headrace import LLM, ModelError, OptionError, SamplingParams
from headrace.core import resources
from headrace.loading.readers import open_origin
from headrace.weights import hub as hub_module
from headrace.weights.gguf.locate import locate


def score(model, **options):
    return our_logprobs(LLM(model, num_threads=1, **options), [1, 2, 3, 4]).tolist()


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not read")
    return folder


@pytest.fixture
def hub(qwen_copy, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with Hub(qwen_copy) as server:
        point_at(monkeypatch, server.url)
        yield server


@pytest.mark.parametrize(
    ("names", "wanted", "chosen"),
    [
        *(
            (f"N-Q8_0.gguf {other}-N-Q8_0.gguf N-{other}-Q8_0.gguf {other}/N2-Q8_0.gguf", wanted, "N-Q8_0.gguf")
            for other in ("mtp", "MTP", "eagle3", "eagle", "dflash", "draft")
            for wanted in (":Q8_0", "")
        ),
        ("N-Q8_0.gguf mmproj-N-Q8_0.gguf N.mmproj-Q8_0.gguf imatrix.gguf ._N-Q8_0.gguf", "", "N-Q8_0.gguf"),
        ("N-MTP-Q8_0.gguf mtp-N-Q8_0.gguf N-Q4_0.gguf", ":q8_0", "N-MTP-Q8_0.gguf"),
        ("N-DRAFT-Q8_0.gguf", "", "N-DRAFT-Q8_0.gguf"),
        ("N-Q4_K_M.gguf N-UD-Q4_K_M.gguf", ":Q4_K_M", "N-Q4_K_M.gguf"),
        ("N-Q4_K_M.gguf N-UD-Q4_K_M.gguf", ":UD-Q4_K_M", "N-UD-Q4_K_M.gguf"),
        ("N-Q4_K_M.gguf N-UD-Q4_K_XL.gguf", ":Q4_K_XL", "N-UD-Q4_K_XL.gguf"),
        ("N-q4_0-qat.gguf N-Q4_0_4_4.gguf", ":Q4_0", "N-q4_0-qat.gguf"),
        ("Q8_0/N-00002-of-00002.gguf Q4_0/N-00001-of-00002.gguf", ":Q8_0", "Q8_0/N-00001-of-00002.gguf"),
        ("N-F16.gguf old/N-F16.gguf N-F16-00001-of-00002.gguf N-BF16.gguf", ":F16", "N-F16.gguf"),
    ],
)
def test_the_model_among_its_companions(tmp_path, names, wanted, chosen):
    assert open_origin(f"{touch(tmp_path, names)}{wanted}").located.filename == chosen


@pytest.mark.parametrize(
    ("names", "wanted", "message"),
    [
        ("N-Q4_0.gguf mtp-N-Q8_0.gguf", ":Q8_0", r"no GGUF file of type 'Q8_0'.*one of Q4_0\.$"),
        ("N-Q4_0.gguf N-UD-Q4_0.gguf mtp-N-Q8_0.gguf config.json", "", r"several.*one of Q4_0, UD-Q4_0\.$"),
        ("A-Q4_0.gguf B-Q4_0.gguf", ":Q4_0", "one of A-Q4_0, B-Q4_0"),
        ("a/N-Q4_0.gguf b/N-Q4_0.gguf", ":Q4_0", "FILE one of a/N-Q4_0.gguf, b/N-Q4_0.gguf"),
        ("params.json consolidated.safetensors", "", "its maker's own layout"),
        (
            "a/config.json a/model.safetensors b/config.json b/pytorch_model.bin onnx/config.json onnx/model.onnx",
            "",
            r"one of its folders: \S+/a, \S+/b\.$",
        ),
    ],
)
def test_an_ambiguous_layout_lists_the_choices(tmp_path, names, wanted, message):
    with pytest.raises(ModelError, match=message):
        LLM(f"{touch(tmp_path, names)}{wanted}")


@pytest.mark.parametrize(
    ("others", "head"),
    [
        ("mtp-N-Q4_0.gguf mtp-N-Q4_K_M.gguf mtp-N-Q8_0.gguf", "mtp-N-Q4_K_M.gguf"),
        ("MTP/mtp-N-BF16.gguf MTP/mtp-N-Q8_0.gguf mtp-Other-Q4_K_M.gguf", "MTP/mtp-N-Q8_0.gguf"),
        ("mtp-N.gguf", "mtp-N.gguf"),
        ("mtp-Other-Q4_K_M.gguf N-MTP-Q4_K_M.gguf", None),
    ],
)
def test_the_mtp_head_of_a_model(tmp_path, others, head):
    found = locate(str(touch(tmp_path, f"N-Q4_K_M.gguf {others}") / "N-Q4_K_M.gguf")).mtp_head()
    assert (found and found.filename) == head


def test_a_gguf_repository_with_a_config_and_a_head(tiny, hub, tmp_path):
    path, _ = write_gguf(tiny("qwen2"), tmp_path / "made", stem="N-Q8_0")
    hub.folder = touch(tmp_path / "repository", "mmproj-N-Q8_0.gguf")
    for source, name in ((path, path.name), (path, "mtp-n.gguf"), (tiny("llama") / "config.json", "config.json")):
        shutil.copy(source, hub.folder / name)
    assert score("ours/a:Q8_0") == score("ours/a") == score(path)
    assert sorted(hub.downloads) == [path.name, "config.json"]
    assert open_origin("ours/a:Q8_0").mtp_contents().files[0].path.name == "mtp-n.gguf"


def test_load_format_chooses_gguf_beside_safetensors(tiny, qwen_copy, tmp_path):
    path, _ = write_gguf(tiny("llama"), tmp_path / "made")
    shutil.copy(path, qwen_copy)
    assert (score(qwen_copy), score(qwen_copy, load_format="gguf")) == (score(tiny("qwen2")), score(path))


def test_an_unknown_family_is_refused_before_its_weights_download(tiny, hub, tmp_path):
    edit_json(hub.folder / "config.json", model_type="rwkv9", architectures=["Rwkv9ForCausalLM"])
    with pytest.raises(ModelError, match=r"'rwkv9'.*It runs .*llama.*qwen3"):
        LLM("ours/a")
    path, _ = write_gguf(tiny("qwen2"), tmp_path / "made", metadata={"general.architecture": "rwkv9"}, stem="N-F32")
    shutil.copy(path, hub.folder)
    for name in ("ours/a:F32", f"ours/a/{path.name}"):
        with pytest.raises(ModelError, match=r"must be one of .*'llama'.*'qwen3'.*but is 'rwkv9'"):
            LLM(name)
    assert hub.downloads == ["config.json"]


def test_only_the_models_own_files_are_downloaded(tiny, hub, tmp_path):
    hub.folder = write_tiny(tmp_path / "sharded", "qwen2", shard_size="100KB")
    own = {path.name for path in hub.folder.iterdir()}
    touch(hub.folder, "consolidated.safetensors original/model.safetensors onnx/model.onnx model.fp16.safetensors")
    touch(hub.folder, "pytorch_model.bin training_args.bin N-Q8_0.gguf")
    assert (score("ours/a"), set(hub.downloads)) == (score(tiny("qwen2")), own)


def test_a_folder_of_a_repository(tiny, hub, tmp_path):
    hub.folder = copy_checkpoint(tiny("llama"), tmp_path / "repository" / "small").parent
    with pytest.raises(ModelError, match="one of its folders: ours/a/small"):
        LLM("ours/a")
    assert score("ours/a/small") == score(tiny("llama"))


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_variants(tiny, tmp_path, shard_size):
    def save(variant):
        model.save_pretrained(tmp_path, variant=variant, max_shard_size=shard_size)

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen2"))
    save("fp32")
    touch(tmp_path, "consolidated.safetensors training_args.bin")
    assert score(tmp_path) == score(tiny("qwen2"))
    model.half()
    save("fp16")
    with pytest.raises(ModelError, match=r"several sets of weights: model\S*fp16\S*, model\S*fp32") as refusal:
        LLM(tmp_path)
    overrides = str(refusal.value).split("'")[1]
    assert score(tmp_path, hf_overrides=overrides) == score(model) != score(tiny("qwen2"))


def test_shards_without_their_index(tiny, tmp_path):
    (write_tiny(tmp_path, "qwen2", shard_size="100KB") / "model.safetensors.index.json").unlink()
    assert score(tmp_path) == score(tiny("qwen2"))
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(ModelError, match="has no model-00002-of"):
        LLM(tmp_path)


def test_an_adapter_in_place_of_a_model_or_beside_one(qwen_copy, tmp_path, caplog):
    write_adapter(qwen_copy, tmp_path / "adapter")
    with pytest.raises(ModelError, match=f"it is an adapter. Load its base, '.*{qwen_copy.name}', with enable_lora"):
        LLM(tmp_path / "adapter")
    LLM(copy_checkpoint(tmp_path / "adapter", qwen_copy))
    assert "also holds an adapter, which is not applied" in caplog.text


@pytest.mark.parametrize(
    "prefix",
    [
        "model.language_model.language_model.language_model.",
        "language_model.model.language_model.model.",
        "model.model.language_model.",
        "module._orig_mod.model.",
    ],
)
def test_prefixes_that_trainers_leave(tiny, tmp_path, prefix):
    def rename(tensors):
        for name in [name for name in tensors if name.startswith("model.")]:
            tensors[prefix + name.removeprefix("model.")] = tensors.pop(name)
        tensors[f"{prefix}visual.blocks.0.norm1.weight"] = tensors["lm_head.weight"][0].clone()

    edit_tensors(copy_checkpoint(tiny("qwen3"), tmp_path), rename)
    assert score(tmp_path) == score(tiny("qwen3"))


def test_unknown_keys_of_gguf_files_and_generation_configs(tiny, qwen_copy, tmp_path, caplog):
    def gguf(metadata):
        return write_gguf(tiny("qwen2"), tmp_path / f"{len(metadata)}", metadata=metadata)[0]

    metadata = {"qwen2.later_invention": 1, "uploader.version": "2", "qwen2.vocab_size": 331, "general.name": "N"}
    likeliest = list(complete(LLM(tiny("qwen2")), [1, 2], max_tokens=1).token_ids)
    llm = LLM(gguf(metadata | {"tokenizer.ggml.suppress_tokens": likeliest}))
    assert "Ignoring 'qwen2.later_invention', 'uploader.version' in" in caplog.text
    assert list(complete(llm, [1, 2], max_tokens=1).token_ids) != likeliest
    for key, value in (("qwen2.expert_group_count", 4), ("general.sampling.xtc_probability", 0.5)):
        with pytest.raises(ModelError, match=f"{key.rpartition('.')[2]}'? is {value}"):
            LLM(gguf({key: value}))
    edit_json(qwen_copy / "generation_config.json", chat_format="chatml", max_length=20, use_cache=True)
    assert len(complete(LLM(qwen_copy), "a", max_tokens=30, ignore_eos=True).token_ids) == 30
    assert ("Ignoring 'chat_format' in" in caplog.text, "Ignoring max_length in" in caplog.text) == (True, True)
    edit_json(qwen_copy / "generation_config.json", forced_eos_token_id=2)
    with pytest.raises(ModelError, match="forced_eos_token_id is 2"):
        LLM(qwen_copy)


def test_qwen35s_output_gate(tiny):
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3.5")), random_tokens(40)
    for gate in ("swish", "sigmoid"):
        for name, module in model.named_modules():  # transformers reads the field only for Qwen4, and vLLM for both
            if name.endswith("linear_attn.norm"):
                module.activation = gate
        llm = LLM(tiny("qwen3.5"), dtype="float32", hf_overrides={"output_gate_type": gate})
        np.testing.assert_allclose(our_logprobs(llm, tokens), their_logprobs(model, tokens), atol=0.001)
    with pytest.raises(ModelError, match=r"output_gate_type must be .*'tanh'"):
        LLM(tiny("qwen3.5"), hf_overrides={"output_gate_type": "tanh"})


@pytest.mark.parametrize("cached", ["nothing", "the config", "a shard", "another type"])
def test_a_slow_hub_is_waited_for_unless_the_cache_has_the_model(tiny, hub, tmp_path, monkeypatch, cached):
    """The hub holds back its first answers for longer than a cached model would wait."""
    hub.folder = write_tiny(tmp_path / "sharded", "qwen2", shard_size="100KB")
    for kind in ("F32", "Q8_0"):
        shutil.copy(write_gguf(tiny("qwen2"), tmp_path / kind, stem=f"N-{kind}")[0], hub.folder)
    first_shard = next(hub.folder.glob("model-00001-*")).name
    files = {"the config": ["config.json"], "a shard": ["config.json", first_shard], "another type": ["N-Q8_0.gguf"]}
    for filename in files.get(cached, []):
        huggingface_hub.hf_hub_download("ours/a", filename)
    monkeypatch.setattr(hub_module, "_PATIENCE_SECONDS", 0.02)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 600)
    hub.requests.clear()
    hub.before = lambda: len(hub.requests) > 2 or threading.Event().wait(0.2)
    llm = LLM("ours/a:F32" if cached == "another type" else "ours/a")
    assert (our_logprobs(llm, [1, 2, 3, 4]).tolist(), llm.get_tokenizer().encode("a")) == (score(tiny("qwen2")), [97])


@pytest.mark.parametrize(("status", "code"), [(401, "GatedRepo"), (403, "GatedRepo"), (404, "RepoNotFound")])
def test_a_cached_model_loads_without_access_to_it(tiny, hub, caplog, status, code):
    huggingface_hub.hf_hub_download("ours/part", "config.json")
    LLM("ours/a", hf_token="once")
    hub.status, hub.error_code = status, code
    assert score("ours/a") == score(tiny("qwen2"))
    assert "read from the cache" in caplog.text
    for name in ("ours/part", "ours/other", "ours/a:Q8_0"):
        with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
            LLM(name)


def test_a_model_larger_than_the_free_memory_loads_on_request(tiny, monkeypatch, caplog):
    expected = score(tiny("qwen3.5"))
    monkeypatch.setattr(resources, "available_memory", lambda: 100_000_000)
    with pytest.raises(ModelError, match=r"only 100 MB is available.*skip_memory_check=True"):
        LLM(tiny("qwen3.5"))
    for sizing, tokens in (({}, 4096), ({"kv_cache_tokens": 160}, 160)):
        llm = LLM(tiny("qwen3.5"), skip_memory_check=True, **sizing)
        assert (our_logprobs(llm, [1, 2, 3, 4]).tolist(), llm.stats()["kv_cache_tokens"]) == (expected, tokens)
        assert len(llm.generate(["a", "b"], SamplingParams(max_tokens=3, n=2))) == 2
    assert "Loading it anyway" in caplog.text
    monkeypatch.setattr(resources, "available_memory", lambda: 150_000_000)
    with pytest.raises(OptionError, match=r"kv_cache_memory_bytes.*skip_memory_check"):
        LLM(tiny("qwen3.5"), kv_cache_memory_bytes=10**8)
    assert score(tiny("qwen3.5"), kv_cache_memory_bytes=10**8, skip_memory_check=True) == expected
