"""MXFP4 as safetensors files store it. It is read as GGUF's blocks, which the kernels hold at their stored size."""

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.weights.gguf.blocks import BLOCK_TYPES
from headrace.weights.records import Bytes
from headrace.weights.tensor import Tensor, Tensors, put

_MXFP4 = next(kind for kind in BLOCK_TYPES.values() if kind.name == "MXFP4")
_CODE_BYTES = _MXFP4.num_values // 2
_NOT_A_NUMBER = 255  # among the exponents


def join_mxfp4(tensors: Tensors) -> Tensors:
    """NAME_blocks [expert, outputs, groups, 16] and NAME_scales [expert, outputs, groups] become NAME."""
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_proj_blocks")]:
        codes, exponents = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
        if exponents is None:
            raise ModelError(f"{show(name + '_scales')} is missing. Check that the download is complete.")
        has_shape = len(exponents.shape) == 3 and codes.shape == (*exponents.shape, _CODE_BYTES)
        if not has_shape or {codes.dtype, exponents.dtype} != {"uint8"}:
            raise ModelError(
                f"{show(name)} has blocks of {codes.dtype} {list(codes.shape)} and scales of {exponents.dtype} "
                f"{list(exponents.shape)}, where MXFP4 has 16 bytes for each byte of scale. Download it again."
            )
        put(tensors, name, mxfp4_tensor(name, codes, exponents))
    return tensors


def mxfp4_tensor(name: str, codes: Tensor, exponents: Tensor) -> Tensor:
    """From codes [..., groups, 16] and exponents [..., groups]."""

    def read(first: int, count: int) -> Bytes:
        scales = exponents.read(first, count)
        if (scales == _NOT_A_NUMBER).any():
            raise ModelError(f"{show(name)} has scales that are not finite. Download the checkpoint again.")
        blocks = np.empty((*scales.shape, _MXFP4.num_bytes), np.uint8)
        blocks[..., 0] = scales
        # Here byte j holds the values 2j and 2j + 1, and in GGUF the values j and j + 16, the first in its low half.
        words = codes.read(first, count).view("<u4")
        for half in range(2):
            low, high = (_spread(words[..., index]) for index in (half, half + 2))
            blocks[..., 1 + 8 * half : 9 + 8 * half] = (low | high << 4)[..., None].view(np.uint8)
        return blocks.reshape(*scales.shape[:-1], -1)

    return Tensor(_MXFP4.format, (*exponents.shape[:-1], exponents.shape[-1] * _MXFP4.num_values), read)


def _spread(words: NDArray[np.uint32]) -> NDArray[np.uint64]:
    """Each of a word's eight nibbles in a byte of its own."""
    wide = words.astype(np.uint64)
    for shift, mask in ((16, 0x0000FFFF0000FFFF), (8, 0x00FF00FF00FF00FF), (4, 0x0F0F0F0F0F0F0F0F)):
        wide |= wide << np.uint64(shift)
        wide &= np.uint64(mask)
    return wide
