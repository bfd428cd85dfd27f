"""Tensors from PyTorch: a pytorch_model.bin file, or a model in memory. Only these paths import torch."""

import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.weights.stored import StoredFile, damaged
from headrace.weights.tensor import Tensor, dtype_of, is_plausible

_FIRST_SAFE_TORCH = (2, 6)  # before it, the weights-only loader could be made to run code (CVE-2025-32434)


def read_file(file: StoredFile) -> dict[str, Tensor]:
    path = file.path
    try:
        import torch
    except ImportError:
        raise ModelError(
            f"Reading {path} needs PyTorch, which is not installed. Run `pip install torch`, or use safetensors."
        ) from None
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _FIRST_SAFE_TORCH:
        raise ModelError(f"PyTorch {torch.__version__} cannot read {path} safely. Upgrade it to 2.6 or later.")
    file.read_opening(0)  # which explains a Git LFS pointer, or a file that cannot be read
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = torch.load(file.real_path, map_location="cpu", weights_only=True, mmap=_is_mappable(path))
    except ModelError:
        raise
    except Exception as error:  # unpickling can fail in any way
        raise damaged(path, f"it cannot be unpickled, or holds more than tensors ({type(error).__name__})") from None
    if not isinstance(state, dict):
        raise damaged(path, f"it holds a {type(state).__name__}, not named tensors")
    for name, tensor in state.items():
        if not (isinstance(name, str) and _is_stored_whole(tensor) and is_plausible(name, tensor.shape)):
            raise damaged(path, f"its entry {show(name)} is not a plain tensor with a name")
    return {name: _checked(tensor, file) for name, tensor in from_state_dict(state).items()}


def _checked(tensor: Tensor, file: StoredFile) -> Tensor:
    """PyTorch maps the file, so a tensor would follow whatever is written to it."""

    def read(first: int, count: int) -> NDArray[Any]:
        file.check_unchanged()  # reading past the end of a mapped file would end the process
        rows = tensor.read(first, count)
        file.check_unchanged()
        return rows

    return replace(tensor, read=read)


def _is_mappable(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            raise damaged(path, "it has been compressed since PyTorch wrote it")  # mapping would give wrong values
    return True


def _is_stored_whole(tensor: Any) -> bool:
    """A view can repeat a few bytes to any size."""
    import torch

    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and tensor.numel() * tensor.element_size() <= tensor.untyped_storage().nbytes()
    )


def from_state_dict(state: Mapping[str, Any]) -> dict[str, Tensor]:
    import torch

    def wrap(name: str, tensor: torch.Tensor) -> Tensor:
        if tensor.is_meta:
            raise ModelError(
                f"The tensor {name} is on the meta device, so it has no values. Load the model's weights first."
            )
        dtype = str(tensor.dtype).removeprefix("torch.")

        def read(first: int, count: int) -> NDArray[Any]:
            rows = torch.atleast_1d(tensor.detach())[first : first + count]
            rows = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
            return np.asarray(rows.reshape(-1).view(torch.uint8).numpy()).view(dtype_of(dtype)).reshape(rows.shape)

        return Tensor(dtype, tuple(tensor.shape), read)

    return {name: wrap(name, tensor) for name, tensor in state.items()}
