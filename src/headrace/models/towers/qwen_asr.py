"""Qwen3-ASR's encoder. Its convolutions see one chunk of the spectrogram at a time, and its attention one window."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headrace.core.media import MediaItem
from headrace.core.weight import Axis
from headrace.media.audio import resampled
from headrace.media.decoded import Audio
from headrace.models.blocks import layer_norm, linear
from headrace.models.towers import qwen_audio_gguf
from headrace.models.towers.blocks import constant, own_tensors, section
from headrace.models.towers.mel import LogMel
from headrace.models.towers.qwen_asr_decoding import PLACEHOLDER, SLOT, QwenRecognizer
from headrace.models.towers.speech import Recognizer, SpeechTower
from headrace.models.towers.tower import Encoding, Expansion, Pass, TowerFamily, TowerFiles
from headrace.models.towers.whisper import encoder_layers, tap_by_tap
from headrace.models.whisper import EPS
from headrace.program.builder import Builder
from headrace.program.ops import Value
from headrace.text.tokenizer import Tokenizer
from headrace.weights.floats import Floats
from headrace.weights.tensor import Tensors

_CONVOLUTIONS = ("conv2d1", "conv2d2", "conv2d3")
_SIDE, _STRIDE = 3, 8  # of each kernel, and of all the convolutions together
_PASS_WINDOWS = 8  # which bounds the memory that a long sound takes
_DEFAULTS = {
    "num_mel_bins": 128,
    "encoder_layers": 24,
    "encoder_attention_heads": 16,
    "encoder_ffn_dim": 4096,
    "d_model": 1024,
    "downsample_hidden_size": 480,
    "n_window": 50,
    "n_window_infer": 800,
}
_PREFIXES = {
    "audio_tower.": "",
    "multi_modal_projector.linear_1.": "proj1.",
    "multi_modal_projector.linear_2.": "proj2.",
}


class Qwen3Asr(SpeechTower):
    skipped = ("embed_positions.weight",)  # an mmproj file's copy of the sinusoids

    def __init__(self, files: TowerFiles) -> None:
        self._fields = fields = section(files.fields, "audio_config", **_DEFAULTS)
        settings = files.settings["audio"]
        self._mel = LogMel(settings, fields.size("num_mel_bins"))
        self._hidden, self._width = Axis("hidden", fields.size("d_model")), files.fields.size("hidden_size")
        if self._hidden.size % 2 or self._hidden.size < 4:
            fields.check.refuse("d_model", self._hidden.size, "an even number, at least 4")
        self._num_channels = fields.size("downsample_hidden_size")
        self._chunk_frames = 2 * fields.size("n_window", high=2048)
        window_frames = fields.check.integer("n_window_infer", fields.get("n_window_infer"), self._chunk_frames, 65536)
        self._window_chunks = window_frames // self._chunk_frames
        self.max_rows = self._window_chunks * _strided(self._chunk_frames)
        self.placeholders = {"audio": PLACEHOLDER}
        self.rate = self._mel.rate
        self.window_samples = 30 * self.rate  # It could hear more, but windows run together and time the subtitles.
        least = settings.check.integer("min_length", settings.get("min_length", 8000), 0, self.window_samples)
        self._min_samples = max(least, self._mel.frame_length)

    def recognizer(self, tokenizer: Tokenizer) -> Recognizer:
        return QwenRecognizer(tokenizer, self.rate)

    def option_names(self) -> Sequence[str]:
        return ()

    def expand(self, modality: str, medium: Audio, options: Mapping[str, Any]) -> Expansion:
        samples = resampled(medium, self.rate)
        samples = np.pad(samples, (0, max(0, self._min_samples - len(samples))))
        num_chunks, num_left = divmod(len(samples) // self._mel.hop, self._chunk_frames)
        num_rows = num_chunks * _strided(self._chunk_frames) + _strided(num_left)
        item = MediaItem(modality=modality, data=samples, num_rows=num_rows)
        return Expansion(PLACEHOLDER.replace(SLOT, SLOT * num_rows), SLOT, [item])

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        convolutions = {name: partial(self._convolution, name) for name in _CONVOLUTIONS}
        return {"mel": self._mel.build, **convolutions, "encoder": self._encoder}

    def tensors(self, stored: Tensors) -> Tensors:
        own = own_tensors(stored, _PREFIXES)
        kernels = {name: tap_by_tap(own[name]) for name in own if name.removesuffix(".weight") in _CONVOLUTIONS}
        return own | kernels | self._mel.tensors() | {"positions": constant(self._positions())}

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        features = yield from self._mel.encode(item.data)
        size, results = _PASS_WINDOWS * self._window_chunks * self._chunk_frames, []
        for stretch in np.split(features, range(size, len(features), size)):
            pieces = []
            for chunk in np.split(stretch, range(self._chunk_frames, len(stretch), self._chunk_frames)):
                pieces.append((yield from self._convolve(chunk)))
            rows = np.concatenate(pieces)
            lengths = [min(self.max_rows, len(rows) - first) for first in range(0, len(rows), self.max_rows)]
            results.append((yield Pass("encoder", rows, lengths)))
        return np.concatenate(results)

    def _convolve(self, chunk: Floats) -> Encoding:
        """The last chunk is padded with zeros, which reach the rows beside them through the biases."""
        grid = np.pad(chunk, ((0, self._chunk_frames - len(chunk)), (0, 0)))[..., None]  # [time, bin, channel]
        for name in _CONVOLUTIONS:
            bordered = np.pad(grid, ((1, 1), (1, 1), (0, 0)))
            patches = sliding_window_view(bordered, (_SIDE, _SIDE), (1, 0))[::2, ::2]  # the taps go by bin, then time
            num_times, num_bins = patches.shape[:2]
            rows = yield Pass(name, np.moveaxis(patches, 2, -1).reshape(num_times * num_bins, -1))
            grid = rows.reshape(num_times, num_bins, -1)
        return grid.swapaxes(1, 2).reshape(len(grid), -1)[: _strided(len(chunk))]

    def _convolution(self, name: str, g: Builder) -> Value:
        is_first = name == _CONVOLUTIONS[0]
        taps = Axis("taps", _SIDE**2 * (1 if is_first else self._num_channels))
        # The name "gates" keeps the first matrix in floats, so that the spectrogram is not rounded.
        channels = Axis("gates" if is_first else "channels", self._num_channels)
        return g.act(linear(g.at(name), g.input(taps.size), channels, taps, bias=True), "gelu")

    def _encoder(self, g: Builder) -> Value:
        hidden, convolved = self._hidden, Axis("convolved", self._num_channels * _strided(self._mel.num_bins))
        x = linear(g.at("conv_out"), g.input(convolved.size), hidden, convolved, bias=False)
        x = g.add(x, g.lookup(g.weight("positions", Axis("positions", self.max_rows), hidden), by="position"))
        x = layer_norm(g.at("ln_post"), encoder_layers(g, x, self._fields, key_bias=True), hidden, EPS)
        x = linear(g.at("proj1"), x, Axis("ffn", hidden.size), hidden, bias=True)
        x = g.act(x, self._fields.activation("gelu", "activation_function"))
        return linear(g.at("proj2"), x, Axis("output", self._width), Axis("ffn", hidden.size), bias=True)

    def _positions(self) -> Floats:
        """Sines and then cosines for each row of a window. They begin again with each chunk."""
        half = self._hidden.size // 2
        frequencies = [math.pow(10000, -index / (half - 1)) for index in range(half)]
        chunk = [
            [wave(row * frequency) for wave in (math.sin, math.cos) for frequency in frequencies]
            for row in range(_strided(self._chunk_frames))
        ]
        return np.tile(np.array(chunk, np.float32), (self._window_chunks, 1))


def _strided(length: int) -> int:
    """What the convolutions leave of so many frames or bins."""
    return -(-length // _STRIDE)


TOWERS = [TowerFamily(model_types=("qwen3_asr",), tower=Qwen3Asr, projectors=(qwen_audio_gguf.QWEN3,))]
