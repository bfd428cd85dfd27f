"""Reads a TensorRT-LLM checkpoint, saved at any split, under the names of the checkpoint that it was made from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.weights import safetensors
from headrace.weights.experts import halves
from headrace.weights.files import ModelFiles
from headrace.weights.quantized import cutlass
from headrace.weights.quantized.scheme import Scheme
from headrace.weights.quantized.tensorrt import LEVEL_PLANES, PLANES, QuantizedRank, as_matrices
from headrace.weights.tensor import Tensor, Tensors, concatenate

_check = Checker(ModelError, "In this TensorRT-LLM checkpoint, ")

DECODER_FIELDS = {
    "head_size": "head_dim",
    "norm_epsilon": "rms_norm_eps",
    "rotary_base": "rope_theta",
    "rotary_scaling": "rope_scaling",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
}
# A module's original name, and the axis along which the ranks share its weight. `gate` is the up projection.
_MODULES: dict[str, tuple[str, int | None]] = {
    "input_layernorm": ("input_layernorm", None),
    "post_layernorm": ("post_attention_layernorm", None),
    "attention.q_layernorm": ("self_attn.q_norm", None),
    "attention.k_layernorm": ("self_attn.k_norm", None),
    "attention": ("self_attn", 0),  # the ranks' scales of their caches
    "attention.dense": ("self_attn.o_proj", 1),
    "mlp.fc": ("mlp.gate_proj", 0),
    "mlp.gate": ("mlp.up_proj", 0),
    "mlp.proj": ("mlp.down_proj", 1),
    "mlp.router": ("mlp.gate", None),
    "mlp.shared_expert.proj": ("mlp.shared_expert.down_proj", 1),
    "mlp.shared_expert_gate": ("mlp.shared_expert_gate", None),
}
_LAYER = re.compile(r"transformer\.layers\.(\d{1,6})\.(.+)\.(\w+)")
_ALGORITHMS = (
    *("W8A16", "W4A16", "W4A16_AWQ", "W4A8_AWQ", "W4A16_GPTQ", "W8A16_GPTQ", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"),
    *("W8A8_SQ_PER_CHANNEL", "W8A8_SQ_PER_TENSOR_PLUGIN", "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"),
    *("W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN", "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN", "MIXED_PRECISION", "NO_QUANT"),
)
_CACHE_FORMATS = {"INT8": "int8", "FP8": "float8"}


@dataclass(frozen=True, kw_only=True)
class Variant:
    """What a family says of its TensorRT-LLM checkpoints."""

    class_prefix: str = ""  # how `architecture` begins, in lower case, in a config that names no model type
    fields: Mapping[str, str] = field(default_factory=DECODER_FIELDS.copy)  # to the original config's names
    defaults: Mapping[str, Any] = field(default_factory=dict)
    renamed_modules: Mapping[str, str] = field(default_factory=dict)  # from the usual names to the family's own
    fused_qkv: str = ""  # the module that holds all three projections, if the original has one


def is_tensorrt(config: Mapping[str, Any]) -> bool:
    return isinstance(config.get("architecture"), str) and not config.get("architectures")


def original_config(config: Mapping[str, Any], variants: Mapping[str, Variant]) -> dict[str, Any]:
    """`variants` are by model type."""
    moe = _section(config, "moe")
    _check.choice(
        "position_embedding_type", config.get("position_embedding_type") or "rope_gpt_neox", ("rope_gpt_neox", "yarn")
    )
    architecture = config["architecture"]
    prefixes = {one.class_prefix: model_type for model_type, one in variants.items() if one.class_prefix}
    guess = next((prefixes[prefix] for prefix in prefixes if architecture.lower().startswith(prefix)), None)
    model_type = _check.choice(f"the qwen_type of {show(architecture)}", config.get("qwen_type") or guess, variants)
    variant = variants[model_type]
    return {
        **variant.defaults,
        **{variant.fields.get(name, name): value for name, value in config.items() if value is not None},
        "model_type": model_type,
        "hidden_act": "silu" if config.get("hidden_act") == "swiglu" else config.get("hidden_act"),
        "architectures": [architecture] if architecture.endswith("ForSequenceClassification") else [],
        "num_experts": moe.get("num_experts"),
        "num_experts_per_tok": moe.get("top_k"),
        "norm_topk_prob": moe.get("normalization_mode") in (1, "RENORMALIZE"),
        "tie_word_embeddings": True,  # which shares the two only if they are equal, or the head is absent
        **_quantized_fields(config),
    }


def _algorithm(config: Mapping[str, Any]) -> str:
    """Empty for floats."""
    named = _section(config, "quantization").get("quant_algo") or "NO_QUANT"
    return _check.choice("quant_algo", named, _ALGORITHMS).removesuffix("NO_QUANT")


def _quantized_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization_config is for estimates of memory, which are made from the config alone."""
    if not (algorithm := _algorithm(config)):
        return {}
    sizes = {"bits": 4 if algorithm.startswith("W4") else 8, "group_size": config["quantization"].get("group_size")}
    return {
        "weight_layout": config.get("weight_layout", "auto"),
        "quantization_config": {"quant_method": "compressed-tensors", **sizes},
    }


