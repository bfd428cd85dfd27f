"""Qwen2.5-VL and Qwen3-VL with their towers, as seeded.py makes checkpoints."""

import numpy as np
import tokenizers

from support import seeded

_WIDTH, _FFN, _PATCH = 64, 96, 4
_VISION = {"depth": 2, "num_heads": 2, "hidden_size": _WIDTH, "intermediate_size": _FFN, "patch_size": _PATCH}
_VISION |= {"window_size": 24, "fullatt_block_indexes": [1]}
_VISION |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 25}


def write_model(folder, model_type, text_config):
    """Returns a prompt with an image and a video."""
    shapes = _tower_shapes(model_type == "qwen3_vl", text_config["hidden_size"])
    tensors = {f"visual.{name}": seeded.tensor(name, shape) for name, shape in shapes.items()}
    config = {"model_type": model_type, "text_config": text_config, "vision_config": _VISION}
    seeded.write_checkpoint(folder, config, tensors | seeded.tensors_of(text_config))
    seeded.write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")])
    tokenizer.save(str(folder / "tokenizer.json"))
    media = {"image": (56, 64, 3), "video": (3, 16, 24, 3)}
    return {
        "prompt": "".join(f"See <|vision_start|><|{kind}_pad|><|vision_end|>." for kind in media),
        "multi_modal_data": {kind: seeded.random_array(kind, shape, np.uint8) for kind, shape in media.items()},
        "mm_processor_kwargs": {"do_resize": False},  # Pillow's rounding is not ours to pin
    }


def _tower_shapes(is_qwen3, out_width):
    joined = 4 * _WIDTH
    block = {"attn.qkv": (3 * _WIDTH, _WIDTH), "attn.proj": (_WIDTH, _WIDTH), "norm1": (_WIDTH,), "norm2": (_WIDTH,)}
    modules = {"patch_embed.proj": (_WIDTH, 6 * _PATCH**2)}
    if is_qwen3:
        block |= {"mlp.linear_fc1": (_FFN, _WIDTH), "mlp.linear_fc2": (_WIDTH, _FFN)}
        for scope, normed in (("merger", _WIDTH), ("deepstack_merger_list.0", joined)):
            merger = {"norm": (normed,), "linear_fc1": (joined, joined), "linear_fc2": (out_width, joined)}
            modules |= {f"{scope}.{name}": shape for name, shape in merger.items()}
        modules["pos_embed"] = (25, _WIDTH)
    else:
        block |= {"mlp.gate_proj": (_FFN, _WIDTH), "mlp.up_proj": (_FFN, _WIDTH), "mlp.down_proj": (_WIDTH, _FFN)}
        modules |= {"merger.ln_q": (_WIDTH,), "merger.mlp.0": (joined, joined), "merger.mlp.2": (out_width, joined)}
    modules |= {f"blocks.{index}.{name}": shape for index in range(2) for name, shape in block.items()}
    unbiased = ("pos_embed",) if is_qwen3 else ("patch_embed.proj", "norm1", "norm2", "ln_q")
    biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if not name.endswith(unbiased)}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases
