"""Reads config.json, as transformers 4 and 5 write it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.options import MAX_TOKENS
from headrace.core.weight import Axis
from headrace.program.ops import Activation

# Several times any published model's, and small enough that building a program is quick.
MAX_LAYERS = MAX_HEADS = 512
MAX_HEAD_DIM = 4096
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}


class Fields:
    """Typed access to a JSON object. A field that is absent or null takes the default that the caller gives."""

    def __init__(self, values: Mapping[str, Any], origin: str, asked: set[str] | None = None) -> None:
        self.values = values
        self.origin = origin
        self.asked = set() if asked is None else asked  # the names that have been looked up
        self.check = Checker(ModelError, f"In {origin}, ")

    def get(self, name: str, default: Any = None) -> Any:
        self.asked.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def size(self, name: str, default: int | None = None, *, high: int = MAX_TOKENS) -> int:
        return self.check.integer(name, self.get(name, default), 1, high)

    def count(self, name: str) -> int:
        return self.check.integer(name, self.get(name), 0, MAX_TOKENS)

    def positive(self, name: str, default: float | None = None) -> float:
        return self.check.number(name, self.get(name, default), 0, 1e30, above=True)

    def flag(self, name: str, default: bool) -> bool:
        return self.check.flag(name, self.get(name, default))

    def section(self, name: str) -> Mapping[str, Any]:
        if not isinstance(section := self.get(name, {}), Mapping):
            self.check.refuse(name, section, "an object")
        return section

    def activation(self, default: str, name: str = "hidden_act") -> Activation:
        return _ACTIVATIONS[self.check.choice(name, self.get(name, default), _ACTIVATIONS)]

    def with_defaults(self, **defaults: Any) -> "Fields":
        """Defaults for absent fields only: an explicit null often means something else."""
        return Fields({**defaults, **self.values}, self.origin, self.asked)

    def unsupported(self, name: str, feature: str) -> NoReturn:
        raise ModelError(
            f"In {self.origin}, {name} is {show(self.get(name))}, but Headrace does not implement {feature}. "
            "Use a model without it."
        )


@dataclass(frozen=True)
class Shape:
    """The sizes that every family has."""

    vocab: Axis
    hidden: Axis
    ffn: Axis
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int

    @property
    def q_heads(self) -> Axis:
        return Axis("q_heads", self.num_heads * self.head_dim)

    @property
    def kv_heads(self) -> Axis:
        return Axis("kv_heads", self.num_kv_heads * self.head_dim)


def read_shape(fields: Fields) -> Shape:
    hidden, num_heads = fields.size("hidden_size"), fields.size("num_attention_heads", high=MAX_HEADS)
    num_kv_heads = fields.size("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        fields.check.refuse("num_key_value_heads", num_kv_heads, f"a divisor of num_attention_heads, {num_heads}")
    return Shape(
        vocab=Axis("vocab", fields.size("vocab_size")),
        hidden=Axis("hidden", hidden),
        ffn=Axis("ffn", fields.size("intermediate_size")),
        num_layers=fields.size("num_hidden_layers", high=MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=fields.size("head_dim", hidden // num_heads, high=MAX_HEAD_DIM),
    )
