"""A head for multi-token prediction: from the model's state at one token, and the next token, to the one after that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from headrace.core.weight import FLOAT_FORMATS, Quantized
from headrace.models.blocks import linear
from headrace.models.decoder import Decoder
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import as_floats
from headrace.weights.tensor import Tensor, Tensors


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """Its tensors are under `mtp.`, and it uses the model's own embedding and output matrix."""

    # From the family's network, the scope `mtp`, the next token's embedding and the state. It gives the state for a
    # further draft, and the output matrix's input. Its attention is given a window, and loses any indexer.
    build: Callable[[Any, Builder, Value, Value], tuple[Value, Value]]
    state_reader: str  # the scope of the model whose first op reads the state
    gguf_names: Mapping[str, str] = field(default_factory=dict)  # from a stem under `nextn.` to one under `mtp.`
    rearrange: Callable[[Tensors], None] = lambda tensors: None  # the head's, into those that `build` asks for


def _build_one_layer(network: Decoder, g: Builder, embedding: Value, state: Value) -> tuple[Value, Value]:
    hidden = network.shape.hidden
    a, b = (
        linear(g.at(f"fc_{name}"), network.norm(g.at(f"pre_fc_norm_{name}"), x), hidden, hidden, bias=False)
        for name, x in (("embedding", embedding), ("hidden", state))
    )
    network.kinds = ["full_attention"]
    x = network.norm(g.at("norm"), network.layer(g.at("layers.0"), g.add(a, b), 0))
    return x, x


def float_matrix(tensor: Tensor | None) -> Tensor | None:
    """So that its columns can be moved. None if it is no matrix of weights."""
    if not tensor or len(tensor.shape) != 2:
        return None
    return (
        as_floats(tensor) if isinstance(tensor.dtype, Quantized) else tensor if tensor.dtype in FLOAT_FORMATS else None
    )


def split_joint_projection(tensors: Tensors) -> None:
    """`fc` reads the embedding and the state side by side, which is the sum of one product for each."""
    if joint := float_matrix(tensors.get("mtp.fc.weight")):
        width = joint.shape[1] // 2
        tensors["mtp.fc_embedding.weight"] = joint.each_row((width,), lambda rows: rows[:, :width])
        tensors["mtp.fc_hidden.weight"] = joint.each_row((joint.shape[1] - width,), lambda rows: rows[:, width:])


# One layer of full attention, which reads the model's output after its final norm.
ONE_LAYER_HEAD = DraftHead(
    build=_build_one_layer,
    state_reader="lm_head",
    gguf_names={
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    },
    rearrange=split_joint_projection,
)
