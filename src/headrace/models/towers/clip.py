"""CLIP's vision transformer: SigLIP's, with a class token and a norm before the first layer."""

from collections.abc import Mapping

import numpy as np

from headrace.media.decoded import Pixels
from headrace.models.blocks import layer_norm
from headrace.models.towers.blocks import constant
from headrace.models.towers.pixels import Preprocessor
from headrace.models.towers.siglip import Siglip
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats, as_floats
from headrace.weights.tensor import Tensors

_CLASS, _POSITIONS = "vision_model.embeddings.class_embedding", "vision_model.embeddings.position_embedding.weight"


class Clip(Siglip):
    """Patches have no bias, so the class token can be a patch of zeros whose position holds its embedding."""

    defaults = Siglip.defaults | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    num_class_rows = 1

    def embed(self, g: Builder, patches: Value) -> Value:
        return layer_norm(g.at("pre_layrnorm"), super().embed(g, patches), self.hidden, self.eps)

    def inputs(self, tile: Pixels, preprocessor: Preprocessor) -> Floats:
        return np.pad(super().inputs(tile, preprocessor), ((1, 0), (0, 0)))

    def tensors(self, stored: Tensors, others: Mapping[str, str]) -> Tensors:
        own = super().tensors(stored, others)
        if _CLASS in own and _POSITIONS in own and own[_CLASS].shape == own[_POSITIONS].shape[1:]:
            positions = as_floats(own[_POSITIONS]).whole()
            positions[0] += as_floats(own.pop(_CLASS)).whole()
            own[_POSITIONS] = constant(positions)
        else:
            own.pop(_POSITIONS, None)  # so that the checkpoint is refused
        return own
