"""Images and video for the Qwen models. An image is a group of frames that are all the same."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from headrace.core.errors import RequestError
from headrace.core.media import MediaItem
from headrace.core.weight import Weight
from headrace.media.decoded import Pixels, Video
from headrace.models.towers import qwen_vl_gguf
from headrace.models.towers.blocks import flattened, own_tensors, section, squares
from headrace.models.towers.pixels import BICUBIC, CLIP_MEAN, CLIP_STD, HALVES, Preprocessor
from headrace.models.towers.qwen_vit import SCOPE, Integers, Qwen2Vit, Qwen3Vit, Qwen25Vit, Qwen35Vit
from headrace.models.towers.qwen_vl_sizes import OPTIONS, Qwen3Sizes, Sizes
from headrace.models.towers.tower import Encoding, Expansion, Tower, TowerFamily, TowerFiles
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats
from headrace.weights.tensor import Tensors

_SLOTS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}


class Qwen2Vl(Tower):
    vit_type: ClassVar[type[Qwen2Vit]] = Qwen2Vit
    sizes_type: ClassVar[type[Sizes]] = Sizes
    video_colors: ClassVar[tuple[Sequence[float], Sequence[float]]] = (CLIP_MEAN, CLIP_STD)
    skipped = ("*.inv_freq",)
    max_rows = 65536  # the patches of the largest image that the publisher's settings allow

    def __init__(self, files: TowerFiles) -> None:
        if not files.fields.section("vision_config"):
            raise RequestError(f"This model takes only text, since {files.fields.origin} has no vision_config.")
        self.vit = vit = self.vit_type(section(files.fields, "vision_config"), files.fields.size("hidden_size"))
        image, video = files.settings["image"], files.settings["video"]
        video = video if video.values else image  # older checkpoints have one file for both
        self._preprocessors = {
            "image": Preprocessor(image, BICUBIC, CLIP_MEAN, CLIP_STD),
            "video": Preprocessor(video, BICUBIC, *self.video_colors),
        }
        self._block_size, self._max_tokens = vit.patch_size * vit.merge_size, files.max_model_len
        self._sizes = self.sizes_type(files, video, self._block_size, vit.num_frames)
        self.max_pixels = self._sizes.max_pixels
        self.placeholders = {modality: _framed(modality, 1) for modality in _SLOTS}

    def option_names(self) -> Sequence[str]:
        return OPTIONS

    def expand(self, modality: str, medium: Pixels | Video, options: Mapping[str, Any]) -> Expansion:
        resize = self._preprocessors[modality].resize
        if not isinstance(medium, Video):
            size = self._checked(*self._sizes.of_image(medium.shape[0], medium.shape[1], options))
            return self.expansion(modality, resize(medium, *size)[None], np.zeros(1, np.int64))
        indices, fps = self._sizes.frames_of(medium, options)
        size = self._sizes.of_frames(medium.height, medium.width, len(indices), options)
        padding = -len(indices) % self.vit.num_frames
        size = self._checked(*size, num_groups=(len(indices) + padding) // self.vit.num_frames)
        frames = medium.frames(indices, lambda frame: resize(frame, *size))
        sampled_fps = len(indices) / (medium.source_length or medium.num_frames) * fps
        seconds = [(medium.source_indices[index] if medium.source_indices else index) / fps for index in indices]
        return self.expand_video(
            np.stack(frames + frames[-1:] * padding), seconds + seconds[-1:] * padding, sampled_fps
        )

    def expand_video(self, frames: Pixels, seconds: Sequence[float], sampled_fps: float) -> Expansion:
        """`frames` make whole groups, and `seconds` has the time of each frame."""
        return self.expansion("video", frames, np.arange(len(frames) // self.vit.num_frames))

    def expansion(self, modality: str, frames: Pixels, times: Integers) -> Expansion:
        """As one item. `times` has the position of each group of frames."""
        shape = (len(times), frames.shape[1] // self._block_size, frames.shape[2] // self._block_size)
        grid = np.indices(shape).reshape(3, -1).T
        grid[:, 0] = times[grid[:, 0]]
        item = MediaItem(modality=modality, data=frames, num_rows=len(grid))
        return Expansion(_framed(modality, len(grid)), _SLOTS[modality], [item], [grid])

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return self.vit.programs()

    def tensors(self, stored: Tensors) -> Tensors:
        own = own_tensors(stored, {f"{SCOPE}.": f"{SCOPE}."})
        return {name: flattened(tensor) if ".patch_embed." in name else tensor for name, tensor in own.items()}

    def tables(self) -> Mapping[str, Weight]:
        return self.vit.tables()

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        count, side, rows = self.vit.num_frames, self.vit.patch_size, []
        _, height, width, _ = item.data.shape
        for first in range(0, len(item.data), count):
            cut = np.stack([squares(frame, side) for frame in item.data[first : first + count]])
            values = np.broadcast_to(self._preprocessors[item.modality].normalize(cut), (count, *cut.shape[1:]))
            # Each patch is flattened as the convolution's kernel is: channel, time, y, x.
            patches = values.transpose(1, 4, 0, 2, 3).reshape(height // side, width // side, -1)
            rows.append((yield from self.vit.encode(patches, tables)))
        return np.concatenate(rows)

    def _checked(self, height: int, width: int, num_groups: int = 1) -> tuple[int, int]:
        """Before any memory is taken for that size."""
        if height * width > (most := self.max_rows * self.vit.patch_size**2):
            raise RequestError(
                f"It would have {width} by {height} pixels, but the tower takes up to {most} in all. "
                "Shrink it, or lower max_pixels and min_pixels in mm_processor_kwargs."
            )
        if num_groups > 1 and (num_tokens := num_groups * height * width // self._block_size**2) > self._max_tokens:
            raise RequestError(
                f"It would take {num_tokens} tokens, but max_model_len is {self._max_tokens}. "
                "Lower total_pixels or max_frames in mm_processor_kwargs."
            )
        return height, width


class Qwen25Vl(Qwen2Vl):
    vit_type = Qwen25Vit

    def expand_video(self, frames: Pixels, seconds: Sequence[float], sampled_fps: float) -> Expansion:
        """Positions follow the clock. They are rounded in float32, as in transformers."""
        count = self.vit.num_frames
        step = np.float32(self.vit.fields.positive("tokens_per_second", 4)) * np.float32(count / sampled_fps)
        times = np.arange(len(frames) // count, dtype=np.float32) * step
        return self.expansion("video", frames, times.astype(np.int64))


class Qwen3Vl(Qwen2Vl):
    vit_type: ClassVar[type[Qwen2Vit]] = Qwen3Vit
    sizes_type = Qwen3Sizes
    video_colors = (HALVES, HALVES)

    def expand_video(self, frames: Pixels, seconds: Sequence[float], sampled_fps: float) -> Expansion:
        """Each group of frames is like an image, and has its time before it as text."""
        count = self.vit.num_frames
        text, items, grids = "", list[MediaItem](), list[Any]()
        for first in range(0, len(frames), count):
            group = self.expansion("video", frames[first : first + count], np.zeros(1, np.int64))
            text += f"<{(seconds[first] + seconds[first + count - 1]) / 2:.1f} seconds>{group.text}"
            items += group.items
            grids += group.coordinates
        return Expansion(text, _SLOTS["video"], items, grids)


class Qwen35Vl(Qwen3Vl):
    vit_type = Qwen35Vit


def _framed(modality: str, num_slots: int) -> str:
    return f"<|vision_start|>{_SLOTS[modality] * num_slots}<|vision_end|>"


# Some releases of transformers 4 saved the first two models under their language model's type.
TOWERS = [
    TowerFamily(model_types=("qwen2_vl", "qwen2_vl_text"), tower=Qwen2Vl, projectors=(qwen_vl_gguf.QWEN2,)),
    TowerFamily(model_types=("qwen2_5_vl", "qwen2_5_vl_text"), tower=Qwen25Vl, projectors=(qwen_vl_gguf.QWEN25,)),
    TowerFamily(model_types=("qwen3_vl", "qwen3_vl_moe"), tower=Qwen3Vl, projectors=(qwen_vl_gguf.QWEN3,)),
    TowerFamily(
        model_types=("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"),
        tower=Qwen35Vl,
        projectors=(qwen_vl_gguf.QWEN35,),
    ),
]
