"""LoRA adapters with random float32 weights on all of a model's projections."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from headrace import LoRARequest
from headrace.core.options import EngineOptions
from headrace.loading.model import Model

RANK = 16


def write_adapters(base: Path | str, folder: Path, count: int) -> list[LoRARequest]:
    """Those after the eighth share their tensors' file, and differ in alpha."""
    shapes = {
        name: shape
        for name, shape in Model(EngineOptions(model=str(base))).adapter_targets.shapes.items()
        if "proj" in name
    }
    for index in range(count):
        (own := folder / str(index)).mkdir()
        (own / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 16 + index}))
        if index >= 8:
            (own / "adapter_model.safetensors").symlink_to(folder / str(index % 8) / "adapter_model.safetensors")
            continue
        rng = np.random.default_rng(index)
        tensors = {
            f"base_model.model.{name}.lora_{half}.weight": 0.01 * rng.standard_normal(shape, np.float32)
            for name, (outputs, inputs) in shapes.items()
            for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        }
        save_file(tensors, own / "adapter_model.safetensors")
    return [LoRARequest(str(index), 1 + index, folder / str(index)) for index in range(count)]
