"""What a checkpoint's quantization_config says, as far as its tensors' shapes do not say it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.options import QUANTIZATION_METHODS

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")


@dataclass(frozen=True)
class Scheme:
    method: str = ""  # empty for a float checkpoint
    # The outputs and the inputs that may share a scale.
    row_spans: frozenset[int] = frozenset()
    column_spans: frozenset[int] = frozenset()
    symmetric: bool = False
    zero_offset: int = 0  # what GPTQ has taken off its zero points
    cache_format: str = "float8"  # which any scales of keys and values are meant for


def read_scheme(config: Mapping[str, Any], origin: str) -> Scheme:
    if not config:
        return Scheme()
    check = Checker(ModelError, f"In the quantization_config of {origin}, ")
    named = config.get("quant_method", "compressed-tensors" if "config_groups" in config else None)
    if (method := QUANTIZATION_METHODS.get(str(named).lower(), "gguf")) == "gguf":
        raise ModelError(
            f"{origin} is quantised with {show(named)}, which Headrace cannot read. Use a GPTQ, AWQ, FP8, "
            "compressed-tensors or GGUF checkpoint, or the original with quantization='int4' or 'int8'."
        )
    if method == "mxfp4":
        return Scheme(method)
    if method == "fp8":
        check.choice("fmt", config.get("fmt", "e4m3"), ("e4m3", "e4m3fn", "float8_e4m3fn"))
        check.choice("quant_algo", config.get("quant_algo", "FP8"), ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"))
        return Scheme(method, *_block(check, "weight_block_size", config.get("weight_block_size")))
    if method == "compressed-tensors":
        return _compressed_tensors(check, config)
    _check_bits(check, "bits", config.get("bits", config.get("w_bit", 4)), (4, 8) if method == "gptq" else (4,))
    size = check.integer("group_size", config.get("group_size", config.get("q_group_size", 128)), -1)
    spans = frozenset([size] if size > 0 else [])
    if method == "awq":
        check.choice("version", str(config.get("version") or config.get("format") or "gemm").lower(), ("gemm",))
        return Scheme(method, column_spans=spans)
    layouts = [
        config.get("checkpoint_format"),
        config.get("format"),
        "marlin" if config.get("is_marlin_format") else None,
    ]
    chosen = [check.choice("checkpoint_format", layout, ("gptq", "gptq_v2")) for layout in layouts if layout]
    if config.get("rotation"):
        check.refuse("rotation", config["rotation"], "absent")
    return Scheme(
        method, column_spans=spans, symmetric=bool(config.get("sym", True)), zero_offset=int("gptq_v2" not in chosen)
    )


def _check_bits(check: Checker, name: str, bits: object, allowed: tuple[int, ...]) -> None:
    if bits not in allowed:
        check.refuse(name, bits, " or ".join(map(str, allowed)))


def _section(check: Checker, name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value or {}, Mapping):
        check.refuse(name, value, "an object")
    return value or {}


def _block(check: Checker, name: str, size: object) -> tuple[frozenset[int], frozenset[int]]:
    if size is None:
        return frozenset(), frozenset()
    if isinstance(size, str) and (match := re.fullmatch(r"(\d{1,9})x(\d{1,9})", size)):
        size = list(map(int, match.groups()))
    if not isinstance(size, list) or len(size) != 2:
        check.refuse(name, size, "two sizes")
    return frozenset([check.integer(name, size[0], 1)]), frozenset([check.integer(name, size[1], 1)])


def _compressed_tensors(check: Checker, config: Mapping[str, Any]) -> Scheme:
    check.choice("format", config.get("format", "dense"), _LAYOUTS)
    sparsity = _section(check, "sparsity_config", config.get("sparsity_config"))
    check.choice("the format of sparsity_config", sparsity.get("format", "dense"), ("dense",))
    if config.get("transform_config"):
        check.refuse("transform_config", config["transform_config"], "empty")
    row_spans: set[int] = set()
    column_spans: set[int] = set()
    for name, group in _section(check, "config_groups", config.get("config_groups")).items():
        if isinstance(group, list):
            continue  # the targets of a preset, whose bits and groups the tensors show
        check.choice("format", _section(check, name, group).get("format") or "dense", _LAYOUTS)
        if weights := _section(check, "weights", (group or {}).get("weights")):
            kind = check.choice("type", weights.get("type", "int"), ("int", "float"))
            _check_bits(
                check, f"num_bits of {kind} weights", weights.get("num_bits", 8), (4, 8) if kind == "int" else (8,)
            )
            check.choice("strategy", weights.get("strategy") or "tensor", ("tensor", "channel", "group", "block"))
            rows, columns = _block(check, "block_structure", weights.get("block_structure"))
            row_spans |= rows
            column_spans |= columns | {check.integer("group_size", weights.get("group_size") or -1, -1)} - {-1}
    cache = _section(check, "kv_cache_scheme", config.get("kv_cache_scheme"))
    cache_format = "int8" if cache.get("type") == "int" else "float8"
    return Scheme("compressed-tensors", frozenset(row_spans), frozenset(column_spans), cache_format=cache_format)
