"""The compressed-tensors checkpoint, under the source's own tensor names."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.log import logger
from headrace.quantizer.grid import Grid, Levels
from headrace.quantizer.options import PER_ROW, QuantizeOptions
from headrace.quantizer.shards import Shards
from headrace.quantizer.walk import Matrix
from headrace.weights.checkpoint import Checkpoint, language_name
from headrace.weights.floats import Floats
from headrace.weights.tensor import NUMBER_TYPES, dtype_of

_ENTRY_BYTES = 112  # of a header's entry, without its name


def _pack(levels: Floats, bits: int) -> NDArray[np.int32]:
    """Along the last axis, lowest bits first, with the middle added."""
    unsigned = (levels + (1 << (bits - 1))).astype(np.uint8, order="C")
    padded = np.pad(unsigned, ((0, 0), (0, -levels.shape[1] % (32 // bits))))
    return (padded if bits == 8 else padded[:, 0::2] | padded[:, 1::2] << 4).view(np.int32)


def _stem(name: str) -> str:
    """A tensor's name, or the scope of a layer's experts in any layout."""
    return re.sub(r"(?<=\.experts)\.(\d+\.\w+_proj\.weight|\w+_proj(\.weight)?)$", "", name)


class Output:
    def __init__(
        self, folder: Path, source: Checkpoint, matrices: Collection[Matrix], options: QuantizeOptions
    ) -> None:
        stored = source.as_stored
        self._folder, self._options = folder, options
        self._originals = {source.naming.in_program(language_name(name)): name for name in stored}  # by our names
        replaced = {_stem(matrix.weight.name) for matrix in matrices}
        self._kept = {name: stored[name] for ours, name in self._originals.items() if _stem(ours) not in replaced}
        self._spans = {self._module(matrix): options.span(matrix.common_width) for matrix in matrices}
        names = [*stored, *(f"{module}.weight_zero_point" for module in self._spans for _ in range(4))]
        self._shards = Shards(folder, 64 + sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names))
        self._format = {"fp8": "float-quantized", "smoothquant": "int-quantized"}.get(
            str(options.method), "pack-quantized"
        )
        if self._format == "int-quantized" and any(matrix.expert is not None for matrix in matrices):
            self._format = "pack-quantized"  # transformers reads integer experts in no other layout
        if any(_stem(ours) in replaced and ours.endswith(".experts.down_proj") for ours in self._originals):
            logger.warning(
                "The source's experts are fused, and each now becomes a module of its own. For some families "
                "transformers does not read those, and leaves the experts random. Headrace reads them."
            )
        if others := Counter(span for span in self._spans.values() if span != options.group_size):
            counts = (
                f"{n} get {'a scale for each row' if span == PER_ROW else f'groups of {span}'}"
                for span, n in others.items()
            )
            logger.warning("Groups of %d do not divide every matrix: %s.", options.group_size, ", and ".join(counts))

    def add(self, matrix: Matrix, grid: Grid, levels: Floats, scale_type: np.dtype[Any]) -> None:
        parts: dict[str, NDArray[Any]] = {"weight_scale": grid.scales.astype(scale_type)}
        if self._format == "pack-quantized":
            parts |= {
                "weight_packed": _pack(levels, grid.levels.bits),
                "weight_shape": np.array(levels.shape, np.int64),
            }
        else:
            parts["weight"] = levels.astype(dtype_of("float8_e4m3fn") if grid.levels.is_float else np.int8)
        if not grid.levels.symmetric:
            parts["weight_zero_point"] = _pack(grid.zeros.T, grid.levels.bits).T
        for part, values in parts.items():
            self._shards.add(f"{self._module(matrix)}.{part}", values)

    def finish(self, config: Mapping[str, Any], vectors: Mapping[str, Floats], levels: Levels) -> None:
        """Copies the other tensors, with `vectors` in place of theirs. config.json comes last."""
        changed = {self._originals[name]: values for name, values in vectors.items()}
        for name, tensor in self._kept.items():
            if tensor.dtype not in NUMBER_TYPES:
                continue  # an attention mask: the binding has refused whatever else is not a number
            dtype = dtype_of(str(tensor.dtype))
            pieces = [changed[name].astype(dtype)] if name in changed else tensor.pieces()
            self._shards.add_pieces(name, dtype, tensor.shape, pieces)
        self._shards.finish()
        floats = [
            name.removesuffix(".weight")
            for name, tensor in self._kept.items()
            if name.endswith(".weight") and len(tensor.shape) == 2
        ]
        settings = {
            "quant_method": "compressed-tensors",
            "format": self._format,
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(self._groups(levels))},
            "ignore": sorted({"lm_head", *map(self._pattern, floats)}),
        }
        (self._folder / "config.json").write_text(
            json.dumps({**config, "quantization_config": settings}, indent=2) + "\n"
        )

    def _module(self, matrix: Matrix) -> str:
        """Fused experts become a module each, since the format has no other place for their scales."""
        name = matrix.weight.name
        if matrix.expert is None:
            return self._originals[name].removesuffix(".weight")
        scope, own = _stem(name), f"{matrix.expert}.{name.split('.')[-2]}"
        if separate := self._originals.get(f"{scope}.{own}.weight"):
            return separate.removesuffix(".weight")
        fused = _stem(self._originals.get(f"{scope}.down_proj") or self._originals[f"{scope}.down_proj.weight"])
        return f"{fused if fused.endswith('.experts') else scope}.{own}"

    @staticmethod
    def _pattern(module: str) -> str:
        """Other engines put other prefixes before a module's name."""
        parts = language_name(module).removeprefix("model.").split(".")
        return "re:(.*\\.)?" + "\\.".join("\\d+" if part.isdecimal() else re.escape(part) for part in parts) + "$"

    def _groups(self, levels: Levels) -> Iterable[dict[str, Any]]:
        """The commonest group size is for every Linear, and the others name their modules."""
        activations = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}
        for rank, (span, _) in enumerate(Counter(self._spans.values()).most_common()):
            named = sorted({self._pattern(module) for module, its in self._spans.items() if its == span})
            yield {
                "targets": named if rank else ["Linear"],
                "format": self._format,
                "weights": {
                    "num_bits": levels.bits,
                    "type": "float" if levels.is_float else "int",
                    "symmetric": levels.symmetric,
                    "strategy": "channel" if span == PER_ROW else "group",
                    "group_size": None if span == PER_ROW else span,
                },
                "input_activations": activations if self._options.method == "smoothquant" else None,
            }
