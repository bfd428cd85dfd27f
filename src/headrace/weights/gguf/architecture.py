"""What a family says of its GGUF files: their settings, their tensors' names, and what conversion did to them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from headrace.core.checks import Checker
from headrace.core.errors import ModelError
from headrace.weights.floats import as_floats
from headrace.weights.gguf.container import Contents
from headrace.weights.gguf.layer import Layer

_MAX_BLOCKS = 512
_MAX_VECTOR = 4096
_PROJECTIONS = ("gate", "up", "down")
# The names that most decoders have in transformers.
DECODER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
EXPERT_FIELDS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
LOCAL_EXPERT_FIELDS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}


class _Noting(Mapping[str, Any]):
    """Adds each key that is looked up to `asked`."""

    def __init__(self, values: Mapping[str, Any], asked: set[str]) -> None:
        self._values, self._asked = values, asked

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Settings:
    """A file's metadata under its architecture's name."""

    def __init__(self, contents: Contents, name: str) -> None:
        self.check = Checker(ModelError, f"In {contents.files[0].path}, ")
        self.name = name
        self.tensors = contents.tensors
        prefix = f"{name}."
        own = {key.removeprefix(prefix): value for key, value in contents.metadata.items() if key.startswith(prefix)}
        self.values = _Noting(own, contents.asked)

    def size(self, key: str, default: int | None = None, low: int = 1) -> int:
        return self.check.integer(f"{self.name}.{key}", self.values.get(key, default), low, 1 << 24)

    def array(self, key: str) -> list[Any]:
        if not isinstance(values := self.values.get(key, []), list):
            self.check.refuse(f"{self.name}.{key}", values, "an array")
        return values

    @property
    def num_blocks(self) -> int:
        return self.check.integer(f"{self.name}.block_count", self.values.get("block_count"), 1, _MAX_BLOCKS)

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        """A count that a file gives once for all its layers, or for each."""
        num_layers = self.num_blocks
        if not isinstance(counts := self.values.get(key), list):
            return [self.size(key, default)] * num_layers
        if len(counts) != num_layers:
            self.check.refuse(f"{self.name}.{key}", counts, f"a number, or one for each of {num_layers} layers")
        return [self.check.integer(f"{self.name}.{key}", count, 0, 1 << 24) for count in counts]

    def vector(self, name: str) -> list[float] | None:
        """The values of a tensor that holds a setting."""
        if not (tensor := self.tensors.get(name)):
            return None
        if len(tensor.shape) != 1 or tensor.shape[0] > _MAX_VECTOR:
            self.check.refuse(f"the shape of {name}", list(tensor.shape), "that of half a head")
        return list(as_floats(tensor).whole().tolist())

    def width_of(self, stem: str) -> int:
        """The inputs of the first layer's matrix of this name, or 0 if there is none."""
        tensor = self.tensors.get(f"blk.0.{stem}.weight")
        return tensor.shape[-1] if tensor else 0

    def window_kinds(self, period: int) -> list[str]:
        """`layer_types`. Unless the file has its own pattern, the last layer of each `period` sees every key."""
        key = "attention.sliding_window_pattern"
        if not isinstance(slides := self.values.get(key), list):
            period = self.size(key, period, low=0) or _MAX_BLOCKS + 1
            slides = [(index + 1) % period for index in range(self.num_blocks)]
        has_window = self.size("attention.sliding_window", 0, low=0)
        return ["sliding_attention" if has_window and flag else "full_attention" for flag in slides]

    def renamed(self, names: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
        return {new: self.values[prefix + old] for old, new in names.items() if prefix + old in self.values}


@dataclass(frozen=True)
class Architecture:
    name: str  # the file's general.architecture
    model_type: str
    _: KW_ONLY
    # From the keys of settings to the fields of config.json, beyond those that every architecture has.
    fields: Mapping[str, str] = field(default_factory=dict)
    honours: tuple[str, ...] = ()  # keys that others refuse, and that `config` reads
    # Fields that take more than a new name. They overrule all others, but rope_parameters are added to the usual ones.
    config: Callable[[Settings], Mapping[str, Any]] = lambda settings: {}
    # From a tensor's name or stem to the original one. "blk" is the scope of the layers.
    tensor_names: Mapping[str, str] = field(default_factory=DECODER_NAMES.copy)
    # Undoes the conversion of one layer. It is called for the tensors outside the layers too.
    restore: Callable[[Layer], None] = Layer.split_qkv
    leaves_tables_on_disk: bool = False  # so that its files may be larger than the memory
