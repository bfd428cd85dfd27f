"""Tiny checkpoints of Qwen2-Audio and Qwen3-ASR. As in seeded.py, alter no value."""

import numpy as np
import tokenizers

from support import seeded

# The slot, and what opens and closes a clip.
TOKENS = {
    "qwen2_audio": ("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"),
    "qwen3_asr": ("<|audio_pad|>", "<|audio_start|>", "<|audio_end|>"),
}
PLACEHOLDERS = {name: opening + slot + closing for name, (slot, opening, closing) in TOKENS.items()}
ENCODER = {"d_model": 40, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 56}
_WIDTH, _FFN, _CHANNELS = ENCODER["d_model"], ENCODER["encoder_ffn_dim"], 6


def write_model(folder, name, text_config):
    layer = {f"self_attn.{part}_proj": (_WIDTH, _WIDTH) for part in ("q", "k", "v", "out")}
    layer |= {"fc1": (_FFN, _WIDTH), "fc2": (_WIDTH, _FFN)}
    layer |= {"self_attn_layer_norm": (_WIDTH,), "final_layer_norm": (_WIDTH,)}
    modules = {f"layers.{index}.{part}": shape for index in range(2) for part, shape in layer.items()}
    output = (text_config["hidden_size"], _WIDTH)
    if name == "qwen2_audio":
        modules |= {"conv1": (_WIDTH, 128, 3), "conv2": (_WIDTH, _WIDTH, 3), "embed_positions": (1500, _WIDTH)}
        modules["layer_norm"] = (_WIDTH,)
        projector, unbiased = {"linear": output}, ("k_proj", "embed_positions")
    else:
        modules |= {f"conv2d{number}": (_CHANNELS, _CHANNELS if number > 1 else 1, 3, 3) for number in (1, 2, 3)}
        modules |= {"conv_out": (_WIDTH, 16 * _CHANNELS), "ln_post": (_WIDTH,)}
        projector, unbiased = {"linear_1": (_WIDTH, _WIDTH), "linear_2": output}, ("conv_out",)
    tensors = seeded.tensors_of(text_config)
    for scope, shapes in (("audio_tower", modules), ("multi_modal_projector", projector)):
        for module, shape in shapes.items():
            weight, bias = f"{scope}.{module}.weight", f"{scope}.{module}.bias"
            tensors[weight] = seeded.tensor(weight, shape) / np.float32(4 if len(shape) > 2 else 1)
            if not module.endswith(unbiased):
                tensors[bias] = seeded.tensor(bias, shape[:1])
    audio_config = ENCODER | {"downsample_hidden_size": _CHANNELS}
    config = {"model_type": name, "text_config": text_config, "audio_config": audio_config}
    seeded.write_tokenizer(seeded.write_checkpoint(folder, config, tensors))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(TOKENS[name]))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
