"""Qwen3: each query and key head is normalised, and the head size is independent of the hidden size."""

from headrace.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    qk_norm = True
    defaults = Qwen2.defaults | {"head_dim": 128}
