"""LLaVA-NeXT and OneVision: after a tile of the whole image comes a grid of tiles, read line by line."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.core.media import MediaItem
from headrace.core.weight import Weight
from headrace.media.decoded import Pixels
from headrace.models.config import Fields
from headrace.models.towers.blocks import squares
from headrace.models.towers.llava import Llava
from headrace.models.towers.pixels import padded, pixel_budget
from headrace.models.towers.siglip_gguf import LLAVA
from headrace.models.towers.tower import Encoding, Expansion, Tower, TowerFamily, TowerFiles
from headrace.weights.floats import Floats

Size = tuple[int, int]  # height, width

_CPU_PIXELS = 768 * 768  # of the grid. That is 4 tiles, where OneVision's publisher has up to 36


@dataclass(frozen=True, kw_only=True, eq=False)
class GridItem(MediaItem):
    """Its data are the image, padded to whole tiles. These sizes are in patches."""

    margins: Size  # of padding on each side, which is dropped
    size: Size  # to which the rest is shrunk


class LlavaNext(Llava):
    defaults = Llava.defaults | {"image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]}

    def __init__(self, files: TowerFiles) -> None:
        super().__init__(files)
        if self.num_dropped != self.vit.num_class_rows:
            self.fields.unsupported("vision_feature_select_strategy", "tiles whose rows do not form a square")
        if self.edge != self.vit.tile_size:
            files.settings["image"].unsupported("size", f"tiles of another size than the tower's {self.vit.tile_size}")
        self._canvases = _pinpoints(self.fields, self.vit.tile_size)
        published = max(map(math.prod, self._canvases))
        self.max_pixels = min(published, _CPU_PIXELS) if files.is_on_cpu else published

    def option_names(self) -> Sequence[str]:
        return ("max_pixels", "detail")

    def expand(self, modality: str, medium: Pixels, options: Mapping[str, Any]) -> Expansion:
        (height, width), tile, resize = medium.shape[:2], self.vit.tile_size, self.preprocessor.resize
        budget = max(pixel_budget(options, self.max_pixels), min(map(math.prod, self._canvases)))
        canvas = max(
            (one for one in self._canvases if math.prod(one) <= budget), key=lambda one: _merit(one, height, width)
        )
        down, across = canvas[0] / height, canvas[1] / width
        if across < down:
            fitted = resize(medium, min(math.ceil(height * across), canvas[0]), canvas[1])
        else:
            fitted = resize(medium, canvas[0], min(math.ceil(width * down), canvas[1]))
        rows, columns = (length // tile * self.vit.side for length in canvas)
        if width / height > columns / rows:
            margins = (rows - int(round(height * (columns / width), 7))) // 2, 0
        else:
            margins = 0, (columns - int(round(width * (rows / height), 7))) // 2
        size = self.shrunk(rows - 2 * margins[0], columns - 2 * margins[1])
        items = [self.tile_item(resize(medium, tile, tile))]
        if num_rows := size[0] * (size[1] + 1):
            data = padded(fitted, *canvas)
            items.append(GridItem(modality=modality, data=data, num_rows=num_rows, margins=margins, size=size))
        return Expansion(self.slot * sum(item.num_rows for item in items), self.slot, items)

    def shrunk(self, rows: int, columns: int) -> Size:
        return rows, columns

    def tables(self) -> Mapping[str, Weight]:
        return {"newline": Weight("image_newline", (self.width,))}

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        if not isinstance(item, GridItem):
            return (yield from self.encode_tile(item.data))
        side, width, tiles = self.vit.side, self.width.size, []
        for tile in squares(item.data, self.vit.tile_size):
            tiles.append((yield from self.encode_tile(tile)))
        rows, columns = (length // self.vit.tile_size for length in item.data.shape[:2])
        grid = np.reshape(tiles, (rows, columns, side, side, width)).swapaxes(1, 2).reshape(rows * side, -1, width)
        top, left = item.margins
        grid = grid[top : grid.shape[0] - top, left : grid.shape[1] - left]
        grid = _resampled(_resampled(grid.swapaxes(0, 1), item.size[1]).swapaxes(0, 1), item.size[0])
        newlines = np.broadcast_to(tables["newline"], (len(grid), 1, width))
        return np.concatenate([grid, newlines], axis=1).reshape(-1, width)


class LlavaOneVision(LlavaNext):
    defaults = {
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        "vision_aspect_ratio": "anyres_max_9",
        "image_grid_pinpoints": [[384 * rows, 384 * columns] for rows in range(1, 7) for columns in range(1, 7)],
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 26,
            "num_attention_heads": 16,
            "image_size": 384,
            "patch_size": 14,
        },
    }

    def __init__(self, files: TowerFiles) -> None:
        super().__init__(files)
        given = self.fields.get("vision_aspect_ratio")
        if not (match := re.fullmatch(r"anyres_max_([1-9]\d{0,3})", str(given))):
            self.fields.check.refuse("vision_aspect_ratio", given, "such as 'anyres_max_9'")
        self._max_patches = int(match[1]) * self.vit.side**2

    def shrunk(self, rows: int, columns: int) -> Size:
        ratio = math.sqrt(rows * columns / self._max_patches)
        return (int(rows // ratio), int(columns // ratio)) if ratio > 1.1 else (rows, columns)


def _pinpoints(fields: Fields, tile: int) -> list[Size]:
    given, whole_tiles = fields.get("image_grid_pinpoints"), range(tile, 33 * tile, tile)
    are_pairs = isinstance(given, list) and given and all(isinstance(one, list) and len(one) == 2 for one in given)
    if not are_pairs or any(length not in whole_tiles for one in given for length in one):
        fields.check.refuse("image_grid_pinpoints", given, f"a list of [height, width] in multiples of {tile}")
    return [(int(height), int(width)) for height, width in given]


def _merit(canvas: Size, height: int, width: int) -> tuple[int, int]:
    """The best canvas keeps the most of an image's pixels, and among those is the smallest."""
    scale = min(canvas[0] / height, canvas[1] / width)
    return min(int(height * scale) * int(width * scale), height * width), -math.prod(canvas)


def _resampled(grid: Floats, count: int) -> Floats:
    """Linearly along the first axis, with the corners not aligned."""
    if count == len(grid):
        return grid
    places = np.maximum((np.arange(count) + 0.5) * (len(grid) / count) - 0.5, 0)
    below = places.astype(np.int64)
    share = (places - below).astype(np.float32)[:, None, None]
    mixed: Floats = grid[below] * (1 - share) + grid[np.minimum(below + 1, len(grid) - 1)] * share
    return mixed


def _with_any_grid(files: TowerFiles) -> Tower:
    """The mmproj files of LLaVA 1.5 have the same projector type as NeXT's, and no grid."""
    return Llava(files) if files.fields.get("image_grid_pinpoints") == [] else LlavaNext(files)


TOWERS = [
    TowerFamily(model_types=("llava_next",), tower=_with_any_grid, projectors=(LLAVA,)),
    TowerFamily(model_types=("llava_onevision",), tower=LlavaOneVision),
]
