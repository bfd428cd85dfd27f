"""Qwen2-Audio: Whisper's encoder over the rows that have sound, and then the mean of each two."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace.core.log import log_rarely
from headrace.core.media import MediaItem
from headrace.core.weight import Axis
from headrace.media import loudness
from headrace.media.audio import resampled
from headrace.media.decoded import Audio
from headrace.models.blocks import layer_norm, linear
from headrace.models.qwen2 import Qwen2
from headrace.models.towers import qwen_audio_gguf
from headrace.models.towers.blocks import own_tensors, section
from headrace.models.towers.tower import Encoding, Expansion, Pass, Tower, TowerFamily, TowerFiles
from headrace.models.towers.whisper import WhisperEncoder
from headrace.models.whisper import EPS
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.weights.floats import Floats
from headrace.weights.tensor import Tensors

_SLOT, _CLIP = "<|AUDIO|>", "<|audio_bos|>{}<|audio_eos|>"
_DEFAULTS = {
    "num_mel_bins": 128,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "d_model": 1280,
    "max_source_positions": 1500,
}


class Qwen2Audio(Tower):
    def __init__(self, files: TowerFiles) -> None:
        self._encoder = WhisperEncoder(section(files.fields, "audio_config", **_DEFAULTS), files.settings["audio"])
        self._width = files.fields.size("hidden_size", Qwen2.defaults["hidden_size"])
        self.max_rows = self._encoder.num_rows
        self.placeholders = {"audio": _CLIP.format(_SLOT)}

    def option_names(self) -> Sequence[str]:
        return ()

    def expand(self, modality: str, medium: Audio, options: Mapping[str, Any]) -> Expansion:
        """The publisher's processor drops what one clip cannot hold. Here it becomes further clips."""
        mel, longest = self._encoder.mel, self._encoder.num_samples
        samples = resampled(medium, mel.rate)
        samples = np.pad(samples, (0, max(0, 3 * mel.hop - len(samples))))  # Less would make no token.
        clips = [samples[run.start : run.stop] for run in loudness.windows(samples, mel.rate, longest)]
        if len(clips) > 1:
            log_rarely("A sound of over %g seconds is given to the model as several clips.", longest / mel.rate)
        items = [MediaItem(modality=modality, data=clip, num_rows=self._num_heard(clip) // 2) for clip in clips]
        return Expansion("".join(_CLIP.format(_SLOT * item.num_rows) for item in items), _SLOT, items)

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return self._encoder.programs(with_norm=False) | {"projector": self._projector}

    def tensors(self, stored: Tensors) -> Tensors:
        prefixes = {"audio_tower.": "encoder.", "multi_modal_projector.linear.": "projector."}
        return self._encoder.tensors(own_tensors(stored, prefixes))

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        rows = yield from self._encoder.encode(item.data, self._num_heard(item.data))
        return (yield Pass("projector", (rows[:-1:2] + rows[1::2]) / np.float32(2)))

    def _num_heard(self, samples: Floats) -> int:
        """The encoder's rows that are not padding."""
        return -(-len(samples) // (2 * self._encoder.mel.hop))

    def _projector(self, g: Builder) -> Value:
        hidden = self._encoder.hidden
        x = layer_norm(g.at("encoder.layer_norm"), g.input(hidden.size), hidden, EPS)
        return linear(g.at("projector"), x, Axis("output", self._width), hidden, bias=True)


TOWERS = [TowerFamily(model_types=("qwen2_audio",), tower=Qwen2Audio, projectors=(qwen_audio_gguf.QWEN2,))]
