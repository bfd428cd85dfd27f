"""SmolVLM and Idefics3: an image becomes a grid of tiles, and one more tile that shows all of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headrace.core.checks import Checker
from headrace.core.media import MediaItem
from headrace.core.weight import Axis
from headrace.media.decoded import Pixels
from headrace.models.blocks import linear
from headrace.models.towers.blocks import section, squares
from headrace.models.towers.pixels import LANCZOS, Preprocessor, check_option, pixel_budget
from headrace.models.towers.siglip import Siglip
from headrace.models.towers.siglip_gguf import SMOLVLM
from headrace.models.towers.tower import Encoding, Expansion, Pass, Tower, TowerFamily, TowerFiles
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats
from headrace.weights.tensor import Tensors

_SLOT, _BORDER = "<image>", "<fake_token_around_image>"
_MAX_EDGE = 4096  # to which the publisher's processor shrinks whatever `size` says
_CPU_PIXELS = 1024 * 1024  # of the grid. For a photo that is 4 tiles, where the publisher has 12 or 16
_VISION = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class SmolVlm(Tower):
    def __init__(self, files: TowerFiles) -> None:
        fields, settings = files.fields, files.settings["image"]
        self.placeholders = {"image": _SLOT}
        self._vit = vit = Siglip(section(fields, "vision_config", **_VISION))
        self._preprocessor = Preprocessor(settings, LANCZOS)
        self._width = fields.size("hidden_size")
        self._scale = fields.size("scale_factor", 2)
        if vit.side % self._scale:
            fields.check.refuse("scale_factor", self._scale, f"a divisor of a tile's {vit.side} patches")
        if section(settings, "max_image_size").size("longest_edge", vit.tile_size) != vit.tile_size:
            settings.unsupported("max_image_size", f"tiles of another size than the tower's {vit.tile_size}")
        self._edge = _longest_edge(settings.check, settings.get("size", {"longest_edge": 4 * vit.tile_size}))
        self._resizes, self._splits = settings.flag("do_resize", True), settings.flag("do_image_splitting", True)
        self.max_rows = vit.num_rows
        published = (math.ceil(self._edge / vit.tile_size) * vit.tile_size if self._resizes else _MAX_EDGE) ** 2
        self.max_pixels = min(published, _CPU_PIXELS) if files.is_on_cpu else published

    def option_names(self) -> Sequence[str]:
        return ("max_pixels", "size", "do_image_splitting", "do_resize", "detail")

    def expand(self, modality: str, medium: Pixels, options: Mapping[str, Any]) -> Expansion:
        tile, resize = self._vit.tile_size, self._preprocessor.resize
        splits = check_option.flag("do_image_splitting", options.get("do_image_splitting", self._splits))
        medium = resize(medium, *self._size(medium.shape[0], medium.shape[1], options, splits))
        num_rows = self._vit.num_rows // self._scale**2
        text, tiles = "", list[Pixels]()
        if splits:
            rows, columns = self._grid(*medium.shape[:2])
            medium = resize(medium, rows * tile, columns * tile)
            if rows * columns > 1:
                grid = squares(medium, tile)
                tiles += list(grid)
                for row in range(1, rows + 1):
                    labels = (f"{_BORDER}<row_{row}_col_{column}>" for column in range(1, columns + 1))
                    text += "".join(label + _SLOT * num_rows for label in labels) + "\n"
                text += "\n"
        tiles.append(resize(medium, tile, tile))
        text += f"{_BORDER}<global-img>{_SLOT * num_rows}{_BORDER}"
        return Expansion(text, _SLOT, [MediaItem(modality=modality, data=one, num_rows=num_rows) for one in tiles])

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return {"patches": self._vit.build, "connector": self._connector}

    def tensors(self, stored: Tensors) -> Tensors:
        return self._vit.tensors(stored, {"connector.": "connector."})

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        rows = yield Pass("patches", self._vit.inputs(item.data, self._preprocessor))
        joined = squares(rows.reshape(self._vit.side, self._vit.side, -1), self._scale)
        return (yield Pass("connector", joined.reshape(item.num_rows, -1)))

    def _connector(self, g: Builder) -> Value:
        joined = Axis("joined", self._vit.hidden.size * self._scale**2)
        x = g.input(joined.size)
        return linear(g.at("connector.modality_projection.proj"), x, Axis("hidden", self._width), joined, bias=False)

    def _size(self, height: int, width: int, options: Mapping[str, Any], splits: bool) -> tuple[int, int]:
        """The publisher's, or else with as many whole tiles along the longer side as the budget allows."""
        tile = self._vit.tile_size
        # A request that has chosen its own size is not held to the default budget.
        is_chosen = "size" in options or "do_resize" in options
        max_tiles = max(1, pixel_budget(options, 4 * _MAX_EDGE**2 if is_chosen else self.max_pixels) // tile**2)
        edge = _longest_edge(check_option, options["size"]) if "size" in options else self._edge
        resizes = check_option.flag("do_resize", options.get("do_resize", self._resizes))
        size = _with_longest_edge(height, width, edge) if resizes else (height, width)
        counts = range(min(max(size), _MAX_EDGE) // tile, 0, -1)
        sizes = [size, *(_with_longest_edge(height, width, count * tile) for count in counts)]
        return next((one for one in sizes if not splits or math.prod(self._grid(*one)) <= max_tiles), sizes[-1])

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        tile, aspect = self._vit.tile_size, width / height
        count = math.ceil(max(height, width) / tile)
        if width >= height:
            return max(1, math.ceil(int(count * tile / aspect) / tile)), count
        return count, max(1, math.ceil(int(count * tile * aspect) / tile))


def _longest_edge(check: Checker, size: object) -> int:
    if not isinstance(size, Mapping) or {name for name, value in size.items() if value} != {"longest_edge"}:
        check.refuse("size", size, 'such as {"longest_edge": 2048}')
    return check.integer("longest_edge", size["longest_edge"], 1, _MAX_EDGE)


def _with_longest_edge(height: int, width: int, edge: int) -> tuple[int, int]:
    """The shorter side is made even."""
    aspect = width / height
    shorter = int(edge / aspect if width >= height else edge * aspect)
    shorter = max(1, shorter + shorter % 2)
    return (shorter, edge) if width >= height else (edge, shorter)


TOWERS = [TowerFamily(model_types=("idefics3", "smolvlm"), tower=SmolVlm, projectors=(SMOLVLM,))]
