"""What a checkpoint's quantization_config says, as far as its tensors' shapes do not say it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.options import QUANTIZATION_METHODS
from headrace.weights.quantized import keys
from headrace.weights.unknown_keys import pass_over

INTEGER_BITS = (4, 8, 2, 3, 5, 6, 7)  # the commonest first, since a narrow matrix's shape may fit several
_LAYOUTS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "W8A16_FP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
# AutoRound's names for the packings of integers. Each is GPTQ's or AWQ's, and this is taken off its zero points.
_AUTO_ROUND_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), ("gptq", 1)),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), ("gptq", 0)),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), ("awq", 0)),
}
_AUTO_ROUND_FLOATS = ("auto_round:fp8", "auto_round:fp8_static", "auto_round:llm_compressor")


@dataclass(frozen=True)
class Scheme:
    method: str = ""  # empty for a float checkpoint
    # The outputs and the inputs that may share a scale.
    row_spans: frozenset[int] = frozenset()
    column_spans: frozenset[int] = frozenset()
    packing: str = ""  # "gptq" or "awq", if the modules have a qweight
    symmetric: bool = False
    zero_offset: int = 0  # what GPTQ has taken off its zero points
    cache_format: str = "float8"  # which any scales of keys and values are meant for


def read_scheme(config: Mapping[str, Any], origin: str) -> Scheme:
    if not config:
        return Scheme()
    check = Checker(ModelError, f"In the quantization_config of {origin}, ")
    implied = "modelopt" if "quant_algo" in config else "compressed-tensors" if "config_groups" in config else None
    named = config.get("quant_method") or implied
    if (method := QUANTIZATION_METHODS.get(str(named).lower(), "gguf")) == "gguf":
        how = show(named) if named else "a method that it does not name, as MLX's files do"
        raise ModelError(
            f"{origin} is quantised with {how}, which Headrace cannot read. Use a GPTQ, AWQ, AutoRound, FP8, NVFP4, "
            "compressed-tensors or GGUF checkpoint, or the original with quantization='int4' or 'int8'."
        )
    _refuse_unimplemented(check, config)
    scheme = _READERS[method](check, config)
    unknown = [key for key, value in config.items() if key not in keys.KNOWN and value is not None]
    pass_over(unknown, f"the quantization_config of {origin}")
    return replace(scheme, method=method)


def _refuse_unimplemented(check: Checker, settings: Mapping[str, Any]) -> None:
    for key in keys.UNIMPLEMENTED:
        if settings.get(key):
            check.refuse(key, settings[key], "absent, as Headrace does not implement it")


def _floats(check: Checker, config: Mapping[str, Any]) -> Scheme:
    """FP8, and ModelOpt's formats."""
    check.choice("fmt", config.get("fmt", "e4m3"), ("e4m3", "e4m3fn", "float8_e4m3fn"))
    check.choice("quant_algo", str(config.get("quant_algo", "FP8")).upper(), _MODELOPT_ALGORITHMS)
    return Scheme("", *_block(check, "weight_block_size", config.get("weight_block_size")))


def _gptq(check: Checker, config: Mapping[str, Any]) -> Scheme:
    layouts = [
        config.get("checkpoint_format"),
        config.get("format"),
        "marlin" if config.get("is_marlin_format") else None,
    ]
    chosen = [check.choice("checkpoint_format", layout, ("gptq", "gptq_v2")) for layout in layouts if layout]
    return _integers(check, config, "gptq", zero_offset=int("gptq_v2" not in chosen))


def _awq(check: Checker, config: Mapping[str, Any]) -> Scheme:
    version = config.get("version") or config.get("format") or config.get("checkpoint_format") or "gemm"
    check.choice("version", str(version).lower(), ("gemm",))
    return _integers(check, config, "awq", zero_offset=0)


