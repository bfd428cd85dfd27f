"""Matches an adapter's tensors with a model's modules, leaving none over."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NoReturn

import numpy as np

from headrace.core.adapters import Delta
from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.weight import FLOAT_FORMATS
from headrace.weights.adapters.config import AdapterConfig
from headrace.weights.checkpoint import language_name
from headrace.weights.floats import Floats
from headrace.weights.naming import USUAL_NAMING, Naming
from headrace.weights.tensor import Tensors

_KEY = re.compile(
    r"(?:base_model\.(?:model\.)?)?(?P<module>.+?)\."
    r"(?P<part>(?:base_layer\.)*lora_[AB]\.weight|lora_embedding_[AB]|(?:base_layer\.)?(?:weight|bias))"
)
_EXPERT = re.compile(r"(.*\.experts)\.(0|[1-9][0-9]{0,5})\.(\w+)")
_TOWER = re.compile(r"visual|vision|image|audio|projector|connector|encoder")
_LAYER = re.compile(r"\.(\d+)\.")


@dataclass(frozen=True)
class Targets:
    """What can be adapted in a model."""

    shapes: Mapping[str, tuple[int, ...]]  # of each module's whole matrix
    table: str
    biased: frozenset[str]
    skipped: Sequence[str]  # patterns of tensors that change no result
    max_rank: int
    naming: Naming = USUAL_NAMING


@dataclass
class Contents:
    config: AdapterConfig
    deltas: dict[str, Delta] = field(default_factory=dict)  # by module, in float32
    saved_bases: set[str] = field(default_factory=set)  # whose `weight` PEFT saved only in case it had been changed
    virtual_tokens: Floats | None = None
    changes_tower: bool = False  # which is left as it is, so the adapter serves only text


class ModuleReader:
    def __init__(self, config: AdapterConfig, tensors: Tensors, targets: Targets) -> None:
        self._config, self._tensors, self._targets = config, tensors, targets
        self._contents = Contents(config)
        self._experts: defaultdict[str, dict[int, Delta]] = defaultdict(dict)
        # An adapter may have been trained without the head, and so without the trunk's name.
        trunk = targets.table.partition(".")[0] + "."
        self._names = {short: name for name in targets.shapes for short in (name, name.removeprefix(trunk))}
        self._names.setdefault("lm_head", "embed_out")

    def read(self) -> Contents:
        config, modules = self._config, defaultdict[str, dict[str, str]](dict)
        config.check_biases(self._tensors)
        for key in self._tensors:
            if (match := _KEY.fullmatch(key)) and match["part"] not in modules[match["module"]]:
                modules[match["module"]][match["part"]] = key
            elif key != "prompt_embeddings" or config.is_lora:
                self._refuse_unclaimed(key)
        if not config.is_lora:
            width = self._targets.shapes[self._targets.table][1]
            self._contents.virtual_tokens = self._read("prompt_embeddings", config.num_virtual_tokens, width)
        elif not modules:
            raise ModelError("It has no tensors. Save it again.")
        for module, parts in modules.items():
            self._read_module(module, parts)
        for name, experts in self._experts.items():
            self._contents.deltas[name] = _stack(experts, self._targets.shapes[name])
        self._check_layers()
        return self._contents

    def _find(self, module: str) -> str | None:
        name = self._names.get(self._targets.naming.in_program(language_name(module)))
        return name if name in self._targets.shapes else None

    def _read_module(self, module: str, parts: dict[str, str]) -> None:
        """Takes what it understands out of `parts`."""
        shapes = self._targets.shapes
        expert = _EXPERT.fullmatch(self._targets.naming.in_program(module))
        if (name := self._find(module)) and len(shapes[name]) == 2:
            if name in self._contents.deltas:
                raise ModelError(f"It adapts {name} twice, under two names. Save it again.")
            self._contents.deltas[name] = self._read_matrix(module, name, parts)
        elif expert and (name := self._find(f"{expert[1]}.{expert[3]}")) and int(expert[2]) < shapes[name][0]:
            self._experts[name][int(expert[2])] = self._halves(module, parts, "lora_{}.weight", *shapes[name][1:])
        elif name := self._find(f"{module}.down_proj"):
            for nesting in ("", "base_layer.") if len(shapes[name]) == 3 else ():
                self._read_fused_experts(module, name.removesuffix("down_proj"), parts, nesting + "lora_{}.weight")
        elif any(fnmatchcase(f"{language_name(module)}.weight", pattern) for pattern in self._targets.skipped):
            self._contents.changes_tower |= bool(_TOWER.search(module)) and self._has_effect(parts)
            return
        if parts:
            self._refuse_unclaimed(min(parts.values()))

    def _has_effect(self, parts: Mapping[str, str]) -> bool:
        """Training on text alone leaves a tower's B matrices at zero."""
        return any(self._tensors[key].whole().any() for part, key in parts.items() if not part.endswith("_A.weight"))

    def _read_matrix(self, module: str, name: str, parts: dict[str, str]) -> Delta:
        outputs, inputs = self._targets.shapes[name]
        if name == self._targets.table:
            delta = self._halves(module, parts, "lora_embedding_{}", inputs, outputs)
            delta = replace(delta, down=None if delta.down is None else delta.down.T)
        else:
            delta = self._halves(module, parts, "lora_{}.weight", outputs, inputs)
        for nesting in ("", "base_layer."):
            if f"{nesting}weight" in parts:
                bias = f"{nesting}bias"
                delta = replace(
                    delta,
                    weight=self._read(parts.pop(f"{nesting}weight"), outputs, inputs),
                    bias=self._read(parts.pop(bias, f"{module}.{bias}"), outputs)
                    if name in self._targets.biased
                    else None,
                )
                self._contents.saved_bases |= {name} if nesting else set()
        return delta

    def _keys(self, module: str, parts: dict[str, str], template: str) -> list[str]:
        """Of A and B, or none if there is neither."""
        wanted = [template.format(half) for half in "AB"]
        return [parts.pop(part, f"{module}.{part}") for part in wanted] if parts.keys() & set(wanted) else []

    def _rank_and_scale(self, module: str, num_fused: int = 1) -> tuple[int, float]:
        rank, scale = self._config.rank_and_scale(module)
        if rank > num_fused * self._targets.max_rank:
            raise ModelError(
                f"{show(module)} has rank {rank}, but max_lora_rank is {self._targets.max_rank}. "
                f"Raise that to {-(-rank // num_fused)}."
            )
        return rank, scale

    def _halves(self, module: str, parts: dict[str, str], template: str, outputs: int, inputs: int) -> Delta:
        if not (keys := self._keys(module, parts, template)):
            return Delta()
        rank, scale = self._rank_and_scale(module)
        return Delta(self._read(keys[0], rank, inputs), self._read(keys[1], outputs, rank, scale=scale))

    def _read_fused_experts(self, module: str, scope: str, parts: dict[str, str], template: str) -> None:
        """A is [expert and rank, inputs] and B [outputs, rank and expert]. Only their sizes tell the matrix."""
        if not (keys := self._keys(module, parts, template)):
            return
        count, hidden, inner = self._targets.shapes[scope + "down_proj"]
        a, b = ((*self._tensors[key].shape, 0, 0) if key in self._tensors else (0, 0) for key in keys)
        is_down = sorted((a[1], b[0])) == sorted((hidden, inner))
        outputs, inputs = (hidden, inner) if is_down else (2 * inner, hidden)
        naming = self._targets.naming
        if outputs == inputs and not self._config.orients_experts(inputs_first=naming.experts_inputs_first):
            raise ModelError(
                f"{show(keys[0])} adapts a square matrix, and its version of PEFT leaves open which way round. "
                "Merge the adapter into its base with the version that trained it."
            )
        is_swapped = (a[1], b[0]) == (outputs, inputs) != (inputs, outputs)
        rank, scale = self._rank_and_scale(
            f"{module}.{'down_proj' if is_down else 'gate_up_proj'}", 1 if is_down else 2
        )
        down = self._read(keys[0], count * rank, outputs if is_swapped else inputs).reshape(count, rank, -1)
        up = self._read(keys[1], inputs if is_swapped else outputs, count * rank, scale=scale)
        up = up.reshape(-1, rank, count).transpose(2, 0, 1)
        if is_swapped:
            down, up = up.swapaxes(1, 2), down.swapaxes(1, 2)
        names = ["down_proj"] if is_down else ["gate_proj", "up_proj"]
        is_interleaved = naming.interleaves_experts and not is_down
        pieces = [up[:, 0::2], up[:, 1::2]] if is_interleaved else np.split(up, len(names), axis=1)
        for name, rows in zip(names, pieces, strict=True):
            self._contents.deltas[scope + name] = Delta(down, rows)

    def _read(self, key: str, *shape: int, scale: float = 1.0) -> Floats:
        if (tensor := self._tensors.get(key)) is None:
            raise ModelError(f"It lacks the tensor {show(key)}. Download or save it again.")
        if tensor.dtype not in FLOAT_FORMATS:
            raise ModelError(
                f"Its tensor {show(key)} is {show(tensor.dtype)}. Save it in float32, float16 or bfloat16."
            )
        if tensor.shape != shape:
            raise ModelError(
                f"Its tensor {show(key)} has shape {list(tensor.shape)}, where this model and its config call for "
                f"{list(shape)}. {self._other_base()}"
            )
        with np.errstate(all="ignore"):
            values: Floats = tensor.whole().astype(np.float32, copy=False)
            values *= np.float32(scale)
        if not np.isfinite(values).all():
            raise ModelError(f"Its tensor {show(key)} has values that are not finite. Download or train it again.")
        return values

    def _check_layers(self) -> None:
        """An adapter for a shallower model of the same width fits every module that it has."""
        for name, shape in self._targets.shapes.items() if self._config.covers_every_layer else ():
            # Experts and routers are not modules in every version of transformers.
            is_module = len(shape) == 2 and _LAYER.search(name) and not name.endswith((".gate", ".router"))
            if is_module and name not in self._contents.deltas and self._config.targets(name):
                raise ModelError(f"It has nothing for {name}, which its target_modules include. {self._other_base()}")

    def _refuse_unclaimed(self, key: str) -> NoReturn:
        raise ModelError(
            f"Its tensor {show(key)} is not for a projection, an embedding or a head of this model. "
            f"{self._other_base()}"
        )

    def _other_base(self) -> str:
        named = f", which it gives as {show(self._config.base_name)}" if self._config.base_name else ""
        return f"Use it with the model that it was trained on{named}, or merge it into that."


def _stack(experts: Mapping[int, Delta], shape: tuple[int, ...]) -> Delta:
    """Zeros stand in for a lower rank, and for an expert that was left alone."""
    halves = {
        index: (one.down, one.up) for index, one in experts.items() if one.down is not None and one.up is not None
    }
    rank = max(len(down) for down, _ in halves.values())
    downs, ups = np.zeros((shape[0], rank, shape[2]), np.float32), np.zeros((*shape[:2], rank), np.float32)
    for index, (down, up) in halves.items():
        downs[index, : len(down)], ups[index, :, : len(down)] = down, up
    return Delta(downs, ups)
