"""Gemma 4: a decoder's blocks over an image of any shape, with positions on two axes, pooled in squares."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.core.media import MediaItem
from headrace.core.weight import Axis, Weight
from headrace.media.decoded import Pixels
from headrace.models.config import MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS
from headrace.models.gemma4 import MAX_IMAGE_TOKENS
from headrace.models.rope import frequencies_of, rope_settings
from headrace.models.towers.blocks import constant, own_tensors, pooled, squares, vision_section
from headrace.models.towers.gemma4_gguf import GEMMA4
from headrace.models.towers.pixels import BICUBIC, Preprocessor, check_option
from headrace.models.towers.tower import Encoding, Expansion, Pass, Tower, TowerFamily, TowerFiles
from headrace.program.builder import Builder
from headrace.program.ops import Rotation, Value, Visibility
from headrace.weights.floats import Floats, as_floats
from headrace.weights.tensor import Tensors

_SLOT = "<|image|>"
_POSITIONS = "vision_tower.patch_embedder.position_embedding_table"
_LOW_DETAIL_TOKENS = 70
_VISION = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "position_embedding_size": 10240,
}


class Gemma4Tower(Tower):
    def __init__(self, files: TowerFiles) -> None:
        fields, settings = files.fields, files.settings["image"].with_defaults(do_normalize=False)
        self._vision = vision = vision_section(fields, **_VISION)
        self._preprocessor = Preprocessor(settings, BICUBIC, (0, 0, 0), (1, 1, 1))
        self._width = Axis("hidden", fields.size("hidden_size"))
        self._hidden, self._ffn = (
            Axis("hidden", vision.size("hidden_size")),
            Axis("ffn", vision.size("intermediate_size")),
        )
        self._head_dim, self._eps = vision.size("head_dim", high=MAX_HEAD_DIM), vision.positive("rms_norm_eps", 1e-6)
        self._patch, self._pool = vision.size("patch_size", high=256), vision.size("pooling_kernel_size", high=8)
        self._num_positions = min(vision.size("position_embedding_size"), MAX_IMAGE_TOKENS * self._pool)
        self._is_clipped = vision.flag("use_clipped_linears", False)
        self._max_tokens = settings.size("max_soft_tokens", 280, high=MAX_IMAGE_TOKENS)
        self._has_spans = fields.get("use_bidirectional_attention") == "vision"
        self._stand_in = fields.check.integer("pad_token_id", fields.get("pad_token_id", 0), 0)
        if not settings.flag("do_resize", True):
            settings.unsupported("do_resize", "images that keep their size in this family")
        rope = rope_settings(vision)
        if rope.get("rope_type", "axial") not in ("axial", "default"):
            rope.unsupported("rope_type", "it for images")
        if self._head_dim % 4:
            vision.check.refuse("head_dim", self._head_dim, "a multiple of 4")
        theta = rope.positive("rope_theta", vision.get("rope_theta", 100))
        frequencies = tuple(frequencies_of(theta, self._head_dim // 2).tolist())
        self._rotation = Rotation(2 * frequencies, axes=(0,) * len(frequencies) + (1,) * len(frequencies))
        self.placeholders, self.max_rows = {"image": _SLOT}, MAX_IMAGE_TOKENS * self._pool**2

    def option_names(self) -> Sequence[str]:
        return ("max_soft_tokens", "detail")

    def expand(self, modality: str, medium: Pixels, options: Mapping[str, Any]) -> Expansion:
        given = options.get("max_soft_tokens", self._max_tokens)
        budget = check_option.integer("max_soft_tokens", given, 1, MAX_IMAGE_TOKENS)
        budget = min(budget, _LOW_DETAIL_TOKENS) if options.get("detail") == "low" else budget
        (height, width), side = medium.shape[:2], self._patch * self._pool
        factor = math.sqrt(budget * side**2 / (height * width))
        rows, columns = math.floor(factor * height / side), math.floor(factor * width / side)
        if not (rows and columns):
            rows, columns = (min(max(1, one // other), budget) for one, other in ((height, width), (width, height)))
        rows, columns = (min(count, self._num_positions // self._pool) for count in (rows, columns))
        data = self._preprocessor.resize(medium, rows * side, columns * side)
        item = MediaItem(
            modality=modality, data=data, num_rows=rows * columns, is_span=self._has_spans, stand_in=self._stand_in
        )
        return Expansion(f"<|image>{_SLOT * item.num_rows}<image|>", _SLOT, [item])

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return {"patches": self._build, "projector": self._projector}

    def tables(self) -> Mapping[str, Weight]:
        positions = Axis("positions", self._num_positions)
        tables = {axis: Weight(f"{_POSITIONS}.{axis}", (positions, self._hidden)) for axis in "xy"}
        names = ("std_bias", "std_scale") if self._vision.flag("standardize", False) else ()
        return tables | {name: Weight(f"vision_tower.{name}", (self._hidden,)) for name in names}

    def tensors(self, stored: Tensors) -> Tensors:
        own = own_tensors(stored, {name: name for name in ("vision_tower.", "embed_vision.")})
        if table := own.pop(_POSITIONS, None):
            for axis, rows in zip("xy", as_floats(table).whole(), strict=False):
                own[f"{_POSITIONS}.{axis}"] = constant(rows[: self._num_positions].copy())
        for stem in [name.removesuffix("_min") for name in own if name.endswith("put_min")]:
            if f"{stem}_max" in own:
                bounds = [as_floats(own.pop(f"{stem}_{end}")).whole().ravel() for end in ("min", "max")]
                own[f"{stem}_bounds"] = constant(np.concatenate(bounds))
        return own

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        rows, columns = (length // self._patch for length in item.data.shape[:2])
        patches = self._preprocessor.normalize(squares(item.data, self._patch)).reshape(rows * columns, -1)
        y, x = np.divmod(np.arange(rows * columns), columns)
        inputs = np.concatenate([2 * (patches - np.float32(0.5)), tables["x"][x] + tables["y"][y]], axis=1)
        states = yield Pass("patches", inputs, coordinates=np.stack([x, y, np.zeros_like(x)], axis=1))
        means = pooled(states.reshape(rows, columns, -1), self._pool) * np.float32(math.sqrt(self._hidden.size))
        if "std_bias" in tables:
            means = (means - tables["std_bias"]) * tables["std_scale"]
        return (yield Pass("projector", means))

    def _build(self, g: Builder) -> Value:
        g, hidden, patch = g.at("vision_tower"), self._hidden, Axis("patch", 3 * self._patch**2)
        patches = g.input(patch.size, 0, patch.size + hidden.size)
        positions = g.input(hidden.size, patch.size, patch.size + hidden.size)
        matrix = g.weight("patch_embedder.input_proj.weight", Axis("gates", hidden.size), patch)
        x = g.add(g.linear(patches, matrix), positions)
        for layer in g.layers(self._vision.size("num_hidden_layers", high=MAX_LAYERS), "encoder.layers"):
            mixed = self._attend(layer.at("self_attn"), self._norm(layer.at("input_layernorm"), x))
            x = layer.add(x, self._norm(layer.at("post_attention_layernorm"), mixed))
            fed = self._mlp(layer.at("mlp"), self._norm(layer.at("pre_feedforward_layernorm"), x))
            x = layer.add(x, self._norm(layer.at("post_feedforward_layernorm"), fed))
        return x

    def _attend(self, g: Builder, x: Value) -> Value:
        head_dim, num_heads = self._head_dim, self._vision.size("num_attention_heads", high=MAX_HEADS)
        if num_heads % (num_kv_heads := self._vision.size("num_key_value_heads")):
            self._vision.check.refuse("num_key_value_heads", num_kv_heads, f"a divisor of {num_heads}")
        q_heads, kv_heads = Axis("q_heads", num_heads * head_dim), Axis("kv_heads", num_kv_heads * head_dim)
        q, k = self._rotated(g, "q", x, q_heads), self._rotated(g, "k", x, kv_heads)
        v = g.rms(self._linear(g.at("v_proj"), x, kv_heads, self._hidden), head_dim, eps=self._eps)
        mixed = g.attention([q], k, v, head_dim=head_dim, visibility=Visibility(causal=False), scale=1)
        return self._linear(g.at("o_proj"), mixed, self._hidden, q_heads)

    def _rotated(self, g: Builder, name: str, x: Value, heads: Axis) -> Value:
        """Each half of a stored head rotates by itself. With its middle quarters swapped, it rotates as one."""
        size, quarter = self._head_dim, self._head_dim // 4
        starts = [head + index * quarter for head in range(0, heads.size, size) for index in (0, 2, 1, 3)]
        order = [range(start, start + quarter) for start in starts]
        projected = self._linear(g.at(f"{name}_proj"), x, heads, self._hidden, order)
        weight = g.weight(f"{name}_norm.weight", Axis("head_dim", size)).take(order[:4])
        return g.rope(g.norm(projected, weight, eps=self._eps), size, self._rotation)

    def _mlp(self, g: Builder, x: Value) -> Value:
        gate, up = (self._linear(g.at(name), x, self._ffn, self._hidden) for name in ("gate_proj", "up_proj"))
        inner = g.mul(g.act(gate, self._vision.activation("gelu_pytorch_tanh", "hidden_activation")), up)
        return self._linear(g.at("down_proj"), inner, self._hidden, self._ffn)

    def _linear(self, g: Builder, x: Value, outputs: Axis, inputs: Axis, rows: Sequence[range] = ()) -> Value:
        def clipped(value: Value, side: str) -> Value:
            return g.clip(value, g.weight(f"{side}_bounds", Axis("bounds", 2))) if self._is_clipped else value

        return clipped(g.linear(clipped(x, "input"), g.weight("linear.weight", outputs, inputs).take(rows)), "output")

    def _norm(self, g: Builder, x: Value) -> Value:
        return g.norm(x, g.weight("weight", self._hidden), eps=self._eps)

    def _projector(self, g: Builder) -> Value:
        normed = g.rms(g.input(self._hidden.size), self._hidden.size, eps=self._eps)
        return g.linear(normed, g.weight("embed_vision.embedding_projection.weight", self._width, self._hidden))


TOWERS = [TowerFamily(model_types=("gemma4",), tower=Gemma4Tower, projectors=(GEMMA4,))]
