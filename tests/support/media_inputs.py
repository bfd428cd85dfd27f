"""A SmolVLM for load_format="dummy", with a token for each byte, and files to give it."""

import base64
import io
import json

import numpy as np
import tokenizers
from PIL import Image

from support import seeded

# Like LLaVA's, it shows nothing of a message whose content is a string.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% elif part['type'] == 'image' %}<image>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SLOT, NUM_ROWS = 259, 4  # the id of <image>, and how many of it a tile has


def write_dummy_vlm(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "llama", "vocab_size": 272, "max_position_embeddings": 1024, **sizes}
    vision = {"image_size": 32, "patch_size": 8, **sizes}
    files = {
        "config.json": {"model_type": "idefics3", "scale_factor": 2, "text_config": text, "vision_config": vision},
        "preprocessor_config.json": {"size": {"longest_edge": 32}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        "chat_template.json": {"chat_template": TEMPLATE},
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    seeded.write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<image>"])  # which is not flagged as special
    tokenizer.add_special_tokens(["<fake_token_around_image>", "<global-img>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def pixels(seed, size=32):
    return np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8)


def png(seed, size=32):
    Image.fromarray(pixels(seed, size)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encoded(seed, size=32):
    return base64.b64encode(png(seed, size)).decode()


def data_url(seed, size=32):
    return f"data:image/png;base64,{encoded(seed, size)}"
