"""Gemma 3: SigLIP over one stretched tile, pooled to a fixed count of tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headrace.core.media import MediaItem
from headrace.core.weight import Axis
from headrace.media.decoded import Pixels
from headrace.models.gemma3 import IMAGE_TOKENS
from headrace.models.towers.blocks import constant, pooled, vision_section
from headrace.models.towers.pixels import BILINEAR, Preprocessor, check_option
from headrace.models.towers.siglip import Siglip
from headrace.models.towers.siglip_gguf import GEMMA3
from headrace.models.towers.tower import Encoding, Expansion, Pass, Tower, TowerFamily, TowerFiles
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats, as_floats
from headrace.weights.tensor import NUMBER_TYPES, Tensors

_PROJECTION = "multi_modal_projector.mm_input_projection_weight"
_SLOT_ID = 262144
_PAN_AND_SCAN = {
    "do_pan_and_scan": False,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Tower(Tower):
    def __init__(self, files: TowerFiles) -> None:
        fields, settings = files.fields, files.settings["image"]
        self._vit = vit = Siglip(vision_section(fields))
        self._preprocessor = Preprocessor(settings, BILINEAR)
        self._width = Axis("hidden", fields.size("hidden_size"))
        self._num_tokens = fields.size("mm_tokens_per_image", IMAGE_TOKENS, high=vit.num_rows)
        self._pool = vit.side // math.isqrt(self._num_tokens)
        if (vit.side // self._pool) ** 2 != self._num_tokens:
            fields.check.refuse("mm_tokens_per_image", self._num_tokens, f"the square of a divisor of {vit.side}")
        self._options = {name: settings.get(name, default) for name, default in _PAN_AND_SCAN.items()}
        # Many GGUF files end just before the slot's own token. No slot's embedding is read, so any token will do.
        self._slot = "<pad>" if fields.get("vocab_size") == _SLOT_ID else "<image_soft_token>"
        self.placeholders, self.max_rows = {"image": "<start_of_image>"}, vit.num_rows

    def option_names(self) -> Sequence[str]:
        return tuple(_PAN_AND_SCAN)

    def expand(self, modality: str, medium: Pixels, options: Mapping[str, Any]) -> Expansion:
        crops, side = _crops(medium, {**self._options, **options}), self._vit.tile_size
        text = f"\n\n<start_of_image>{self._slot * self._num_tokens}<end_of_image>\n\n"
        if crops:  # these are the words that the model was trained with
            listed = " ".join([text] * len(crops))
            text = f"Here is the original image {text} and here are some crops to help you see better {listed}"
        tiles = (self._preprocessor.resize(one, side, side) for one in (medium, *crops))
        items = [MediaItem(modality=modality, data=tile, num_rows=self._num_tokens, is_span=True) for tile in tiles]
        return Expansion(text, self._slot, items)

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return {"patches": self._vit.build, "projector": self._projector}

    def tensors(self, stored: Tensors) -> Tensors:
        own = self._vit.tensors(stored, {"multi_modal_projector.": "multi_modal_projector."})
        if matrix := own.get(_PROJECTION):  # which is stored as [inputs, outputs]
            own[_PROJECTION] = constant((matrix if matrix.dtype in NUMBER_TYPES else as_floats(matrix)).whole().T)
        return own

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        rows = yield Pass("patches", self._vit.inputs(item.data, self._preprocessor))
        return (yield Pass("projector", pooled(rows.reshape(self._vit.side, self._vit.side, -1), self._pool)))

    def _projector(self, g: Builder) -> Value:
        hidden = self._vit.hidden
        weight = g.weight("multi_modal_projector.mm_soft_emb_norm.weight", hidden)
        normed = g.norm(g.input(hidden.size), weight, eps=self._vit.eps, offset=1)
        return g.linear(normed, g.weight(_PROJECTION, self._width, hidden))


def _crops(pixels: Pixels, options: Mapping[str, Any]) -> list[Pixels]:
    """Pan and scan cuts a long image into nearly square parts."""
    is_on = check_option.flag("do_pan_and_scan", options["do_pan_and_scan"])
    min_size = check_option.integer("pan_and_scan_min_crop_size", options["pan_and_scan_min_crop_size"], 1)
    max_count = check_option.integer("pan_and_scan_max_num_crops", options["pan_and_scan_max_num_crops"], 1, 64)
    min_ratio = check_option.number(
        "pan_and_scan_min_ratio_to_activate", options["pan_and_scan_min_ratio_to_activate"], 0
    )
    shorter, longer = sorted(pixels.shape[:2])
    count = min(max_count, max(2, min(longer // min_size, math.floor(longer / shorter + 0.5))))
    step = math.ceil(longer / count)
    if not is_on or longer / shorter < min_ratio or min(step, shorter) < min_size:
        return []
    is_wide = pixels.shape[1] >= pixels.shape[0]
    return [pixels[:, at : at + step] if is_wide else pixels[at : at + step] for at in range(0, longer, step)]


TOWERS = [TowerFamily(model_types=("gemma3",), tower=Gemma3Tower, projectors=(GEMMA3,))]
