"""Describes an image with Qwen2-VL or Qwen2.5-VL: transformers runs the encoder, and Headrace the language model.

pip install torch torchvision transformers pillow
python examples/describe_image.py Qwen/Qwen2-VL-2B-Instruct photo.jpg
"""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from headrace import LLM, SamplingParams


def embedded_prompt(model: Any, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """From the processor's `inputs` for one prompt. Image tokens get the encoder's rows and three-axis positions."""
    token_ids, grids = inputs["input_ids"], inputs["image_grid_thw"]
    is_image = token_ids == model.config.image_token_id
    with torch.no_grad():
        embeddings = model.get_input_embeddings()(token_ids)
        embeddings[is_image] = torch.cat(model.model.get_image_features(inputs["pixel_values"], grids).pooler_output)
    positions, _ = model.model.get_rope_index(token_ids, mm_token_type_ids=is_image.int(), image_grid_thw=grids)
    return {"prompt_token_ids": token_ids[0], "prompt_embeds": embeddings[0], "position_ids": positions}


def main(name: str, image: str) -> None:
    content = [{"type": "image", "path": image}, {"type": "text", "text": "Describe this image."}]
    inputs = transformers.AutoProcessor.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    prompt = embedded_prompt(transformers.AutoModelForImageTextToText.from_pretrained(name), inputs)
    for delta in LLM(name, quantization="int8").stream(prompt, SamplingParams(max_tokens=200)):
        print(delta.text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
