"""The mmproj files that hold GGUF models' towers: finding them, and reading the Qwen models' own."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import qwen_audio, qwen_vl
from support.gguf_files import write_gguf
from support.hub import Hub, point_at
from support.qwen_vl import IMAGE, PARAMS, VIDEO, logprobs_of, picture

from headrace import LLM, ModelError, RequestError
from headrace.core.options import EngineOptions
from headrace.server.hosting.capabilities import media_capabilities_without_download
from headrace.weights.gguf import locate, mmproj_files

MEDIA = {"image": picture(150, 270), "video": [picture(60, 90, seed) for seed in range(3)]}
PROMPT = {"prompt": f"{IMAGE} and {VIDEO}", "multi_modal_data": MEDIA}
TYPES = {"qwen2_vl": "qwen2vl_merger", "qwen2_5_vl": "qwen2.5vl_merger", "qwen3_vl": "qwen3vl_merger"}
# From pieces of a checkpoint's names to the converter's, in order.
RENAMINGS = {
    r".*visual\.": "v.",
    "blocks": "blk",
    r"norm(\d)": r"ln\1",
    r"attn\.proj": "attn_out",
    r"attn\.qkv": "attn_qkv",
    r"mlp\.(linear_fc1|fc1|up_proj)": "ffn_up",
    r"mlp\.(linear_fc2|fc2|down_proj)": "ffn_down",
    r"mlp\.gate_proj": "ffn_gate",
    r"v\.merger\.(mlp\.0|linear_fc1)": "mm.0",
    r"v\.merger\.(mlp\.2|linear_fc2)": "mm.2",
    r"merger\.(ln_q|norm)": "post_ln",
    r"deepstack_merger_list\.(\d)\.(linear_)?": lambda match: f"deepstack.{int(match[1]) + 1}.",
    r"patch_embed\.proj": "patch_embd",
    "pos_embed": "position_embd",
}

AUDIO_RENAMINGS = {
    r".*audio_tower\.": "a.",
    r".*multi_modal_projector\.linear_": "mm.a.mlp.",
    r".*multi_modal_projector\.linear": "mm.a.fc",
    "layers": "blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    "self_attn_layer_norm": "ln1",
    "final_layer_norm": "ln2",
    "layer_norm|ln_post": "post_ln",
    "fc1": "ffn_up",
    "fc2": "ffn_down",
    r"conv(\d)\.": r"conv1d.\1.",
    r"conv2d(\d)": r"conv2d.\1",
    "embed_positions": "position_embd",
}


def write_file(path, metadata, tensors={}, architecture="clip"):  # noqa: B006
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_mmproj(source, path, *, swapped=False, **changes):
    """As llama.cpp's converter does it. With `swapped`, as it once did."""
    name, tensors = json.loads((source / "config.json").read_text())["model_type"], {}
    for stored, values in load_file(source / "model.safetensors").items():
        if "visual." not in stored:
            continue
        for pattern, replacement in RENAMINGS.items():
            stored = re.sub(pattern, replacement, stored)
        if swapped:
            stored = re.sub("up|down", lambda match: "down" if match[0] == "up" else "up", stored)
        if values.ndim == 5:
            tensors |= {stored: values[:, :, 0], f"{stored}.1": values[:, :, 1]}
        elif "qkv" in stored and name != "qwen3_vl":
            tensors |= {stored.replace("qkv", part): one for part, one in zip("qkv", np.split(values, 3), strict=True)}
        else:
            tensors[stored] = values
    image = qwen_vl.processor_settings(name)["preprocessor_config"]
    vision = {key: image[key] for key in ("patch_size", "image_mean", "image_std")}
    vision |= {"embedding_length": 64, "block_count": qwen_vl.MODELS[name][1]["depth"], "attention.head_count": 2}
    vision |= {"n_wa_pattern": 2, "is_deepstack_layers": [False, True, True]}
    metadata = {"projector_type": TYPES[name]} | {f"vision.{key}": value for key, value in vision.items()} | changes
    write_file(path, {f"clip.{key}": value for key, value in metadata.items()}, tensors)


