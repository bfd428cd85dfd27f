"""SigLIP's vision transformer, which encodes square tiles of one size."""

from collections.abc import Mapping
from typing import Any, ClassVar

from headrace.core.weight import Axis
from headrace.media.decoded import Pixels
from headrace.models.blocks import layer_norm, linear
from headrace.models.config import MAX_LAYERS, Fields
from headrace.models.towers.blocks import embed_patches, flattened, head_size, own_tensors, self_attention
from headrace.models.towers.pixels import Preprocessor
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats
from headrace.weights.tensor import Tensors

_SCOPE = "vision_model"
# transformers 5 has dropped one level of the names.
_PREFIXES = dict.fromkeys(("vision_tower.vision_model.", "vision_tower.", "vision_model."), f"{_SCOPE}.")


class Siglip:
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    num_class_rows: ClassVar[int] = 0  # which come before the patches

    def __init__(self, vision: Fields) -> None:
        vision = vision.with_defaults(**self.defaults)
        if vision.size("num_channels", 3) != 3:
            vision.unsupported("num_channels", "images that are not RGB")
        self.hidden, self.ffn = (
            Axis("hidden", vision.size("hidden_size")),
            Axis("ffn", vision.size("intermediate_size")),
        )
        self.num_layers = vision.size("num_hidden_layers", high=MAX_LAYERS)
        self.head_dim = head_size(vision, self.hidden.size)
        self.eps, self.activation = vision.positive("layer_norm_eps"), vision.activation(self.defaults["hidden_act"])
        self.tile_size = vision.size("image_size", high=4096)
        self.patch_size = vision.size("patch_size", high=self.tile_size)
        self.side = self.tile_size // self.patch_size  # in patches
        self.num_rows = self.side**2 + self.num_class_rows

    def build(self, g: Builder) -> Value:
        last = self.hidden_states(g, self.num_layers)[-1]
        return layer_norm(g.at(f"{_SCOPE}.post_layernorm"), last, self.hidden, self.eps)

    def hidden_states(self, g: Builder, num_layers: int) -> list[Value]:
        """Before the first layer, and after each."""
        g = g.at(_SCOPE)
        states = [self.embed(g, g.input(3 * self.patch_size**2))]
        for layer in g.layers(num_layers, "encoder.layers"):
            states.append(self._layer(layer, states[-1]))
        return states

    def embed(self, g: Builder, patches: Value) -> Value:
        x = embed_patches(g.at("embeddings.patch_embedding"), patches, self.hidden.size, bias=not self.num_class_rows)
        table = g.weight("embeddings.position_embedding.weight", Axis("positions", self.num_rows), self.hidden)
        return g.add(x, g.lookup(table, by="position"))

    def inputs(self, tile: Pixels, preprocessor: Preprocessor) -> Floats:
        return preprocessor.patches(tile, self.patch_size)

    def tensors(self, stored: Tensors, others: Mapping[str, str]) -> Tensors:
        """`others` are the prefixes of the rest of the tower, as `own_tensors` takes them."""
        own = own_tensors(stored, {**_PREFIXES, **others})
        unused = (f"{_SCOPE}.head.", f"{_SCOPE}.embeddings.position_ids")
        return {
            name: flattened(tensor) if name.endswith("patch_embedding.weight") else tensor
            for name, tensor in own.items()
            if not name.startswith(unused)
        }

    def _layer(self, g: Builder, x: Value) -> Value:
        normed = layer_norm(g.at("layer_norm1"), x, self.hidden, self.eps)
        x = g.add(x, self_attention(g.at("self_attn"), normed, self.head_dim))
        normed = layer_norm(g.at("layer_norm2"), x, self.hidden, self.eps)
        inner = g.act(linear(g.at("mlp.fc1"), normed, self.ffn, self.hidden, bias=True), self.activation)
        return g.add(x, linear(g.at("mlp.fc2"), inner, self.hidden, self.ffn, bias=True))
