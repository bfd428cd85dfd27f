"""Tiny checkpoints of Qwen2-Audio and Qwen3-ASR, with the processors that transformers has for them."""

import json

import numpy as np
import tokenizers
import torch
import transformers

from support.checkpoints import COMMON, edit_tensors, randomize, write_byte_tokenizer
from support.seeded_qwen_audio import ENCODER, PLACEHOLDERS, TOKENS

SLOT_ID = 263
_TEXT = COMMON | {"num_key_value_heads": 2, "head_dim": 12}
# It has what is odd in the publisher's: a system turn in any case, and nothing of a user's turn but its sounds.
_ASR_TEMPLATE = (
    "<|im_start|>system\n{% for m in messages if m.role == 'system' %}"
    "{{ m.content if m.content is string else m.content[0].text }}{% endfor %}<|im_end|>\n<|im_start|>user\n"
    "{% for m in messages if m.content is not string %}{% for part in m.content if part.type == 'audio' %}"
    f"{PLACEHOLDERS['qwen3_asr']}"
    "{% endfor %}{% endfor %}<|im_end|>\n<|im_start|>assistant\n"
    "{% if messages[-1].role == 'assistant' %}{{ messages[-1].content[0].text }}{% endif %}"
)


def write_model(folder, name):
    """Returns transformers' model and processor."""
    is_asr = name == "qwen3_asr"
    encoder = ENCODER | ({"downsample_hidden_size": 6, "output_dim": 72} if is_asr else {})
    config = transformers.AutoConfig.for_model(name, text_config=dict(_TEXT), audio_config=encoder)
    config.audio_token_id, config.pad_token_id = SLOT_ID, 0
    model = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config).eval()
    randomize(model)
    with torch.no_grad():
        for kernel in (weight for weight in model.parameters() if weight.ndim > 2):
            kernel *= 2 * (3 / kernel[0].numel()) ** 0.5  # randomize() takes its last axis for all its inputs
    model.save_pretrained(folder)

    write_byte_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(TOKENS[name]))
    backend.add_tokens(["<asr_text>"])
    named = dict(zip(("audio_token", "audio_bos_token", "audio_eos_token"), TOKENS[name], strict=True))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", pad_token="<|endoftext|>", extra_special_tokens=named
    )
    if is_asr:
        processor = transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(), tokenizer, _ASR_TEMPLATE)
    else:
        processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(128), tokenizer)
    processor.save_pretrained(folder)
    return model, processor


def to_first_layout(folder):
    """Makes a Qwen3-ASR checkpoint one of its first release, which transformers does not read."""
    config = json.loads((folder / "config.json").read_text())
    del config["text_config"]["rope_parameters"]
    rope = {"interleaved": True, "mrope_interleaved": True, "mrope_section": [2, 2, 2], "rope_type": "default"}
    config["text_config"] |= {"rope_scaling": rope, "rope_theta": 1e4}
    outer = {name: config[name] for name in ("model_type", "architectures")}
    (folder / "config.json").write_text(json.dumps(outer | {"thinker_config": config}))

    def rename(tensors):
        for name in list(tensors):
            first = name.removeprefix("model.").replace("language_model.", "model.")
            tensors["thinker." + first.replace("multi_modal_projector.linear_", "audio_tower.proj")] = tensors.pop(name)
        tensors["thinker.lm_head.weight"] = tensors["thinker.model.embed_tokens.weight"].clone()

    edit_tensors(folder, rename)


def sound(num_samples, seed=0):
    """A gliding tone and noise, in bursts."""
    time = np.arange(num_samples) / 16000
    tone = np.sin(2 * np.pi * (200 + 70 * seed + 90 * time) * time)
    noise = np.random.default_rng(seed).normal(size=num_samples)
    return ((0.3 * tone + 0.03 * noise) * np.cos(7 * time) ** 2).astype(np.float32)
