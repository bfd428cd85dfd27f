"""What to make of a checkpoint."""

from dataclasses import dataclass, replace

from headrace.core.checks import Checker
from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.core.options import option

PER_ROW = -1


@dataclass(kw_only=True)
class QuantizeOptions:
    method: str | None = option(None, "rtn, gptq, awq, smoothquant or fp8. Default: gptq with --calibration, else rtn.")
    bits: int | None = option(None, "4 or 8. Default: 4, but 8 for smoothquant and fp8.")
    group_size: int | None = option(None, "Inputs to a scale, or -1 for all. Default: 32; -1 for smoothquant and fp8.")
    symmetric: bool | None = option(
        None, "No zero points: faster, and less exact. Default: at 8 bits, and for experts."
    )
    calibration: str | None = option(None, "A text or JSON Lines file that is like the model's real input.")
    calibration_tokens: int = option(16384, "How much of it to sample.")
    seed: int = option(0, "Chooses the sample.")
    revision: str | None = option(None, "Branch, tag or commit of a hub model.")
    download_dir: str | None = option(None, "Where hub files are cached, in place of the Hugging Face cache.")

    def __post_init__(self) -> None:
        check = Checker(OptionError)
        named = ("gptq" if self.calibration else "rtn") if self.method is None else self.method
        self.method = check.choice("--method", named, ("rtn", "gptq", "awq", "smoothquant", "fp8"))
        only_8_bits = self.method in ("smoothquant", "fp8")
        if self.bits is None:
            self.bits = 8 if only_8_bits else 4
        if self.bits not in ((8,) if only_8_bits else (4, 8)):
            check.refuse("--bits", self.bits, f"8 for {self.method}" if only_8_bits else "4 or 8")
        if self.group_size is None:
            self.group_size = PER_ROW if only_8_bits else 32
        if self.group_size not in (PER_ROW, 16) and (self.group_size < 1 or self.group_size % 32):
            check.refuse("--group-size", self.group_size, "16, a multiple of 32, or -1 for whole rows")
        check.integer("--calibration-tokens", self.calibration_tokens, 1, 1 << 24)
        check.integer("--seed", self.seed, 0)
        if self.is_calibrated and not self.calibration:
            raise OptionError(
                f"--method {self.method} needs sample text. Pass --calibration FILE, or use --method rtn."
            )

    @property
    def is_calibrated(self) -> bool:
        return self.method in ("gptq", "awq", "smoothquant")

    def suited_to(self, *, has_experts: bool) -> "QuantizeOptions":
        """transformers reads experts only without zero points, and FP8 experts only with a scale for each row."""
        symmetric = self.method in ("smoothquant", "fp8") or (
            has_experts or self.bits == 8 if self.symmetric is None else self.symmetric
        )
        if has_experts and (not symmetric or (self.method == "fp8" and self.group_size != PER_ROW)):
            logger.warning(
                "transformers will not load these experts. Leave out --no-symmetric or --group-size if it must."
            )
        return replace(self, symmetric=symmetric)

    def span(self, num_inputs: int) -> int:
        """compressed-tensors needs whole groups, so a matrix that has none gets smaller ones."""
        sizes = [*range(self.group_size or 0, 0, -32), 16] if self.group_size != PER_ROW else []
        return next((size for size in sizes if num_inputs % size == 0), PER_ROW)