class Ranks:
    """`config` is the original one."""

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], variant: Variant) -> None:
        mapping = _section(config, "mapping")
        self._tp, pp = (
            _check.integer(f"mapping.{key}", mapping.get(key, 1), 1, 4096) for key in ("tp_size", "pp_size")
        )
        _check.integer("mapping.world_size", mapping.get("world_size", self._tp * pp), self._tp * pp, self._tp * pp)
        self._config, self._variant = config, variant
        self._num_experts = _check.integer("moe.num_experts", config["num_experts"] or 0, 0)
        self._num_labels = _check.integer("num_labels", config.get("num_labels", 1), 1)
        self.files = [files.stored(files.require(f"rank{rank}.safetensors")) for rank in range(self._tp * pp)]
        self._algorithm = _algorithm(config)
        ranks = [QuantizedRank(safetensors.read_file(file), self._algorithm) for file in self.files]
        layout = cache(lambda: _layout(config, ranks))
        self._ranks = [rank.planes(layout) for rank in ranks]

    @property
    def scheme(self) -> Scheme:
        methods = (method for method in ("awq", "gptq", "fp8") if method in self._algorithm.lower())
        cache_algorithm = _section(self._config, "quantization").get("kv_cache_quant_algo") or "FP8"
        cache_format = _CACHE_FORMATS[_check.choice("kv_cache_quant_algo", cache_algorithm, _CACHE_FORMATS)]
        return Scheme(next(methods, self._algorithm), cache_format=cache_format)

    def tensors(self) -> Tensors:
        tensors: Tensors = {}
        first_layer = 0
        for first_rank in range(0, len(self._ranks), self._tp):
            stage, num_layers = self._ranks[first_rank : first_rank + self._tp], 0
            for name in dict.fromkeys(name for rank in stage for name in rank):
                parts = [rank[name] for rank in stage if name in rank]
                if len({(part.dtype, part.shape) for part in parts}) > 1:
                    _check.refuse(f"each rank's {show(name)}", [(one.dtype, *one.shape) for one in parts], "alike")
                if len(parts) < len(stage) and name.rpartition(".")[2] in PLANES:
                    _check.refuse(f"the number of rank files with {show(name)}", len(parts), str(len(stage)))
                if layer := _LAYER.fullmatch(name):  # numbered from 0 on each stage
                    num_layers = max(num_layers, int(layer[1]) + 1)
                    scope = f"model.layers.{first_layer + int(layer[1])}"
                    tensors |= {
                        f"{scope}.{module}.{layer[3]}": one for module, one in self._join_layer(name, layer[2], parts)
                    }
                else:
                    tensors.update([self._join_global(name, parts, stage[0])])
            first_layer += num_layers
        tensors = as_matrices(tensors, self._unpadded)
        for ours, theirs in self._variant.renamed_modules.items():
            tensors = {name.replace(ours, theirs): tensor for name, tensor in tensors.items()}
        return tensors

    def _unpadded(self, scope: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """An MLP of integers is padded at its end, until each rank has whole tiles and groups."""
        size = self._config.get("intermediate_size")
        axis = {"mlp.gate_proj": 0, "mlp.up_proj": 0, "mlp.down_proj": 1}.get(scope.split(".", 3)[-1])
        if axis is None or not isinstance(size, int) or size < 1:
            return shape
        spans = (cutlass.TILE_INPUTS, _section(self._config, "quantization").get("group_size"))
        units = [span * self._tp for span in spans if isinstance(span, int) and span > 0]
        is_padded = any(shape[axis] == -(-size // unit) * unit for unit in units)
        return (*shape[:axis], size, *shape[axis + 1 :]) if is_padded else shape

    def _join_global(self, name: str, parts: list[Tensor], first_rank: Tensors) -> tuple[str, Tensor]:
        scope = name.rpartition(".")[0]
        planes = (first_rank.get(f"{scope}.{plane}") for plane in ("weight", *LEVEL_PLANES))
        share = next(filter(None, planes), parts[0]).shape
        if scope not in ("transformer.vocab_embedding", "lm_head") or (len(parts[0].shape), len(share)) != (2, 2):
            return name.replace("transformer.ln_f", "model.norm"), parts[0]
        scores = scope == "lm_head" and bool(self._config["architectures"])
        num_rows = self._num_labels if scores else self._config["vocab_size"]
        whole = parts[0]
        if share[0] < num_rows or share[1] < self._config["hidden_size"]:
            whole = concatenate(name, parts, axis=int(share[0] >= num_rows))
        original = "score" if scores else scope.replace("transformer.vocab_embedding", "model.embed_tokens")
        return name.replace(scope, original), whole.rows(0, min(num_rows, whole.shape[0]))  # less its padding

    def _join_layer(self, name: str, module: str, parts: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        num_axes = len(parts[0].shape)
        if module == "attention.qkv" and num_axes:
            yield from self._join_attention(name, parts)
        elif module in ("mlp.fc", "mlp.proj") and num_axes == 3:
            yield from self._join_experts(name, module, parts)
        elif module == "mlp.shared_expert.fc" and num_axes:  # up first, then gate, on each rank
            for index, half in enumerate(("up_proj", "gate_proj")):
                size = parts[0].shape[0] // 2
                yield f"mlp.shared_expert.{half}", concatenate(name, [part.rows(index * size, size) for part in parts])
        else:
            original, axis = _MODULES.get(module, (module, None))
            yield original, parts[0] if axis is None or axis >= num_axes else concatenate(name, parts, axis)

    def _join_attention(self, name: str, parts: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each rank has its queries, keys and values; with fewer KV heads than ranks, neighbours have the same one."""
        num_heads = self._config["num_attention_heads"]
        num_kv_heads = self._config.get("num_key_value_heads", num_heads)
        own, own_kv = num_heads // self._tp, max(1, num_kv_heads // self._tp)
        size, spare = divmod(parts[0].shape[0], own + 2 * own_kv)
        if spare:
            _check.refuse(f"the rows of {show(name)}", parts[0].shape[0], f"{own + 2 * own_kv} heads of one size")
        distinct = parts[:: max(1, self._tp // num_kv_heads)]
        joined = [
            concatenate(name, [part.rows(first * size, count * size) for part in ranks])
            for first, count, ranks in ((0, own, parts), (own, own_kv, distinct), (own + own_kv, own_kv, distinct))
        ]
        if self._variant.fused_qkv:
            yield self._variant.fused_qkv, concatenate(name, joined)
        else:
            yield from zip(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), joined, strict=True)

    def _join_experts(self, name: str, module: str, parts: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Consecutive ranks hold different experts, and ranks beyond those hold the next share of each."""
        num_groups = min(len(parts), max(1, self._num_experts // max(1, parts[0].shape[0])))

        def join(shares: list[Tensor], axis: int) -> Tensor:
            return concatenate(
                name, [concatenate(name, shares[group::num_groups], axis) for group in range(num_groups)]
            )

        if module == "mlp.proj":
            yield "mlp.experts.down_proj", join(parts, 2)
        else:
            yield "mlp.experts.up_proj", join([halves(part)[0] for part in parts], 1)
            yield "mlp.experts.gate_proj", join([halves(part)[1] for part in parts], 1)


def _layout(config: Mapping[str, Any], ranks: list[QuantizedRank]) -> str:
    named = _check.choice("weight_layout", config.get("weight_layout", "auto"), ("auto", *cutlass.LAYOUTS))
    if named != "auto":
        return named
    if inferred := cutlass.infer_layout(matrix for rank in ranks for matrix in rank.packed_matrices()):
        return inferred
    raise ModelError(
        "The integers of this TensorRT-LLM checkpoint are laid out for the GPU that converted it, and their values "
        """do not show which it was. Use hf_overrides={"weight_layout": "sm80"}, or "sm90" if it was an H100 or H200."""
    )


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if not isinstance(section := config.get(name) or {}, Mapping):
        _check.refuse(name, section, "an object")
    return section