def write_pair(folder, name, **options):
    """The checkpoint, and the language model's GGUF file, with its mmproj file beside it."""
    source, text, architecture = folder / "source", folder / "text", name.replace("_5", "").replace("_", "")
    model = qwen_vl.write_model(source, name)
    config = json.loads((source / "config.json").read_text())["text_config"] | {"model_type": architecture}
    state = {key.replace("language_model.", ""): one for key, one in model.state_dict().items() if "visual" not in key}
    model.save_pretrained(shutil.copytree(source, text), state_dict=state, save_original_format=False)
    (text / "config.json").write_text(json.dumps(config))
    metadata = {f"{architecture}.rope.dimension_sections": [4, 2, 2, 0], f"{architecture}.n_deepstack_layers": 2}
    path, _ = write_gguf(text, folder / "gguf", metadata=metadata, stem="Tiny-F32")
    write_mmproj(source, path.with_name("mmproj-Tiny-F32.gguf"), **options)
    return source, path


def answer(model, source, prompt=PROMPT, **options):
    with LLM(model, tokenizer=str(source), **options) as llm:
        return logprobs_of(llm.generate(prompt, PARAMS)[0])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("pair"), "qwen2_vl")


@pytest.mark.parametrize(
    ("name", "swapped"), [("qwen2_vl", False), ("qwen2_vl", True), ("qwen2_5_vl", False), ("qwen3_vl", False)]
)
def test_the_bits_are_those_of_the_checkpoint(tmp_path, name, swapped):
    source, path = write_pair(tmp_path, name, swapped=swapped)
    assert answer(path, source) == answer(source, source)


@pytest.mark.parametrize(
    ("name", "architecture", "kind"),
    [
        ("qwen2_audio", "qwen2", {"projector_type": "qwen2a"}),
        ("qwen3_asr", "qwen3vl", {"audio.projector_type": "qwen3a"}),
    ],
)
def test_sound_has_the_bits_of_the_checkpoint(tmp_path, name, architecture, kind):
    source, text = tmp_path / "source", tmp_path / "text"
    model, _ = qwen_audio.write_model(source, name)
    state, tensors = {}, {"a.position_embd.weight": np.ones((1500, 40), np.float32)}  # which Qwen3-ASR's has too
    for key, tensor in model.state_dict().items():
        values = tensor.numpy()
        if not re.search("audio_tower|projector", key):
            state[key.replace("language_model.", "")] = values
            continue
        for pattern, replacement in AUDIO_RENAMINGS.items():
            key = re.sub(pattern, replacement, key)
        convolution = re.search(r"conv(\d)d.*bias", key)
        tensors[key] = values.reshape(-1, *[1] * int(convolution[1])) if convolution else values
    save_file(state, shutil.copytree(source, text) / "model.safetensors")
    config = json.loads((source / "config.json").read_text())["text_config"] | {"model_type": architecture}
    (text / "config.json").write_text(json.dumps(config))
    sections = {"qwen3vl.rope.dimension_sections": [2, 2, 2, 0]}
    path, _ = write_gguf(text, tmp_path / "gguf", metadata=sections, stem="Tiny-F32")
    sizes = {"embedding_length": 40, "feed_forward_length": 56, "block_count": 2, "attention.head_count": 2}
    metadata = kind | {f"audio.{key}": value for key, value in sizes.items()}
    write_file(path.with_name("mmproj-F32.gguf"), {f"clip.{key}": value for key, value in metadata.items()}, tensors)
    prompt = {"prompt": qwen_audio.PLACEHOLDERS[name], "multi_modal_data": {"audio": qwen_audio.sound(20_001)}}
    assert answer(path, source, prompt) == answer(source, source, prompt)


def test_the_hub_s_file_is_downloaded_at_the_first_medium(pair, tmp_path, monkeypatch):
    source, path = pair
    with Hub(path.parent) as hub:
        point_at(monkeypatch, hub.url)
        with LLM("owner/tiny:F32", tokenizer=str(source), download_dir=str(tmp_path)) as llm:
            llm.generate("Text", PARAMS)
            options = EngineOptions(model="owner/tiny:F32", tokenizer=str(source), download_dir=str(tmp_path))
            assert media_capabilities_without_download(options) == ("vision",)  # for a server's /v1/models
            assert hub.downloads == ["Tiny-F32.gguf"]
            assert logprobs_of(llm.generate(PROMPT, PARAMS)[0]) == answer(path, source)
        assert hub.downloads == ["Tiny-F32.gguf", "mmproj-Tiny-F32.gguf"]
        hub.requests.clear()
        assert ("vision" in media_capabilities_without_download(options), hub.requests) == (True, [])


