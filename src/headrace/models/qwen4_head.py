"""Qwen4's head for multi-token prediction, which reads the residual streams and has a mixer of its own."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from headrace.models.blocks import linear
from headrace.models.draft_head import ONE_LAYER_HEAD, DraftHead, float_matrix, split_joint_projection
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.tensor import Tensor, Tensors

if TYPE_CHECKING:
    from headrace.models.qwen4 import Qwen4


def _build(network: "Qwen4", g: Builder, embedding: Value, state: Value) -> tuple[Value, Value]:
    hidden, streams = network.shape.hidden, network.streams
    embedding = network.norm(g.at("pre_fc_norm_embedding"), embedding)
    embedding = linear(g.at("fc_embedding"), embedding, hidden, hidden, bias=False)
    state = network.norm_streams(g.at("pre_fc_norm_hidden"), state)
    state = linear(g.at("fc_hidden"), state, streams, streams, bias=False)
    index = network.shape.num_layers  # which has no n-grams
    network.kinds = ["full_attention"] * (index + 1)
    x = network.layer(g.at("layers.0"), g.add(g.repeat(embedding, streams.size // hidden.size), state), index)
    return x, network.read(g.at("hyper_connection_mixer"), x)[0]


def _rearrange(tensors: Tensors) -> None:
    """`fc_hidden` reads each stream by itself, which makes it a block-diagonal matrix over all of them."""
    split_joint_projection(tensors)
    matrix, norm = float_matrix(tensors.get("mtp.fc_hidden.weight")), tensors.get("mtp.pre_fc_norm_hidden.weight")
    if not (matrix and norm and len(norm.shape) == 1):
        return
    size, width = matrix.shape[0], norm.shape[0]
    if not size or matrix.shape[1] != size or width % size:
        return  # matching the tensors then names it

    def read(first: int, count: int) -> NDArray[Any]:
        block, numbers = matrix.whole(), np.arange(first, first + count)
        rows = np.zeros((count, width // size, size), block.dtype)
        rows[np.arange(count), numbers // size] = block[numbers % size]
        return rows.reshape(count, width)

    tensors["mtp.fc_hidden.weight"] = Tensor(matrix.dtype, (width, width), read)


HEAD = DraftHead(
    build=_build,
    state_reader="model.hyper_connection_mixer",
    gguf_names={
        **ONE_LAYER_HEAD.gguf_names,
        "hc_head_norm": "hyper_connection_mixer.hc_norm",
        "hc_head_down": "hyper_connection_mixer.input_mix_weight_down",
        "hc_head_up": "hyper_connection_mixer.input_mix_weight_up",
    },
    rearrange=_rearrange,
)
