"""From an image to patches. Each step rounds as transformers' PIL processors do."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.media.decoded import Pixels
from headrace.models.config import Fields
from headrace.models.towers.blocks import squares
from headrace.weights.floats import Floats

LANCZOS, BILINEAR, BICUBIC = Image.Resampling.LANCZOS, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALVES = (0.5, 0.5, 0.5)
LOW_DETAIL_PIXELS = 512 * 512  # what OpenAI's detail="low" stands for

check_option = Checker(RequestError, "In mm_processor_kwargs, ")


class Preprocessor:
    """The settings that every image processor has. The arguments are the family's defaults."""

    def __init__(
        self, settings: Fields, resample: int, mean: Sequence[float] = HALVES, std: Sequence[float] = HALVES
    ) -> None:
        self._resample = settings.check.integer("resample", settings.get("resample", int(resample)), 0, 5)
        factor = settings.positive("rescale_factor", 1 / 255) if settings.flag("do_rescale", True) else 1.0
        self.mean = _by_channel(settings, "image_mean", mean, above_zero=False)
        levels = np.tile((np.arange(256) * factor).astype(np.float32), (3, 1))
        if settings.flag("do_normalize", True):
            deviations = _by_channel(settings, "image_std", std, above_zero=True)
            levels = (levels - np.array(self.mean, np.float32)[:, None]) / np.array(deviations, np.float32)[:, None]
        self._levels: Floats = levels  # [channel, byte]

    def resize(self, pixels: Pixels, height: int, width: int) -> Pixels:
        if pixels.shape[:2] == (height, width):
            return pixels
        return np.asarray(Image.fromarray(pixels).resize((width, height), self._resample))

    def normalize(self, pixels: Pixels) -> Floats:
        """The last axis is the channel's."""
        return np.stack([levels.take(pixels[..., channel]) for channel, levels in enumerate(self._levels)], axis=-1)

    def patches(self, pixels: Pixels, side: int) -> Floats:
        """Row by row, each flattened as a convolution's kernel is: channel, y, x."""
        return self.normalize(squares(pixels, side)).transpose(0, 3, 1, 2).reshape(-1, 3 * side * side)


def pixel_budget(options: Mapping[str, Any], default: int) -> int:
    """A request's `max_pixels`, which its `detail` may lower."""
    budget = check_option.integer("max_pixels", options.get("max_pixels", default), 1)
    is_low = check_option.choice("detail", options.get("detail", "auto"), ("auto", "low", "high")) == "low"
    return min(budget, LOW_DETAIL_PIXELS) if is_low else budget


def padded(pixels: Pixels, height: int, width: int, color: Sequence[int] = (0, 0, 0)) -> Pixels:
    """In the middle of a larger image."""
    canvas = np.full((height, width, 3), color, np.uint8)
    top, left = (height - pixels.shape[0]) // 2, (width - pixels.shape[1]) // 2
    canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvas


def _by_channel(settings: Fields, name: str, default: Sequence[float], *, above_zero: bool) -> list[float]:
    given = settings.get(name, default)
    values = given if isinstance(given, list | tuple) else [given] * 3
    if len(values) != 3:
        settings.check.refuse(name, given, "three numbers")
    return [settings.check.number(f"each of {name}", value, 0, above=above_zero) for value in values]
