"""A damaged checkpoint loads and runs, or is refused with a HeadraceError, in little memory."""

import functools
import io
import json
import os
import re
import zipfile

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import damage, quantized, tensorrt_quantized
from support.campaigns import campaign
from support.checkpoints import CONFIGS, copy_checkpoint, edit_json, edit_tensors, write_tiny
from support.damage import damaged_bytes, damaged_json, damaged_tensors, load_and_use, replaced
from support.first_qwen import TWIN, write_first_qwen
from support.tensorrt import write_tensorrt

from headrace import HeadraceError, ModelError

FAMILIES = ["qwen2", "llama", "neox", "qwen3-yarn", "qwen2-moe", "qwen3-next", "qwen3.5-moe", "first"]
FAMILIES += ["qwen4-moe", "gemma4-moe", "gpt-oss", "granite-hybrid", "phi3", "ministral3"]
SCHEMES = {
    "gptq": quantized.gptq(desc_act=True),
    "awq": quantized.awq(),
    "fp8": quantized.fp8((32, 32)),
    "packed": quantized.compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False),
    "int8": quantized.compressed("int-quantized", num_bits=8, strategy="channel"),
}
_YARN = {"type": "yarn", "factor": 2.0, "beta_fast": 9, "mscale": 1.0, "mscale_all_dim": 1.0, "attention_factor": 1.0}
FIELDS = [
    {"rope_scaling": _YARN},
    {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 2},
    {"rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}, "partial_rotary_factor": 1.0},
    {"dual_chunk_attention_config": {"chunk_size": 8, "local_size": 2, "original_max_position_embeddings": 4}},
    {"text_config": {"model_type": "qwen2", "tie_word_embeddings": True}, "model_type": "qwen2_audio"},
    {"architectures": ["Qwen2ForSequenceClassification"], "id2label": {"0": "a"}, "num_labels": 1},
    {"classifier_from_token": ["a", "b"], "pooling_mode": "mean", "is_causal": True},
    {"layer_types": None, "use_sliding_window": True, "sliding_window": 2, "max_window_layers": 0},
    {"architecture": "Qwen2ForCausalLM", "architectures": None, "mapping": {"tp_size": 1}, "moe": {"top_k": 1}},
]
SETTINGS = [
    {"model_file_base_name": "model", "format": "gptq", "w_bit": 4, "fmt": "e4m3", "weight_block_size": "32x32"},
    {"kv_cache_scheme": {"type": "int"}, "sparsity_config": {"format": "dense"}},
]
TOKENIZER_SETTINGS = {
    "added_tokens_decoder": {"263": {"content": "<new>", "special": True, "lstrip": False}},
    "additional_special_tokens": ["<a>", {"content": "<b>"}],
    "bos_token": {"content": "<|im_start|>"},
    "add_bos_token": True,
    "tokenizer_class": "Qwen2Tokenizer",
    "chat_template": [{"name": "default", "template": "{{ messages[0].content }}"}],
}
_TEMPLATE = [{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
_SPECIALS = {"s": {"id": "s", "ids": [257], "tokens": ["s"]}}
TOKENIZER_PARTS = [
    {"post_processor": {"type": "TemplateProcessing", "single": _TEMPLATE, "pair": [], "special_tokens": _SPECIALS}},
    {"normalizer": {"type": "Replace", "pattern": {"Regex": " "}, "content": "_"}},
    {"decoder": {"type": "Strip", "content": "a", "start": 1, "stop": 0}},
    {"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]], "unk_token": "a"}},
]
_SPLITTABLE = {"num_experts": 4, "shared_expert_intermediate_size": 48, "num_attention_heads": 4}
_SPLITTABLE |= {"mlp_only_layers": [], "use_sliding_window": False}
_TILED = _SPLITTABLE | {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 128}
_TILED |= {"shared_expert_intermediate_size": 128}
_RANK_FORMATS = {
    "W4A16_AWQ": tensorrt_quantized.awq,
    "W4A16_GPTQ": tensorrt_quantized.gptq(4, 64, "sm80", zero_points=True),
}
GENERATION = {"eos_token_id": [1, 2], "temperature": 0.5, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.1}
ENDINGS = ["bias", "experts.999999.up_proj.weight", "k_scale", "g_idx", "weight_g_idx", "weight_zero_point", "qweight"]


def make_models(root):
    """A function from a name to a folder that may be altered for a while."""

    @functools.cache
    def model(name):
        folder = root / name
        if name in CONFIGS:
            return write_tiny(folder, name)
        if name in SCHEMES:
            return quantized.write_quantized(model("dense" if name != "fp8" else "sparse"), folder, *SCHEMES[name])[0]
        if name in ("dense", "sparse"):
            return write_tiny(folder, "qwen2" if name == "dense" else "qwen3-moe", **quantized.MOE_SIZES)
        if name == "ranks":
            copy_checkpoint(write_tiny(root / "unsplit", "qwen2-moe", **_SPLITTABLE), folder)
            (folder / "config.json").unlink()
            write_tensorrt(root / "unsplit", folder, 2, 2, 1)
            return folder
        if name in _RANK_FORMATS:
            folder.mkdir()
            write_tensorrt(write_tiny(root / f"{name} unsplit", "qwen2-moe", **_TILED), folder, 2, 2, 1)
            tensorrt_quantized.quantize_tensorrt(folder, root / f"{name} twin", name, _RANK_FORMATS[name])
            edit_json(folder / "config.json", weight_layout="sm80")
            return folder
        if name == "first":
            folder.mkdir()
            return write_first_qwen(write_tiny(root / "twin", "qwen2", **TWIN), folder)
        copy_checkpoint(model("qwen3.5-moe" if name == "fused" else "qwen2"), folder)
        _VARIANTS[name](folder)
        return folder

    return model


def _fuse_experts(folder):
    def fuse(tensors):
        for scope in {name.partition(".experts.")[0] + ".experts" for name in tensors if ".experts.0." in name}:
            gate, up, down = (
                torch.stack([tensors.pop(f"{scope}.{index}.{part}_proj.weight") for index in range(7)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{scope}.gate_up_proj": torch.cat([gate, up], 1), f"{scope}.down_proj": down}

    edit_tensors(folder, fuse)


def _write_vocabulary(folder):
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocab | {"ab": 256, "abc": 257}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\nab c\n")
    edit_json(folder / "tokenizer_config.json", **TOKENIZER_SETTINGS)


def _write_index(folder):
    names = safetensors.torch.load_file((folder / "model.safetensors").rename(folder / "a.safetensors"))
    edit_json(folder / "model.safetensors.index.json", weight_map=dict.fromkeys(list(names)[:3], "a.safetensors"))


def _write_pickle(folder):
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


_VARIANTS = {"fused": _fuse_experts, "vocabulary": _write_vocabulary, "index": _write_index, "pickle": _write_pickle}


def _with_json(rng, path, additions=(), **options):
    with replaced(path, damaged_json(rng, json.loads(path.read_text()), additions)):
        return load_and_use(path.parent, **options)


def config(rng, model):
    return _with_json(rng, model(rng.choice(FAMILIES)) / "config.json", FIELDS)


def quantization_config(rng, model):
    path = model(rng.choice(list(SCHEMES))) / "config.json"
    values = json.loads(path.read_text())
    values["quantization_config"] = json.loads(damaged_json(rng, values["quantization_config"], SETTINGS))
    with replaced(path, json.dumps(values).encode()):
        return load_and_use(path.parent)


def generation_config(rng, model):
    return _with_json(rng, model("qwen2") / "generation_config.json", [GENERATION] * 9)


def tokenizer_json(rng, model):
    return _with_json(rng, model("qwen2") / "tokenizer.json", TOKENIZER_PARTS)


def tokenizer_config(rng, model):
    folder = model(rng.choice(["qwen2", "vocabulary"]))
    return _with_json(rng, folder / "tokenizer_config.json", [TOKENIZER_SETTINGS] * 9)


def text_bytes(rng, model):
    name, filename = rng.choice(
        [
            *(("vocabulary", filename) for filename in ("vocab.json", "merges.txt")),
            *(("qwen2", filename) for filename in ("config.json", "tokenizer.json")),
            ("first", "qwen.tiktoken"),
        ]
    )
    with replaced(path := model(name) / filename, damaged_bytes(rng, path.read_bytes())):
        return load_and_use(path.parent)


def shard_index(rng, model):
    return _with_json(rng, model("index") / "model.safetensors.index.json")


def safetensors_header(rng, model):
    path = model("qwen2") / "model.safetensors"
    data, expected = path.read_bytes(), load_and_use(path.parent)
    header, body = damage.split_header(data)
    as_json = rng.random() < 0.5
    end = rng.choice([8, len(data) - len(body)])
    data = damage.join_header(damaged_json(rng, header), body) if as_json else damaged_bytes(rng, data, end)
    with replaced(path, data):
        result = load_and_use(path.parent)
    is_in_the_header = data.endswith(body)
    assert isinstance(result, ModelError) or result == expected or not is_in_the_header
    return result


def tensors(rng, model):
    path = model(rng.choice([*SCHEMES, "qwen2", "neox", "qwen2-moe", "fused"])) / "model.safetensors"
    with replaced(path, damaged_tensors(rng, path.read_bytes(), ENDINGS)):
        return load_and_use(path.parent, quantization=rng.choice([None, None, "int8"]))


def tensorrt(rng, model):
    folder = model(rng.choice(["ranks", *_RANK_FORMATS]))
    if rng.random() < 0.3:
        return _with_json(rng, folder / "config.json")
    path = folder / f"rank{rng.randrange(4)}.safetensors"
    with replaced(path, damaged_tensors(rng, path.read_bytes())):
        return load_and_use(path.parent)


def pickle(rng, model):
    path = model("pickle") / "pytorch_model.bin"
    state, file = torch.load(path), io.BytesIO()
    name = rng.choice(list(state))
    others = [state[name].to_sparse(), state[name].to("meta"), state[name].cfloat(), torch.zeros(()).expand(1 << 40)]
    others += [state[name].double(), state[name][:1].expand(state[name].shape), 1, None, [state[name]], {}]
    is_whole = rng.random() < 0.5
    if is_whole:
        state[rng.choice([name, 1, "model.layers.0.self_attn.k_scale"])] = rng.choice(others)
    torch.save(state, file, _use_new_zipfile_serialization=rng.random() < 0.5)
    with replaced(path, file.getvalue() if is_whole else damaged_bytes(rng, file.getvalue(), 4000)):
        return load_and_use(path.parent)


TARGETS = [config, quantization_config, generation_config, tokenizer_json, tokenizer_config, text_bytes, shard_index]
TARGETS += [safetensors_header, tensors, tensorrt, pickle]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_models(tmp_path_factory.mktemp("damaged"))


@pytest.mark.parametrize("target", TARGETS)
@campaign(30)
@given(rng=st.randoms(use_true_random=True))
def test_damage_is_refused_or_harmless(model, target, rng):
    assert isinstance(target(rng, model), float | HeadraceError)


def _refusal(folder):
    error = load_and_use(folder)
    assert isinstance(error, HeadraceError)
    return str(error)


def _setting(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


def _header(change):
    def edit(data):
        header, body = damage.split_header(data)
        change(header)
        return damage.join_header(json.dumps(header).encode(), body)

    return edit


def _with_tensor(name, shape=(0,), dtype="F32"):
    return _header(lambda header: header.update({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]}}))


NORM, OTHER_NORM, WEIGHTS = "model.norm.weight", "model.layers.0.input_layernorm.weight", "model.safetensors"


@pytest.mark.parametrize(
    ("name", "filename", "change", "message"),
    [
        ("qwen2", "config.json", _setting(num_hidden_layers=10**9), "num_hidden_layers .* 512, but is 1000000000"),
        ("neox", "config.json", _setting(num_attention_heads=4096), "num_attention_heads .* 512, but is 4096"),
        ("qwen3-next", "config.json", _setting(linear_num_key_heads=1 << 24), "linear_num_key_heads .* 512"),
        ("qwen2-moe", "config.json", _setting(mlp_only_layers=["1"]), "mlp_only_layers must be"),
        ("qwen2", "config.json", lambda _: b'{"text_config":' * 99 + b"{}" + b"}" * 99, "nested more than 64"),
        ("qwen2", WEIGHTS, lambda data: (1 << 60).to_bytes(8, "little") + data[8:], f"header {1 << 60}"),
        ("qwen2", WEIGHTS, lambda data: data[:-99] + b"\r" + data[-99:], "but its tensors end at"),
        ("qwen2", WEIGHTS, _header(lambda header: header.update({NORM: header[OTHER_NORM]})), "begins at byte"),
        ("qwen2", WEIGHTS, _header(lambda header: header[NORM].update(dtype="float32")), "stored as 'FLOAT32'"),
        ("qwen2", WEIGHTS, _with_tensor("model.layers.0.self_attn.k_scale", [0, 1 << 62]), "k_scale.*inconsistent"),
        ("qwen2", WEIGHTS, _with_tensor("a", [1 << 40], "F64"), "inconsistent"),
        ("qwen2", WEIGHTS, _with_tensor("a" * 513), "inconsistent"),
        ("gptq", WEIGHTS, _with_tensor("model.layers.0.mlp.up_proj.weight"), "up_proj.weight' twice"),
        ("qwen2-moe", WEIGHTS, _with_tensor("model.layers.0.mlp.experts.up_proj.weight"), "up_proj.weight' twice"),
        ("qwen2-moe", WEIGHTS, _with_tensor("model.layers.0.mlp.experts.01.up_proj.weight"), "01.*no place"),
        ("qwen2", "tokenizer_config.json", _setting(chat_template=[{"name": "default"}]), "chat_template must be"),
        ("vocabulary", "merges.txt", lambda data: data + b"a b c\n", "merges.txt is damaged .line 4"),
        ("first", "qwen.tiktoken", lambda data: data + b"YWFh" * 99999 + b" 262\n", "up to 1024 characters"),
        ("first", "qwen.tiktoken", lambda data: data.replace(b" 260", b" 26"), "ranks do not count up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_files_are_refused_by_name(model, name, filename, change, message):
    with replaced(path := model(name) / filename, change(path.read_bytes())):
        assert re.search(message, _refusal(path.parent))


def test_a_huge_text_file_is_not_read(qwen_copy):
    os.truncate(qwen_copy / "config.json", 1 << 32)
    assert "config.json has 4294967296 bytes" in _refusal(qwen_copy)


def test_a_recompressed_pickle_is_not_misread(model):
    path, file = model("pickle") / "pytorch_model.bin", io.BytesIO()
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in original.namelist():
            copy.writestr(name, original.read(name))
    with replaced(path, file.getvalue()):
        assert "has been compressed" in _refusal(path.parent)
