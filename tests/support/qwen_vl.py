"""Tiny Qwen checkpoints with towers, and what transformers makes of their images and video."""

import copy
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from headrace import SamplingParams
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.loading.towers import ModelTower
from support.checkpoints import COMMON, CONFIGS, randomize, write_byte_tokenizer

TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
START_ID, END_ID, IMAGE_ID, VIDEO_ID = range(263, 267)
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
PARAMS = SamplingParams(
    temperature=0, max_tokens=5, logprobs=0, ignore_eos=True, logit_bias={IMAGE_ID: -100, VIDEO_ID: -100}
)


def _rope(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*sections], **others}}


_TEXT = {"hidden_size": 96, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 3} | _rope(4, 2, 2)
_VIT = {"depth": 3, "num_heads": 2, "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 96}
_VIT3 = _VIT | {"num_position_embeddings": 49}
_DEEPSTACK = _VIT3 | {"deepstack_visual_indexes": [1, 2]}
_HYBRID = {"hidden_size": 96} | _rope(4, 2, 2, partial_rotary_factor=0.5)
MODELS = {
    "qwen2_vl": (_TEXT, {"depth": 2, "num_heads": 2, "embed_dim": 64, "mlp_ratio": 2, "hidden_size": 96}),
    "qwen2_5_vl": (_TEXT, _VIT | {"fullatt_block_indexes": [1], "tokens_per_second": 2}),
    "qwen3_vl": (_TEXT, _DEEPSTACK),
    # Its last tap is added after its last layer.
    "qwen3_vl_moe": (
        _TEXT | {"num_hidden_layers": 2, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 36},
        _DEEPSTACK,
    ),
    "qwen3_5": (CONFIGS["qwen3.5"][1] | _HYBRID, _VIT3),
    "qwen3_5_moe": (CONFIGS["qwen3.5-moe"][1] | _HYBRID, _VIT3),
    "qwen4": (CONFIGS["qwen4"][1] | _HYBRID, _VIT3),
    **dict.fromkeys(("qwen4_moe", "qwen4_exp"), (CONFIGS["qwen4-moe"][1] | _HYBRID, _VIT3)),
}


def processor_settings(name):
    """As the publisher has them."""
    if name.startswith("qwen2"):
        colors = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
        return {"preprocessor_config": colors | {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12845056}}
    shared = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": 16}
    return {
        "preprocessor_config": shared | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
        "video_preprocessor_config": shared | {"size": {"shortest_edge": 4096, "longest_edge": 25165824}},
    }


def add_processor(folder, name):
    """`folder` has a tokenizer, which gets the tokens that stand for media."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    for stem, settings in processor_settings(name).items():
        (folder / f"{stem}.json").write_text(json.dumps(settings))


def write_model(folder, name, **saving):
    text, vision = copy.deepcopy(MODELS[name])
    ids = {"vision_start_token_id": START_ID, "vision_end_token_id": END_ID}
    ids |= {"image_token_id": IMAGE_ID, "video_token_id": VIDEO_ID}
    config = transformers.AutoConfig.for_model(name, text_config=COMMON | text, vision_config=vision, **ids)
    model = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config).eval()
    randomize(model)
    with torch.no_grad():
        model.model.visual.patch_embed.proj.weight /= 10  # randomize() takes its last axis for all its inputs
    model.save_pretrained(folder, **saving)
    write_byte_tokenizer(folder)
    add_processor(folder, name)
    return model


def model_tower(model, **options):
    return ModelTower(Model(EngineOptions(model=str(model), **options)))


def tower_of(model, **options):
    return model_tower(model, **options).tower


def picture(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 7 + 2, width // 7 + 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def image_processor(name, **overrides):
    return transformers.Qwen2VLImageProcessorPil(**processor_settings(name)["preprocessor_config"] | overrides)


def logprobs_of(result):
    output = result.outputs[0]
    return [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]


def their_logprobs(model, result, **media):
    """Of the tokens that we generated, after our prompt's."""
    tokens = list(result.outputs[0].token_ids)
    ids = torch.tensor([[*result.prompt_token_ids, *tokens]])
    kinds = (ids == IMAGE_ID).int() + 2 * (ids == VIDEO_ID).int()
    with torch.no_grad():
        logits = model(input_ids=ids, mm_token_type_ids=kinds, **media).logits[0, -len(tokens) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens]
