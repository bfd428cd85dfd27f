"""LLaVA: a small MLP over the hidden states of CLIP or SigLIP, for one tile."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from headrace.core.media import MediaItem
from headrace.core.weight import Axis
from headrace.media.decoded import Pixels
from headrace.models.blocks import linear
from headrace.models.config import Fields
from headrace.models.towers.blocks import constant, section
from headrace.models.towers.clip import Clip
from headrace.models.towers.pixels import BICUBIC, CLIP_MEAN, CLIP_STD, HALVES, Preprocessor, padded
from headrace.models.towers.siglip import Siglip
from headrace.models.towers.tower import Encoding, Expansion, Pass, Tower, TowerFamily, TowerFiles
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats, as_floats
from headrace.weights.tensor import Tensors

_VITS: dict[str, type[Siglip]] = {"clip_vision_model": Clip, "siglip_vision_model": Siglip}
_FIRST = "multi_modal_projector.linear_1"
# An image that is thinner or longer than this is cut or shrunk first, or else its copy would take gigabytes.
_MAX_ASPECT, _MAX_PADDED_EDGE = 200, 4096


class Llava(Tower):
    defaults: ClassVar[dict[str, Any]] = {
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "image_size": 336,
            "patch_size": 14,
        },
    }

    def __init__(self, files: TowerFiles) -> None:
        self.fields = fields = files.fields.with_defaults(**self.defaults)
        vision = section(fields, "vision_config", model_type=self.defaults["vision_config"]["model_type"])
        self.vit = vit = _VITS[vision.check.choice("model_type", vision.get("model_type"), _VITS)](vision)
        token = fields.check.text("image_token", files.settings["processor"].get("image_token", "<image>"))
        # A GGUF file has Llama's own vocabulary, without that token. No slot's embedding is read, so any will do.
        self.slot = "<unk>" if fields.get("vocab_size") == fields.get("image_token_index", 32000) else token
        self.placeholders, self.max_rows = {"image": token}, vit.num_rows
        self.width = Axis("hidden", fields.size("hidden_size"))
        name = "vision_feature_select_strategy"
        self.num_dropped = int(fields.check.choice(name, fields.get(name), ("default", "full")) == "default")
        self._taps = _feature_layers(fields, vit.num_layers)
        self._settings = settings = files.settings["image"]
        is_siglip = str(settings.get("image_processor_type", type(vit).__name__)).startswith("Siglip")
        self.preprocessor = Preprocessor(settings, BICUBIC, *((HALVES, HALVES) if is_siglip else (CLIP_MEAN, CLIP_STD)))
        size = settings.get("size", vit.tile_size)
        size = size if isinstance(size, Mapping) else {"height" if is_siglip else "shortest_edge": size}
        self._keeps_aspect = bool(size.get("shortest_edge"))
        edge = size.get("shortest_edge") or size.get("height")
        self.edge = settings.check.integer("size", edge, vit.tile_size, 2 * vit.tile_size)

    def option_names(self) -> Sequence[str]:
        return ()

    def expand(self, modality: str, medium: Pixels, options: Mapping[str, Any]) -> Expansion:
        tile, resize = self.vit.tile_size, self.preprocessor.resize
        if self._settings.flag("do_pad", False):
            side = min(max(medium.shape[:2]), _MAX_PADDED_EDGE)
            medium = resize(medium, *(max(1, length * side // max(medium.shape[:2])) for length in medium.shape[:2]))
            medium = padded(medium, side, side, [int(255 * mean) for mean in self.preprocessor.mean])
        height = width = self.edge
        if self._keeps_aspect:
            shorter = min(medium.shape[:2])
            medium = _middle(medium, _MAX_ASPECT * shorter)
            height, width = (int(self.edge * length / shorter) for length in medium.shape[:2])
        item = self.tile_item(_middle(resize(medium, height, width), tile))
        return Expansion(self.slot * item.num_rows, self.slot, [item])

    def tile_item(self, tile: Pixels) -> MediaItem:
        return MediaItem(modality="image", data=tile, num_rows=self.vit.num_rows - self.num_dropped)

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return {"tile": self._build}

    def tensors(self, stored: Tensors) -> Tensors:
        own = self.vit.tensors(stored, {name: name for name in ("multi_modal_projector.", "image_newline")})
        for name in list(own):
            layer = re.search(r"\.layers\.(\d+)\.", name)
            if ".post_layernorm." in name or (layer and max(self._taps) <= int(layer[1]) < self.vit.num_layers):
                del own[name]
        if len(self._taps) > 1 and (joined := own.pop(f"{_FIRST}.weight", None)):
            parts = np.array_split(as_floats(joined).whole(), len(self._taps), axis=-1)
            own |= {self._first_weight(index): constant(part) for index, part in enumerate(parts)}
        return own

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        return self.encode_tile(item.data)

    def encode_tile(self, tile: Pixels) -> Encoding:
        rows = yield Pass("tile", self.vit.inputs(tile, self.preprocessor))
        return rows[self.num_dropped :]

    def _build(self, g: Builder) -> Value:
        """The first matrix reads the tapped states side by side, which is a sum of its parts' products."""
        states, has_bias = (
            self.vit.hidden_states(g, max(self._taps)),
            self.fields.flag("multimodal_projector_bias", True),
        )
        bias = g.weight(f"{_FIRST}.bias", self.width) if has_bias else None
        products = [
            g.linear(
                states[tap], g.weight(self._first_weight(index), self.width, self.vit.hidden), None if index else bias
            )
            for index, tap in enumerate(self._taps)
        ]
        inner = g.act(reduce(g.add, products), self.fields.activation("gelu", "projector_hidden_act"))
        return linear(g.at("multi_modal_projector.linear_2"), inner, self.width, self.width, bias=has_bias)

    def _first_weight(self, index: int) -> str:
        return f"{_FIRST}.{index}.weight" if index else f"{_FIRST}.weight"


def _feature_layers(fields: Fields, num_layers: int) -> list[int]:
    """For each hidden state that is read, the count of layers before it."""
    given = fields.get("vision_feature_layer")
    listed = given if isinstance(given, list) and given else [given]
    indices = (fields.check.integer("vision_feature_layer", one, -num_layers - 1, num_layers) for one in listed)
    return [index % (num_layers + 1) for index in indices]


def _middle(pixels: Pixels, side: int) -> Pixels:
    top, left = (max(0, length - side) // 2 for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


TOWERS = [TowerFamily(model_types=("llava",), tower=Llava)]
