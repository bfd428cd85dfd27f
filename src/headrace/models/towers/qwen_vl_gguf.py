"""The Qwen models' towers, as mmproj files hold them. What a file leaves out is as in every published checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from headrace.weights.floats import as_floats
from headrace.weights.gguf.architecture import Settings
from headrace.weights.gguf.projector import Projector
from headrace.weights.tensor import Tensor, Tensors, concatenate, put

_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_QWEN2_MERGER = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
_QWEN3_OTHERS = {
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
    "v.deepstack.{}.norm": "deepstack_merger_list.{}.norm",
    "v.deepstack.{}.fc1": "deepstack_merger_list.{}.linear_fc1",
    "v.deepstack.{}.fc2": "deepstack_merger_list.{}.linear_fc2",
}


def _names(others: Mapping[str, str], **mlp: str) -> dict[str, str]:
    block = _BLOCK | {f"ffn_{ours}": f"mlp.{name}" for ours, name in mlp.items()}
    names = {f"v.blk.{{}}.{ours}": f"blocks.{{}}.{name}" for ours, name in block.items()}
    return {ours: f"visual.{name}" for ours, name in {**names, **others, "v.patch_embd": "patch_embed.proj"}.items()}


def _taps(settings: Settings) -> list[int]:
    return [index for index, is_tap in enumerate(settings.array("vision.is_deepstack_layers")) if is_tap]


def _config(settings: Settings) -> dict[str, Any]:
    width, depth = settings.size("vision.embedding_length"), settings.size("vision.block_count")
    # The converter writes another number as Qwen2-VL's feed_forward_length.
    ffn = inward.shape[0] if (inward := settings.tensors.get("v.blk.0.ffn_up.weight")) else width
    period, table = settings.size("vision.n_wa_pattern", 8), settings.tensors.get("v.position_embd.weight")
    vision = {
        "depth": depth,
        "embed_dim": width,
        "hidden_size": width,
        "intermediate_size": ffn,
        "mlp_ratio": (ffn + 0.5) / width,  # half a column more, since the product is rounded down
        "num_heads": settings.size("vision.attention.head_count"),
        "patch_size": settings.size("vision.patch_size"),
        "spatial_merge_size": settings.size("vision.spatial_merge_size", 2),
        "window_size": settings.size("vision.window_size", 112),
        "fullatt_block_indexes": list(range(period - 1, depth, period)),
        "tokens_per_second": 2,
        "num_position_embeddings": table.shape[0] if table else 1,
        "deepstack_visual_indexes": _taps(settings),
    }
    return {"vision_config": vision}


def _restore(tensors: Tensors, settings: Settings) -> None:
    for name in [name for name in tensors if ".attn_q." in name]:
        names = [name.replace("attn_q", f"attn_{part}") for part in "qkv"]
        if all(part in tensors for part in names):
            parts = [tensors.pop(part) for part in names]
            parts = parts if len({part.dtype for part in parts}) == 1 else list(map(as_floats, parts))
            put(tensors, name.replace("attn_q", "attn_qkv"), concatenate(name, parts))
    if {"v.patch_embd.weight", "v.patch_embd.weight.1"} <= tensors.keys():  # one for each frame of a patch
        kernels = [_with_time_axis(tensors.pop(f"v.patch_embd.weight{suffix}")) for suffix in ("", ".1")]
        tensors["v.patch_embd.weight"] = concatenate("v.patch_embd", kernels, axis=2)
    for number, tap in enumerate(_taps(settings)):  # a file names each tap after its block
        for name in [name for name in tensors if name.startswith(f"v.deepstack.{tap}.")]:
            put(tensors, name.replace(f".{tap}.", f".{number}."), tensors.pop(name))


def _with_time_axis(kernel: Tensor) -> Tensor:
    shape = (*kernel.shape[1:2], 1, *kernel.shape[2:])
    return as_floats(kernel).each_row(shape, lambda rows: rows.reshape(-1, *shape))


QWEN2 = Projector(
    "qwen2vl_merger",
    language_types=("qwen2_vl",),
    config=_config,
    processor=lambda _: {kind: {"min_pixels": 3136, "max_pixels": 12845056} for kind in ("image", "video")},
    tensor_names=_names(_QWEN2_MERGER, up="fc1", down="fc2"),
    restore=_restore,
)
QWEN25 = replace(
    QWEN2,
    name="qwen2.5vl_merger",
    tensor_names=_names(_QWEN2_MERGER, gate="gate_proj", up="up_proj", down="down_proj"),
)
QWEN3 = Projector(
    "qwen3vl_merger",
    language_types=("qwen3_vl", "qwen3_vl_moe"),
    config=_config,
    processor=lambda _: {
        "image": {"min_pixels": 65536, "max_pixels": 16777216},
        "video": {"min_pixels": 4096, "max_pixels": 25165824},
    },
    tensor_names=_names(_QWEN3_OTHERS, up="linear_fc1", down="linear_fc2"),
    restore=_restore,
)
QWEN35 = replace(QWEN3, language_types=("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"))
