"""Models in a store that is laid out as Ollama's."""

import hashlib
import json
import logging
import os

import gguf
import pytest
from support.checkpoints import write_tiny
from support.gguf_files import write_gguf

from headrace import LLM, ModelError, RequestError, SamplingParams
from headrace.core.options import EngineOptions
from headrace.loading.local_models import all_downloads, find_local
from headrace.loading.model import Model
from headrace.loading.removal import plan_removal
from headrace.loading.tokenization import load_tokenization

HI = {"role": "user", "content": "Hi"}
TEMPLATE = "{{ with .System }}[{{ . }}]{{ end }}Q: {{ .Prompt }} A: {{ .Response }};"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(scope="module")
def blob(tiny, tmp_path_factory):
    return write_gguf(tiny("qwen2"), tmp_path_factory.mktemp("gguf"))[0]


def create(store, model, place="registry.ollama.ai/library/tiny/latest", config=None, **layers):
    def layer(kind, given):
        data = given if isinstance(given, bytes) else (given if isinstance(given, str) else json.dumps(given)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    manifest = store / "manifests" / place
    for folder in (store / "blobs", manifest.parent):
        folder.mkdir(parents=True, exist_ok=True)
    listed = [layer(kind, given) for kind, given in {"model": model.read_bytes(), **layers}.items()]
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": layer("config", config or {}), "layers": listed}))
    return manifest


def load(name):
    return LLM(name, num_threads=1, kv_cache_tokens=256, dtype="float32")


def logprobs(name):
    with load(name) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = llm.generate({"prompt_token_ids": list(range(3, 63))}, params, use_tqdm=False)
    return [entry.logprob for step in result.prompt_logprobs[1:] for entry in step.values()]


def test_a_model_runs_in_place_with_its_modelfile(store, blob):
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Me"}]
    params = {"temperature": 0, "num_predict": 3, "repeat_penalty": 1.2, "num_ctx": 64, "stop": ["<|im_start|>", "zz"]}
    create(store, blob, template=TEMPLATE, system="Be kind.", messages=messages, params=params)
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    with load("tiny") as llm:
        usual, own = llm.chat([[HI], [{"role": "system", "content": "Mine."}, HI]], use_tqdm=False)
        defaults = llm.get_default_sampling_params()
        marker = llm.get_tokenizer().convert_tokens_to_ids("<|im_start|>")
    assert (usual.prompt, own.prompt) == ("[Be kind.]Q: Who? A: Me;Q: Hi A: ", "[Mine.]Q: Who? A: Me;Q: Hi A: ")
    assert (defaults.temperature, defaults.max_tokens, defaults.repetition_penalty) == (0, 3, 1.2)
    assert (defaults.top_k, defaults.repeat_last_n, list(defaults.stop)) == (40, 64, ["zz"])
    assert marker in load_tokenization(Model(EngineOptions(model="tiny"))).end_ids
    with pytest.raises(ModelError, match="`ollama rm tiny:latest`"):
        plan_removal("tiny", download_dir=str(store / "hub"))
    assert {path: path.stat().st_mtime_ns for path in store.rglob("*")} == before


def test_parameters_that_ollama_runs_with_are_not_refused(store, blob):
    create(store, blob, params={"mirostat": 2, "top_p": 0, "tfs_z": 1, "seed": 1, "repeat_last_n": -1, "stop": [""]})
    defaults = load_tokenization(Model(EngineOptions(model="tiny"))).sampling_defaults
    assert (defaults["top_p"], defaults["top_k"]) == (1, 1)


def test_a_store_that_may_not_be_read_is_named(store, monkeypatch):
    def listdir(path, original=os.listdir):  # root may read any folder
        if path == store / "manifests":
            raise PermissionError
        return original(path)

    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(ModelError, match="join the group ollama"):
        load("tiny:7b")


def test_names_are_ollamas(store, blob, tmp_path):
    for place in ("registry.ollama.ai/library/tiny/1b", "registry.ollama.ai/me/tiny/latest", "hf.co/a/b/Q4_0"):
        create(store, blob, place)
    create(store, blob, "registry.ollama.ai/library/cut/latest").write_text("{")
    models = {model.name: bool(model.problem) for model in all_downloads(str(tmp_path / "hub"))}
    assert models == {"tiny:1b": False, "me/tiny:latest": False, "hf.co/a/b:Q4_0": False, "cut:latest": True}
    spellings = ("Tiny:1B", "library/tiny:1b", "me/tiny", "hf.co/a/b:q4_0")
    found = [find_local(name, str(tmp_path / "hub")).name for name in spellings]
    assert found == ["tiny:1b", "tiny:1b", "me/tiny:latest", "hf.co/a/b:Q4_0"]
    with pytest.raises(ModelError, match=r"Ollama has only .*tiny:1b.*`ollama pull`"):
        load("tiny:7b")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"adapter": b"lora"}, "ADAPTER"),
        ({"config": {"remote_host": "https://elsewhere.invalid"}}, "another host"),
        ({"params": {"typical_p": 0.5}}, "typical_p"),
        ({"messages": ["Hi"]}, "damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused(store, blob, layers, message):
    create(store, blob, **layers)
    with pytest.raises(ModelError, match=message):
        load_tokenization(Model(EngineOptions(model="tiny")))


@pytest.mark.parametrize(
    ("own", "layers", "notice"),
    [
        ("{{ tools }}", {"template": TEMPLATE}, "not by its TEMPLATE"),
        ("{{ messages }}", {"template": "{{ if .System }}"}, "TEMPLATE of tiny:latest cannot be read"),
        ("{{ messages }}", {"template": "{{ .Prompt }}", "config": {"renderer": "own"}}, ""),
    ],
)
def test_when_the_files_own_template_is_kept(store, tiny, tmp_path, caplog, own, layers, notice):
    create(store, write_gguf(tiny("qwen2"), tmp_path / "g", metadata={"tokenizer.chat_template": own})[0], **layers)
    with caplog.at_level(logging.INFO, "headrace"):
        assert Model(EngineOptions(model="tiny")).tokenizer.chat_template == own
    assert notice in caplog.text


def as_ollama_writes(path, architecture, keys, names):
    """`keys` gives some settings a new name, or None to leave them out, or a value. A tower is put inside."""
    reader = gguf.GGUFReader(path)
    own = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(result := path.with_name("ollama.gguf"), architecture)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith(("GGUF", "general"))}
    for key, change in (keys | {"vision.block_count": 1}).items():
        old = values.pop(f"{own}.{key}", None)
        if change is not None:
            values |= {f"{own}.{change}": old} if isinstance(change, str) else {f"{own}.{key}": change}
    for key, value in values.items():
        writer.add_key_value(key.replace(own, architecture, 1), value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        name = next((tensor.name.replace(*pair) for pair in names.items() if pair[0] in tensor.name), tensor.name)
        writer.add_tensor(name, tensor.data)
    writer.add_tensor("v.patch_embd.weight", reader.tensors[0].data)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    return result


_GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 3e3},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}
_GEMMA3_KEYS = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "attention.layer_norm_rms_epsilon")
LAYOUTS = {
    "gemma3": ("gemma3", dict.fromkeys(_GEMMA3_KEYS) | {"rope.freq_base_swa": "rope.local.freq_base"}, {}),
    "gpt-oss": (
        "gptoss",
        {"rope.scaling.type": None},
        {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    ),
    "qwen3.5": (
        "qwen35",
        {"attention.recurrent_layers": None, "attention.head_count_kv": [0, 0, 2, 0], "ssm.v_head_reordered": True},
        {"ssm_dt.bias": "ssm_dt"},
    ),
    "ministral3": (
        "mistral3",
        {
            "attention.temperature_scale": "rope.scaling_beta",
            "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
        },
        {},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_files_of_ollamas_converter(store, tiny, tmp_path, caplog, name):
    if name == "gemma3":
        source = write_tiny(tmp_path / "source", name, rope_parameters=_GEMMA3_ROPES, max_position_embeddings=131072)
    else:
        source = tiny(name)
    usual = write_gguf(source, tmp_path / "gguf")[0]
    create(store, as_ollama_writes(usual, *LAYOUTS[name]), template=TEMPLATE)
    assert logprobs("tiny") == logprobs(usual)
    assert not [record for record in caplog.records if (record.name, record.levelname) == ("headrace", "WARNING")]
    refusal = "layout that Headrace does not read" if name in ("gemma3", "qwen3.5") else "takes only text"
    with load("tiny") as llm, pytest.raises((ModelError, RequestError), match=refusal):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])
