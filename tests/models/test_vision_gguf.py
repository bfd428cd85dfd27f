"""A GGUF model and its mmproj file give what the checkpoint does that they were converted from."""

import json

import gguf
import numpy as np
import pytest
from safetensors.torch import save_file
from support.checkpoints import PLAIN_TOKENS, SPECIAL_TOKENS, VOCAB_SIZE
from support.gguf_files import write_gguf
from support.scoring import bits
from support.vision import IDS, MODELS, TOKENS, ask, picture, placeholder, write_vision_model

from headrace import LLM

_OLD_NAMES = {"multi_modal_projector.linear_1": "mm.0", "multi_modal_projector.linear_2": "mm.2"}


def write_language_model(model, folder):
    source, config = folder / "language", model.config.text_config
    config.save_pretrained(source)
    (source / "tokenizer.json").write_text((folder / "tokenizer.json").read_text())
    tensors = {f"model.{name}": values for name, values in model.get_decoder().state_dict().items()}
    save_file(
        {name: t.clone() for name, t in (tensors | {"lm_head.weight": model.lm_head.weight}).items()},
        source / "model.safetensors",
    )
    vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [*sorted(vocab, key=vocab.get), *SPECIAL_TOKENS, *PLAIN_TOKENS, *TOKENS, "ab"]
    tokens += [f"[PAD{index}]" for index in range(VOCAB_SIZE - len(tokens))]
    kinds = [3 if token in (*SPECIAL_TOKENS, *TOKENS) else 1 for token in tokens]
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}
    if config.model_type == "gemma3_text":
        metadata["gemma3.attention.sliding_window_pattern"] = 2
    return write_gguf(source, folder / "gguf", metadata=metadata)[0]


def mmproj_tensors(model):
    """Named by the gguf package's own table, and changed as llama.cpp's converters change them."""
    names, kind = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 3), model.config.model_type
    for name, tensor in model.model.state_dict().items():
        values = np.atleast_1d(tensor.numpy())
        if name.startswith(("language_model.", "text_model.")) or ".head." in name:
            continue
        if kind == "gemma4":
            name = f"model.{name}".replace("model.vision_tower.encoder.", "vision_model.model.")
            name = name.replace(".linear.weight", ".weight").replace("_table", "_table.weight")
            if "input_proj" in name:
                values = values.reshape(-1, 4, 4, 3).transpose(0, 3, 1, 2)
        elif kind == "idefics3":
            name = f"model.{name}"
        else:
            name = name.replace("vision_tower.", "vision_tower.vision_model.").replace("_weight", ".weight")
            values = values + ("soft_emb_norm" in name)
        stem, _, part = name.rpartition(".")
        if kind.startswith("llava") and (".layers.2." in name or "post_layernorm" in name):
            continue
        if stem in _OLD_NAMES:
            yield f"{_OLD_NAMES[stem]}.{part}", values
        elif name == "image_newline":
            yield "model.image_newline", values
        elif "pre_layrnorm" in name:
            yield f"v.pre_ln.{part}", values
        else:
            yield (
                names.get_name(name, (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")),
                values,
            )


def write_mmproj(model, processor, path, projector, settings):
    vision, writer = model.config.vision_config, gguf.GGUFWriter(path, "clip")
    sizes = {
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.intermediate_size,
        "block_count": vision.num_hidden_layers,
        "attention.head_count": vision.num_attention_heads,
        "attention.layer_norm_epsilon": getattr(vision, "layer_norm_eps", 1e-6),
        "image_size": getattr(vision, "image_size", 224),
        "patch_size": vision.patch_size,
        "image_mean": list(processor.image_mean),
        "image_std": list(processor.image_std),
    }
    writer.add_string("clip.projector_type", projector)
    for key, value in (sizes | settings).items():
        writer.add_key_value(f"clip.vision.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, values in mmproj_tensors(model):
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("name", "projector", "settings"),
    [
        ("idefics3", "idefics3", {"preproc_image_size": 96}),
        ("llava", "mlp", {"block_count": 2}),
        ("llava_next", "mlp", {"block_count": 2, "image_grid_pinpoints": [24, 48, 48, 24, 48, 48, 72, 24, 24, 72]}),
        ("gemma3", "gemma3", {"projector.scale_factor": 2}),
        ("gemma4", "gemma4v", {}),
        ("gemma4-spans", "gemma4v", {}),
    ],
)
def test_as_the_original(tmp_path, monkeypatch, name, projector, settings):
    if name == "gemma3":  # no file records the scale of the scores
        monkeypatch.setitem(MODELS[name][1]["text_config"], "query_pre_attn_scalar", 32)
    model, processor = write_vision_model(tmp_path, name)
    path = write_language_model(model, tmp_path)
    write_mmproj(model, processor, path.with_name("mmproj-model-f32.gguf"), projector, settings)
    options = {"max_soft_tokens": 70} if projector == "gemma4v" else None
    original, converted = (
        ask(LLM(one, dtype="float32", num_threads=1), f"See {placeholder(name)}.", picture(50, 50), options)
        for one in (tmp_path, path)
    )
    assert converted.prompt_token_ids == original.prompt_token_ids
    assert set(IDS.values()) & set(converted.prompt_token_ids)
    for ours, expected in zip(bits(converted.outputs[0])[1], bits(original.outputs[0])[1], strict=True):
        assert ours == pytest.approx(expected, abs=0.001)
