"""Tiny random models that take images, with the processors that transformers has for them."""

import copy

import numpy as np
import torch
import transformers
from PIL import Image

from headrace import SamplingParams
from support.checkpoints import COMMON, CONFIGS, randomize, write_byte_tokenizer

TOKENS = [
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
]
IDS = {token: 263 + index for index, token in enumerate(TOKENS)}
PLACEHOLDERS = {"gemma3": "<start_of_image>", "gemma4": "<|image|>"}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_VIT = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 4}
_CLIP = _VIT | {"model_type": "clip_vision_model", "image_size": 24}
_SIGLIP = _VIT | {"model_type": "siglip_vision_model", "image_size": 26}  # which is not a whole count of patches
_GEMMA4 = _VIT | {"num_key_value_heads": 1, "head_dim": 24, "position_embedding_size": 256}
_CROP = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
_STRETCH = {"size": {"height": 26, "width": 26}}
_TILES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
_NEXT = {"image_grid_pinpoints": [[24, 48], [48, 24], [48, 48], [72, 24], [24, 72]]}
_ANY = {"image_grid_pinpoints": [[26 * rows, 26 * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]}
_LLAVA = {"image_token_index": IDS["<image>"]}
_IDEFICS = {"vision_config": _VIT | {"image_size": 32}, "image_token_id": IDS["<image>"], "scale_factor": 2}


def _text(name, **changes):
    model_type, settings = CONFIGS[name]
    return {"text_config": COMMON | settings | {"model_type": model_type, "pad_token_id": 0} | changes}


# Each has its model type, its config, and its image processor's class and settings.
MODELS = {
    "idefics3": ("idefics3", _text("llama") | _IDEFICS, "Idefics3", _TILES),
    "smolvlm": ("smolvlm", _text("llama") | _IDEFICS | {"scale_factor": 4}, "SmolVLM", _TILES),
    "llava": ("llava", _text("llama") | _LLAVA | {"vision_config": _CLIP}, "CLIP", _CROP),
    "llava-siglip": (
        "llava",
        _text("qwen2") | _LLAVA | {"vision_config": _SIGLIP, "vision_feature_layer": [-3, 3]},
        "Siglip",
        _STRETCH,
    ),
    "llava-padded": (
        "llava",
        _text("mistral")
        | _LLAVA
        | {"vision_config": _CLIP, "vision_feature_select_strategy": "full", "multimodal_projector_bias": False},
        "Llava",
        _CROP | {"do_pad": True},
    ),
    "llava_next": (
        "llava_next",
        _text("llama") | _LLAVA | _NEXT | {"vision_config": _CLIP},
        "LlavaNext",
        _CROP | _NEXT,
    ),
    "llava_onevision": (
        "llava_onevision",
        _text("qwen2") | _LLAVA | _ANY | {"vision_config": _SIGLIP, "vision_aspect_ratio": "anyres_max_4"},
        "LlavaOnevision",
        _STRETCH | _ANY,
    ),
    "gemma3": (
        "gemma3",
        _text("gemma3", final_logit_softcapping=None)
        | {"vision_config": _SIGLIP | {"image_size": 56}, "mm_tokens_per_image": 49}
        | {"image_token_index": IDS["<image_soft_token>"]},
        "Gemma3",
        {"size": {"height": 56, "width": 56}},
    ),
    "gemma4": (
        "gemma4",
        _text("gemma4")
        | {"vision_config": _GEMMA4 | {"use_clipped_linears": True}, "image_token_id": IDS["<|image|>"]},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
    "gemma4-spans": (
        "gemma4",
        _text("gemma4-moe", use_bidirectional_attention="vision", num_hidden_layers=3)
        | {"vision_config": _GEMMA4 | {"standardize": True}, "image_token_id": IDS["<|image|>"]},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
}


def placeholder(name):
    return PLACEHOLDERS.get(MODELS[name][0], "<image>")


def picture(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def write_vision_model(folder, name, **saving):
    """Returns transformers' model and image processor."""
    model_type, settings, processor_name, processor_settings = copy.deepcopy(MODELS[name])
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    randomize(model)
    generator = torch.Generator().manual_seed(1)
    for key, values in model.state_dict().items():
        if key.endswith(("put_min", "put_max")) and "k_proj" not in key:  # whose bounds stay infinite
            values.copy_((1 + torch.rand((), generator=generator)) * (1 if key.endswith("max") else -1))
        elif key.endswith(("std_bias", "std_scale")):
            values.normal_(1, 0.3, generator=generator)
        elif values.ndim == 4 or (model_type == "gemma4" and "q_norm" in key):  # whose scores have no other scale
            values /= 5
    model.save_pretrained(folder, **saving)
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil")(**processor_settings)
    processor.save_pretrained(folder)
    write_byte_tokenizer(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).backend_tokenizer
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("PLACEHOLDER", placeholder(name)))
    return model, processor


def ask(llm, text, images, options=None, **params):
    prompt = {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": options}
    settings = {"temperature": 0, "max_tokens": 6, "logprobs": 3, "ignore_eos": True} | params
    banned = dict.fromkeys(IDS.values(), -100)
    return llm.generate(prompt, SamplingParams(logit_bias=banned, **settings), use_tqdm=False)[0]
