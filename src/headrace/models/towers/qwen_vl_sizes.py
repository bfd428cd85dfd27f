"""Which frames the Qwen models see, and at what size. Within the budgets it is what transformers' processors choose."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.media.decoded import Video
from headrace.models.config import Fields
from headrace.models.towers.pixels import check_option, pixel_budget
from headrace.models.towers.tower import TowerFiles

OPTIONS = (
    *("max_pixels", "min_pixels", "size", "do_resize", "detail"),
    *("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "total_pixels"),
)
Options = Mapping[str, Any]

# The defaults on a CPU. A video has the tokens of a few images, which leaves 64 for each pair of its frames.
_CPU_IMAGE_TOKENS, _CPU_IMAGES_PER_VIDEO, _CPU_FRAMES = 512, 4, 64
_USUAL_FPS = 2.0
_MAX_ASPECT = 200
_MAX_AREA = 1 << 40


class Sizes:
    """Qwen2-VL's and Qwen2.5-VL's. Areas are in pixels."""

    video_areas: ClassVar[tuple[int, int]] = (128 * 28 * 28, 768 * 28 * 28)
    areas_are_of_clip: ClassVar[bool] = False  # whether a video's `size` bounds all its frames together
    samples_given_frames: ClassVar[bool] = False

    def __init__(self, files: TowerFiles, video: Fields, block_size: int, group_size: int) -> None:
        """A token stands for a square of `block_size` pixels, in `group_size` frames."""
        self._block_size, self._group_size, self._is_on_cpu = block_size, group_size, files.is_on_cpu
        self._image, self._video = files.settings["image"], video
        self._image_areas = _areas(self._image.check, self._image.values, (56 * 56, 1280 * 28 * 28))
        self._video_areas = _areas(video.check, video.values, self.video_areas)
        self.max_pixels = self._image_areas[1]
        if files.is_on_cpu:
            self.max_pixels = min(self.max_pixels, _CPU_IMAGE_TOKENS * block_size**2)

    def of_image(self, height: int, width: int, options: Options) -> tuple[int, int]:
        if not check_option.flag("do_resize", options.get("do_resize", self._image.flag("do_resize", True))):
            return self._unresized(height, width)
        asked_least, budget = _areas(check_option, options, (0, 0))
        budget = pixel_budget({**options, "max_pixels": budget or max(self.max_pixels, asked_least)}, 0)
        return self._fitted(height, width, 1, asked_least or self._image_areas[0], budget)

    def of_frames(self, height: int, width: int, num_frames: int, options: Options) -> tuple[int, int]:
        """`min_pixels` and `max_pixels` bound each frame, and `total_pixels` all of them."""
        if not check_option.flag("do_resize", options.get("do_resize", self._video.flag("do_resize", True))):
            return self._unresized(height, width)
        count = num_frames + -num_frames % self._group_size
        own_areas = _areas(check_option, {"size": options.get("size")}, self._video_areas)
        least, most = (area if self.areas_are_of_clip else area * count for area in own_areas)
        asked_least, asked_most = _areas(check_option, {**options, "size": None}, (0, 0))
        most = asked_most * count or max(most, asked_least * count)
        if "total_pixels" in options:
            most = min(most, check_option.integer("total_pixels", options["total_pixels"], 1, _MAX_AREA))
        elif self._is_on_cpu and "size" not in options:
            per_image = max(_CPU_IMAGE_TOKENS * self._block_size**2, asked_most, asked_least)
            per_clip = per_image * min(count, _CPU_IMAGES_PER_VIDEO * self._group_size)
            most = min(most, max(per_clip, asked_least * count))
        if self.areas_are_of_clip and (scale := self._block_size / min(height, width)) > 1:
            height, width = int(height * scale), int(width * scale)
        return self._fitted(height, width, count, asked_least * count or min(least, most), most)

    def frames_of(self, video: Video, options: Options) -> tuple[list[int], float]:
        """The indices of the frames to use, and the rate of the video that they come from."""
        fps = _asked_fps(options)
        rate, total = video.fps or fps or _USUAL_FPS, video.num_frames
        samples = video.needs_sampling
        if samples is None:
            is_usual = fps or self._video.flag("do_sample_frames", self.samples_given_frames)
            samples = bool(video.fps and is_usual) or "num_frames" in options or "max_frames" in options
        if not check_option.flag("do_sample_frames", options.get("do_sample_frames", samples)):
            return list(range(total)), rate
        count = options.get("num_frames", None if fps else self._video.get("num_frames"))
        if count is None:
            fewest, most = self._video.size("min_frames", 4), self._video.size("max_frames", 768)
            fewest = check_option.integer("min_frames", options.get("min_frames", fewest), 1)
            most = max(fewest, min(most, _CPU_FRAMES)) if self._is_on_cpu and not fps else most
            most = check_option.integer("max_frames", options.get("max_frames", most), 1)
            count = int(min(max(total / rate * (fps or self._video.positive("fps", _USUAL_FPS)), fewest), most, total))
        else:
            count = self.rounded_count(check_option.integer("num_frames", count, 1, 1 << 24))
        return self.spread(min(count, total), total), rate

    def rounded_count(self, count: int) -> int:
        return round(count / self._group_size) * self._group_size

    def spread(self, count: int, total: int) -> list[int]:
        count = max(1, count - count % self._group_size)
        return [int(np.float32(number * (total / count))) for number in range(count)]

    def _fitted(self, height: int, width: int, count: int, least: int, most: int) -> tuple[int, int]:
        """Whole blocks, so that `count` such frames have an area from `least` to `most`."""
        if max(height, width) > _MAX_ASPECT * min(height, width):
            raise RequestError(
                f"It has {width} by {height} pixels, but one side may be at most {_MAX_ASPECT} times the other. "
                "Cut it into parts, or pad it."
            )
        block = self._block_size
        rows, columns = round(height / block), round(width / block)
        if count * rows * columns * block**2 > most:
            shrinkage = math.sqrt(count * height * width / most)
            rows, columns = (max(1, math.floor(side / shrinkage / block)) for side in (height, width))
        elif count * rows * columns * block**2 < least:
            growth = math.sqrt(least / (count * height * width))
            rows, columns = (math.ceil(side * growth / block) for side in (height, width))
        return rows * block, columns * block

    def _unresized(self, height: int, width: int) -> tuple[int, int]:
        if height % self._block_size or width % self._block_size:
            raise RequestError(
                f"It has {width} by {height} pixels, but with do_resize false each side must be a multiple of "
                f"{self._block_size}. Resize it, or give do_resize as true."
            )
        return height, width


class Qwen3Sizes(Sizes):
    video_areas = (128 * 32 * 32, 768 * 32 * 32)
    areas_are_of_clip = samples_given_frames = True

    def rounded_count(self, count: int) -> int:
        return count

    def spread(self, count: int, total: int) -> list[int]:
        return [round(place) for place in np.linspace(0, total - 1, count).tolist()]


def _areas(check: Checker, given: Options, defaults: tuple[int, int]) -> tuple[int, int]:
    """The least and the most. In `size` the two "edges" are areas too."""
    size = {} if given.get("size") is None else given["size"]
    names = (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
    if not isinstance(size, Mapping) or any(size[name] for name in size.keys() - {*names[0], *names[1]}):
        check.refuse("size", size, 'two areas, such as {"shortest_edge": 3136, "longest_edge": 1003520}')
    areas = list(defaults)
    for index, (name, edge) in enumerate(names):
        for spelling, area in ((name, size.get(name)), (edge, size.get(edge)), (name, given.get(name))):
            if area is not None:
                areas[index] = check.integer(spelling, area, 1, _MAX_AREA)
    return areas[0], areas[1]


def _asked_fps(options: Options) -> float | None:
    """Qwen's own utilities give a list, with a rate for each of the prompt's videos."""
    given = options.get("fps", [])
    listed = given if isinstance(given, list | tuple) else [given]
    rates = {check_option.number("fps", rate, 1e-3, 1e6) for rate in listed}
    if len(rates) > 1:
        raise RequestError(
            f"In mm_processor_kwargs, fps is {show(given)}, but all the videos share one. "
            'Give each video as (frames, {"fps": ...}) instead.'
        )
    if rates and "num_frames" in options:
        raise RequestError("mm_processor_kwargs has both fps and num_frames. Give one of them.")
    return rates.pop() if rates else None
