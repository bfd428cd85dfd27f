"""The scales that a checkpoint brings for an 8-bit cache."""

import re

import numpy as np

from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS
from headrace.weights.tensor import Tensors

_SCOPE = r"(.*\.(?:self_attn|attn|attention))"
_SCALE = re.compile(_SCOPE + r"\.(?:(?:\w+_proj\.)?(k|v|kv)_scale|(k|v)_proj\.output_scale)")
# Queries and attention weights stay float32, and the cache is symmetric.
_UNUSED = re.compile(_SCOPE + r"\.(?:\w+_proj\.)?(?:q_scale|prob_scale|prob_output_scale|\w+_zero_point|output_scale)")


def take_cache_scales(name: str, tensors: Tensors) -> dict[tuple[str, str], float]:
    """Removes them from `tensors`. They are keyed by the attention's scope and "k" or "v"."""
    scales = {}
    for stored in [stored for stored in tensors if stored.endswith(("_scale", "_zero_point"))]:
        if match := _SCALE.fullmatch(stored):
            tensor = tensors.pop(stored)
            values = tensor.whole().astype(np.float32) if tensor.dtype in FLOAT_FORMATS else np.empty(0)
            if not (values.size and np.isfinite(values).all()):
                raise ModelError(f"The tensor {stored} of {name} is not a finite scale. Download the checkpoint again.")
            for part in match[2] or match[3]:  # the largest of the heads' clips none; below 0 means uncalibrated
                scales[match[1].replace(".self_attn.attn", ".self_attn"), part] = max(0.0, float(values.max()))
        elif _UNUSED.fullmatch(stored) and ".weight_" not in stored:
            del tensors[stored]
    return scales
