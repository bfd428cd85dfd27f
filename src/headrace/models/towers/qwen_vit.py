"""The vision transformers of the Qwen models. They take any grid of patches, and merge each block of them to a row."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from headrace.core.weight import Axis, Weight
from headrace.models.blocks import gated_mlp, interleaved_rows, layer_norm, linear, linear_rows
from headrace.models.config import MAX_LAYERS, Fields
from headrace.models.qwen_vl import DEEPSTACK_BLOCKS
from headrace.models.rope import frequencies_of, rope_settings
from headrace.models.towers.blocks import embed_patches, head_size, squares
from headrace.models.towers.tower import Encoding, Pass
from headrace.program.builder import Builder
from headrace.program.ops import Rotation, Value, Visibility
from headrace.weights.floats import Floats

SCOPE = "visual"
_EPS = 1e-6

Integers = NDArray[np.int64]


class Qwen2Vit:
    defaults: ClassVar[dict[str, Any]] = {
        "depth": 32,
        "embed_dim": 1280,
        "mlp_ratio": 4,
        "hidden_act": "quick_gelu",
        "num_heads": 16,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    mlp_names: ClassVar[tuple[str, str]] = ("fc1", "fc2")
    merger_names: ClassVar[tuple[str, str, str]] = ("ln_q", "mlp.0", "mlp.2")

    def __init__(self, vision: Fields, out_width: int) -> None:
        self.fields = vision = vision.with_defaults(**self.defaults)
        if vision.size("in_channels", 3) != 3:
            vision.unsupported("in_channels", "images that are not RGB")
        self.hidden, self.ffn = map(Axis, ("hidden", "ffn"), self.widths())
        self.output = Axis("output", out_width)
        self.depth = vision.size("depth", high=MAX_LAYERS)
        self.head_dim = head_size(vision, self.hidden.size, "num_heads")
        if self.head_dim % 4:
            vision.check.refuse("the size of a head", self.head_dim, "a multiple of 4")
        self.activation = vision.activation(self.defaults["hidden_act"])
        self.patch_size = vision.size("patch_size", high=256)
        self.merge_size = vision.size("spatial_merge_size", high=16)
        self.num_frames = vision.size("temporal_patch_size", high=16)  # of a patch
        self.patch_width = 3 * self.num_frames * self.patch_size**2
        frequencies = frequencies_of(rope_settings(vision).positive("rope_theta", 1e4), self.head_dim // 2).tolist()
        self._rotation = Rotation((*frequencies, *frequencies), (1,) * len(frequencies) + (2,) * len(frequencies))

    def widths(self) -> tuple[int, int]:
        """Of the residual, and inside the MLP."""
        width = self.fields.size("embed_dim")
        return width, int(width * self.fields.check.number("mlp_ratio", self.fields.get("mlp_ratio"), 1 / width, 64))

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return {"blocks": partial(self.blocks, range(self.depth)), "merger": partial(self.merger, "merger")}

    def tables(self) -> Mapping[str, Weight]:
        return {}

    def encode(self, patches: Floats, tables: Mapping[str, Floats]) -> Encoding:
        """`patches` are [rows, columns, values]. The result has a row for each block, in reading order."""
        places = self.places(patches)
        rows = yield Pass("blocks", patches[places[:, 1], places[:, 2]], coordinates=places)
        return (yield Pass("merger", self.joined(rows)))

    def places(self, patches: Floats) -> Integers:
        """The time, row and column of each patch, block by block."""
        return squares(np.indices((1, *patches.shape[:2]))[:, 0].transpose(1, 2, 0), self.merge_size).reshape(-1, 3)

    def joined(self, rows: Floats) -> Floats:
        return rows.reshape(-1, self.merge_size**2 * self.hidden.size)

    def blocks(self, indices: range, g: Builder) -> Value:
        g = g.at(SCOPE)
        x = g.input(self.hidden.size) if indices.start else self.embed(g)
        for index in indices:
            block = g.at(f"blocks.{index}")
            x = block.add(x, self.attention(block.at("attn"), self.norm(block.at("norm1"), x), index))
            x = block.add(x, self.mlp(block.at("mlp"), self.norm(block.at("norm2"), x)))
        return x

    def embed(self, g: Builder) -> Value:
        return embed_patches(g.at("patch_embed.proj"), g.input(self.patch_width), self.hidden.size, bias=False)

    def norm(self, g: Builder, x: Value, axis: Axis | None = None) -> Value:
        return layer_norm(g, x, axis or self.hidden, _EPS)

    def attention(self, g: Builder, x: Value, index: int) -> Value:
        q, k, v = linear_rows(g.at("qkv"), x, interleaved_rows(1, [x.width] * 3), self.hidden, bias=True)
        q, k = (g.rope(heads, self.head_dim, self._rotation) for heads in (q, k))
        mixed = g.attention([q], k, v, head_dim=self.head_dim, visibility=self.visibility(index))
        return linear(g.at("proj"), mixed, self.hidden, Axis("q_heads", x.width), bias=True)

    def visibility(self, index: int) -> Visibility:
        return Visibility(causal=False)

    def mlp(self, g: Builder, x: Value) -> Value:
        inward, outward = map(g.at, self.mlp_names)
        inner = g.act(linear(inward, x, self.ffn, self.hidden, bias=True), self.activation)
        return linear(outward, inner, self.hidden, self.ffn, bias=True)

    def merger(self, scope: str, g: Builder, *, norms_whole_block: bool = False) -> Value:
        norm, inward, outward = (g.at(f"{SCOPE}.{scope}.{name}") for name in self.merger_names)
        joined = Axis("joined", self.merge_size**2 * self.hidden.size)
        x = self.norm(norm, g.input(joined.size), joined if norms_whole_block else None)
        inner = g.act(linear(inward, x, joined, joined, bias=True), "gelu")
        return linear(outward, inner, self.output, joined, bias=True)


class Qwen25Vit(Qwen2Vit):
    """Most of its blocks attend within square windows."""

    defaults = Qwen2Vit.defaults | {
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    }

    def __init__(self, vision: Fields, out_width: int) -> None:
        super().__init__(vision, out_width)
        block_size = self.patch_size * self.merge_size
        window_size = self.fields.check.integer("window_size", self.fields.get("window_size"), block_size, 4096)
        self._window = window_size // block_size * self.merge_size  # its side, in patches
        self._global_blocks = _block_indices(self.fields, "fullatt_block_indexes")

    def widths(self) -> tuple[int, int]:
        return self.fields.size("hidden_size"), self.fields.size("intermediate_size")

    def encode(self, patches: Floats, tables: Mapping[str, Floats]) -> Encoding:
        places = self.places(patches)
        windows = places[:, 1] // self._window * patches.shape[1] + places[:, 2] // self._window
        order = np.argsort(windows, kind="stable")
        places, lengths = places[order], np.unique(windows, return_counts=True)[1].tolist()
        rows = yield Pass("blocks", patches[places[:, 1], places[:, 2]], coordinates=places, windows=lengths)
        return (yield Pass("merger", self.joined(rows[np.argsort(order)])))

    def norm(self, g: Builder, x: Value, axis: Axis | None = None) -> Value:
        return g.norm(x, g.weight("weight", self.hidden), eps=_EPS)

    def visibility(self, index: int) -> Visibility:
        return Visibility(causal=False, longest_span=0 if index in self._global_blocks else self._window**2)

    def mlp(self, g: Builder, x: Value) -> Value:
        return gated_mlp(g, x, self.hidden, self.ffn, self.activation, bias=True)


class Qwen3Vit(Qwen2Vit):
    """It has a table of positions, and taps whose rows the language model adds after its first layers (deepstack)."""

    defaults = Qwen2Vit.defaults | {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": DEEPSTACK_BLOCKS,
    }
    mlp_names = ("linear_fc1", "linear_fc2")
    merger_names = ("norm", "linear_fc1", "linear_fc2")

    def __init__(self, vision: Fields, out_width: int) -> None:
        super().__init__(vision, out_width)
        self._taps = self.taps()
        # A program has one output, so the blocks are cut after each tap.
        ends = sorted({0, *(tap + 1 for tap in self._taps), self.depth})
        self._stages = {f"blocks.{first}": range(first, end) for first, end in pairwise(ends)}

    def widths(self) -> tuple[int, int]:
        return self.fields.size("hidden_size"), self.fields.size("intermediate_size")

    def taps(self) -> list[int]:
        taps = _block_indices(self.fields, "deepstack_visual_indexes")
        if len(set(taps)) < len(taps) or max(taps, default=0) >= self.depth:
            self.fields.check.refuse("deepstack_visual_indexes", taps, f"distinct, and below depth, {self.depth}")
        return taps

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        scopes = [f"deepstack_merger_list.{number}" for number in range(len(self._taps))]
        return {
            **{name: partial(self.blocks, indices) for name, indices in self._stages.items()},
            **{scope: partial(self.merger, scope, norms_whole_block=True) for scope in scopes},
            "merger": partial(self.merger, "merger"),
        }

    def tables(self) -> Mapping[str, Weight]:
        positions = Axis("positions", self.fields.size("num_position_embeddings"))
        return {"positions": Weight(f"{SCOPE}.pos_embed.weight", (positions, self.hidden))}

    def encode(self, patches: Floats, tables: Mapping[str, Floats]) -> Encoding:
        side = math.isqrt(len(tables["positions"]))
        table = tables["positions"][: side**2].reshape(side, side, -1)
        positions = _stretched(_stretched(table.swapaxes(0, 1), patches.shape[1]).swapaxes(0, 1), patches.shape[0])
        places, tapped = self.places(patches), []
        rows = np.concatenate([patches, positions], axis=-1)[places[:, 1], places[:, 2]]
        for name, indices in self._stages.items():
            rows = yield Pass(name, rows, coordinates=places)
            if indices[-1] in self._taps:
                merger = f"deepstack_merger_list.{self._taps.index(indices[-1])}"
                tapped.append((yield Pass(merger, self.joined(rows))))
        return np.concatenate([(yield Pass("merger", self.joined(rows))), *tapped], axis=1)

    def embed(self, g: Builder) -> Value:
        width, num_columns = self.hidden.size, self.patch_width + self.hidden.size
        x = embed_patches(g.at("patch_embed.proj"), g.input(self.patch_width, 0, num_columns), width, bias=True)
        return g.add(x, g.input(width, self.patch_width, num_columns))


class Qwen35Vit(Qwen3Vit):
    def taps(self) -> list[int]:
        return []


def _block_indices(fields: Fields, name: str) -> list[int]:
    if not isinstance(indices := fields.get(name, []), list):
        fields.check.refuse(name, indices, "a list of blocks")
    return [fields.check.integer(f"each of {name}", index, 0, MAX_LAYERS) for index in indices]


def _stretched(table: Floats, length: int) -> Floats:
    """Linear interpolation along the first of three axes. The first and last entries stay as they are."""
    lower, rest = np.divmod(np.arange(length) * (len(table) - 1), max(1, length - 1))
    shares = (rest / max(1, length - 1)).astype(np.float32)[:, None, None]
    return np.asarray(table[lower] * (1 - shares) + table[np.minimum(lower + 1, len(table) - 1)] * shares, np.float32)