def _auto_round(check: Checker, config: Mapping[str, Any]) -> Scheme:
    """Early releases give the packing as `backend`, with the name of a kernel after it."""
    named = config.get("packing_format") or re.sub(":(exllamav2|marlin|tritonv2)$", "", str(config.get("backend")))
    if not (config.get("packing_format") or named.startswith("auto_round")):
        named = "auto_round:auto_awq" if "awq" in named else "auto_round:auto_gptq"
    named = check.choice("packing_format", named, (*_AUTO_ROUND_PACKINGS, *_AUTO_ROUND_FLOATS))
    for settings in _exceptions(check, config):
        _refuse_unimplemented(check, settings)
    if named in _AUTO_ROUND_FLOATS:
        return _floats(check, config)
    check.choice("data_type", config.get("data_type") or "int", ("int", "int_sym", "int_asym"))
    return _integers(check, config, *_AUTO_ROUND_PACKINGS[named])


def _integers(check: Checker, config: Mapping[str, Any], packing: str, zero_offset: int) -> Scheme:
    _check_bits(check, "bits", config.get("bits", config.get("w_bit", 4)), INTEGER_BITS if packing == "gptq" else (4,))
    sizes = [config.get("group_size", config.get("q_group_size", 128))]
    sizes += filter(None, (settings.get("group_size") for settings in _exceptions(check, config)))
    return Scheme(
        column_spans=frozenset(check.integer("group_size", size, -1) for size in sizes) - {-1, 0},
        packing=packing,
        symmetric=packing == "gptq" and bool(config.get("sym", True)),
        zero_offset=zero_offset,
    )


def _exceptions(check: Checker, config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The settings of single modules, as AutoRound and GPTQModel write them."""
    by_module = (_section(check, key, config.get(key)) for key in ("extra_config", "dynamic"))
    return [settings for section in by_module for settings in section.values() if isinstance(settings, Mapping)]


def _check_bits(check: Checker, name: str, bits: object, allowed: tuple[int, ...]) -> None:
    if bits not in allowed:
        check.refuse(name, bits, " or ".join(map(str, sorted(allowed))))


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
    if (transforms := config.get("transform_config")) and not _are_fused(transforms):
        check.refuse("transform_config", transforms, "empty, or applied only to weights")
    row_spans: set[int] = set()
    column_spans: set[int] = set()
    for name, group in _section(check, "config_groups", config.get("config_groups")).items():
        if isinstance(group, list):
            continue  # the targets of a preset, whose bits and groups the tensors show
        check.choice("format", _section(check, name, group).get("format") or "dense", _LAYOUTS)
        if weights := _section(check, "weights", (group or {}).get("weights")):
            kind = check.choice("type", weights.get("type", "int"), ("int", "float"))
            allowed = INTEGER_BITS if kind == "int" else (4, 8)
            _check_bits(check, f"num_bits of {kind} weights", weights.get("num_bits", 8), allowed)
            check.choice("strategy", weights.get("strategy") or "tensor", _STRATEGIES)
            _refuse_unimplemented(check, weights)
            rows, columns = _block(check, "block_structure", weights.get("block_structure"))
            row_spans |= rows
            column_spans |= columns | {check.integer("group_size", weights.get("group_size") or -1, -1)} - {-1}
    cache = _section(check, "kv_cache_scheme", config.get("kv_cache_scheme"))
    cache_format = "int8" if cache.get("type") == "int" else "float8"
    return Scheme("", frozenset(row_spans), frozenset(column_spans), cache_format=cache_format)


def _are_fused(transforms: object) -> bool:
    """Whether each rotation was multiplied into the stored weights, so that none is left to apply to activations."""
    match transforms:
        case {"config_groups": dict(groups)}:
            uses = [group.get("apply") if isinstance(group, dict) else None for group in groups.values()]
            return all(
                isinstance(use, dict) and use.get("location") in ("weight_input", "weight_output")
                for listed in uses
                for use in (listed if isinstance(listed, list) else [None])
            )
    return False


_READERS: dict[str, Callable[[Checker, Mapping[str, Any]], Scheme]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "fp8": _floats,
    "mxfp4": lambda check, config: Scheme(),
    "compressed-tensors": _compressed_tensors,
}
