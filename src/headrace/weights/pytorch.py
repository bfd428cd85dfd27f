"""Tensors from PyTorch: a pytorch_model.bin file, or a model in memory. Only these paths import torch."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.errors import ModelError
from headrace.core.text_files import LFS_SIGNATURE, lfs_message
from headrace.weights.tensor import Tensor, dtype_of

_FIRST_SAFE_TORCH = (2, 6)  # before it, the weights-only loader could be made to run code (CVE-2025-32434)


def read_file(path: Path) -> dict[str, Tensor]:
    try:
        import torch
    except ImportError:
        raise ModelError(
            f"Reading {path} needs PyTorch, which is not installed. Run `pip install torch`, or use safetensors."
        ) from None
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _FIRST_SAFE_TORCH:
        raise ModelError(f"PyTorch {torch.__version__} cannot read {path} safely. Upgrade it to 2.6 or later.")
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_SIGNATURE)) == LFS_SIGNATURE:
                raise ModelError(lfs_message(path))
        return from_state_dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except ModelError:
        raise
    except Exception as error:  # unpickling can fail in any way
        raise ModelError(
            f"{path} is truncated or damaged, or holds more than tensors ({type(error).__name__}). "
            "Download it again, or use a safetensors checkpoint."
        ) from None


def from_state_dict(state: Mapping[str, Any]) -> dict[str, Tensor]:
    import torch

    def wrap(name: str, tensor: torch.Tensor) -> Tensor:
        if tensor.is_meta:
            raise ModelError(
                f"The tensor {name} is on the meta device, so it has no values. Load the model's weights first."
            )
        dtype = str(tensor.dtype).removeprefix("torch.")

        def read(first: int, count: int) -> NDArray[Any]:
            rows = torch.atleast_1d(tensor.detach())[first : first + count].cpu().contiguous()
            return np.array(rows.reshape(-1).view(torch.uint8).numpy()).view(dtype_of(dtype)).reshape(rows.shape)

        return Tensor(dtype, tuple(tensor.shape), read)

    return {str(name): wrap(name, tensor) for name, tensor in state.items()}