def test_the_file_is_part_of_the_tower_s_identity(pair, tmp_path):
    source, path = pair
    write_mmproj(source, other := tmp_path / "other.gguf", swapped=True)
    copied = shutil.copy(path.with_name("mmproj-Tiny-F32.gguf"), tmp_path)
    own, same, different = (qwen_vl.model_tower(path, mmproj=name).identity for name in (None, copied, str(other)))
    assert own == same != different


def test_a_file_that_is_missing_or_is_another_model_s(pair, tmp_path):
    source, path = pair
    with pytest.raises(RequestError, match="no mmproj file lies beside it"):
        answer(shutil.copy(path, tmp_path), source)
    write_mmproj(source, tmp_path / "type.gguf", projector_type="gemma3")
    write_file(tmp_path / "width.gguf", {"clip.projector_type": "qwen2vl_merger", "clip.vision.projection_dim": 8})
    messages = {"type.gguf": "type 'gemma3'", "width.gguf": "width 8", path.name: "not an mmproj", "no.gguf": "has no"}
    for name, message in messages.items():
        with pytest.raises(ModelError, match=message):
            qwen_vl.model_tower(path, mmproj=str(tmp_path / name))


def found_among(folder, names):
    """The first is the model's. `=TITLE` after a name gives that file its general.name."""
    files = [name.partition("=")[::2] for name in names.split()]
    for name, title in files:
        write_file(folder / f"{name}.gguf", {"general.name": title} if title else {})
    found = mmproj_files.find(locate.locate(str(folder / f"{files[0][0]}.gguf")), {"general.name": files[0][1]})
    return found and found.filename.removesuffix(".gguf")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("A-3B-Q4_K_M A-3B-Q8_0 mmproj-F32 mmproj-BF16 mmproj-F16 mmproj-Q8_0", "mmproj-F16"),
        ("A-3B-UD-Q4_K_XL mmproj-F32 mmproj-BF16 mmproj-Q8_0", "mmproj-BF16"),
        ("A-3B.Q4_K_M A-3B.mmproj-f32 A-3B.mmproj-Q8_0", "A-3B.mmproj-Q8_0"),
        ("A-3B-Q4_0 A-7B-Q4_0 mmproj-A-7B-f16 mmproj-A-3B-Q8_0", "mmproj-A-3B-Q8_0"),
        ("a-q4_0 B-Q4_0 A-f16-mmproj mmproj-F16", "A-f16-mmproj"),
        ("A-Q4_0=A B-Q4_0=B mmproj-F16=B mmproj-BF16=A", "mmproj-BF16"),
        ("A-Q4_0 mmproj-model-f16", "mmproj-model-f16"),
        ("model mmproj-A-f16", "mmproj-A-f16"),
        ("Q4_K_M/A-Q4_K_M mmproj-F16", "mmproj-F16"),
        ("A-3B-Q4_0 A-7B-Q4_0 mmproj-A-7B-f16", None),
        ("A-Q4_0 other/B-Q4_0 other/mmproj-F16", None),
    ],
)
def test_which_file_is_a_model_s_own(tmp_path, names, expected):
    assert found_among(tmp_path, names) == expected


@pytest.mark.parametrize(
    "names", ["A-Q4_0 B-Q4_0 mmproj-F16", "A-Q4_0=A B-Q4_0=B mmproj-F16=B", "A-Q4_0 mmproj-C-f16 mmproj-D-f16"]
)
def test_the_choices_are_listed_where_it_is_not_clear(tmp_path, names):
    with pytest.raises(ModelError, match=r"with the option mmproj: .*mmproj-(F16|D-f16)\.gguf"):
        found_among(tmp_path, names)
