"""Whisper's encoder. The towers of other models that hear are made of its parts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from headrace.core.errors import RequestError
from headrace.core.media import MediaItem
from headrace.core.weight import Axis
from headrace.media.audio import resampled
from headrace.media.decoded import Audio
from headrace.models.blocks import layer_norm, linear
from headrace.models.config import MAX_LAYERS, Fields
from headrace.models.towers.blocks import head_size, own_tensors
from headrace.models.towers.mel import LogMel
from headrace.models.towers.speech import Recognizer, SpeechTower
from headrace.models.towers.tower import Encoding, Expansion, Pass, TowerFamily, TowerFiles
from headrace.models.towers.whisper_decoding import WhisperRecognizer
from headrace.models.whisper import DEFAULTS, EPS, attention, feed_forward
from headrace.program.builder import Builder
from headrace.program.ops import Value, Visibility
from headrace.text.tokenizer import Tokenizer
from headrace.weights.floats import Floats
from headrace.weights.tensor import Tensor, Tensors

_TAPS = 3
_BOTH_WAYS = Visibility(causal=False)


def encoder_layers(
    g: Builder, x: Value, fields: Fields, *, key_bias: bool = False, visibility: Visibility = _BOTH_WAYS
) -> Value:
    """All of `layers`, without the norm after them."""
    hidden, ffn = Axis("hidden", x.width), Axis("ffn", fields.size("encoder_ffn_dim"))
    head_dim = head_size(fields, x.width, "encoder_attention_heads")
    for layer in g.layers(fields.size("encoder_layers", high=MAX_LAYERS)):
        normed = layer_norm(layer.at("self_attn_layer_norm"), x, hidden, EPS)
        x = layer.add(x, attention(layer.at("self_attn"), normed, normed, head_dim, visibility, key_bias=key_bias))
        x = feed_forward(layer, x, ffn, fields.activation("gelu", "activation_function"))
    return x


class WhisperEncoder:
    """From samples to the last layer's rows. Its tensors are under "encoder."."""

    def __init__(self, fields: Fields, settings: Fields) -> None:
        """`settings` are the feature extractor's."""
        self._fields = fields
        self.mel = LogMel(settings, fields.size("num_mel_bins"))
        self.hidden = Axis("hidden", fields.size("d_model"))
        self.num_rows = fields.size("max_source_positions")
        self.num_samples = 2 * self.num_rows * self.mel.hop

    def programs(self, *, with_norm: bool) -> dict[str, Callable[[Builder], Value]]:
        """`with_norm` adds the final one, `layer_norm`."""

        def first_convolution(g: Builder) -> Value:
            # The name of the first axis keeps this small matrix in floats, so that the spectrogram is not rounded.
            return _convolution(g.at("encoder.conv1"), self.mel.num_bins, Axis("gates", self.hidden.size))

        def layers(g: Builder) -> Value:
            g = g.at("encoder")
            x = _convolution(g.at("conv2"), self.hidden.size, self.hidden)
            positions = g.weight("embed_positions.weight", Axis("positions", self.num_rows), self.hidden)
            x = encoder_layers(g, g.add(x, g.lookup(positions, by="position")), self._fields)
            return layer_norm(g.at("layer_norm"), x, self.hidden, EPS) if with_norm else x

        return {"mel": self.mel.build, "convolution": first_convolution, "encoder": layers}

    def tensors(self, own: Tensors) -> Tensors:
        """`own` with the convolutions as matrices, and with the spectrogram's constants."""
        kernels = [name for name in ("encoder.conv1.weight", "encoder.conv2.weight") if name in own]
        return own | {name: tap_by_tap(own[name]) for name in kernels} | self.mel.tensors()

    def encode(self, samples: Floats, num_rows: int | None = None) -> Encoding:
        """The samples are padded with silence. With `num_rows`, the later rows are left out, as if they were masked."""
        features = yield from self.mel.encode(np.pad(samples, (0, self.num_samples - len(samples))))
        convolved = yield Pass("convolution", _with_neighbours(features))
        return (yield Pass("encoder", _with_neighbours(convolved)[::2][:num_rows]))


def _convolution(g: Builder, num_channels: int, outputs: Axis) -> Value:
    taps = Axis("taps", _TAPS * num_channels)
    return g.act(linear(g, g.input(taps.size), outputs, taps, bias=True), "gelu")


def tap_by_tap(kernel: Tensor) -> Tensor:
    """From [outputs, channels, taps on one or two axes] to a matrix over rows that hold all channels of each tap."""
    if len(kernel.shape) < 3:
        return kernel
    width = math.prod(kernel.shape[1:])
    return kernel.each_row((width,), lambda rows: np.moveaxis(rows, 1, -1).reshape(len(rows), width))


def _with_neighbours(rows: Floats) -> Floats:
    """Each row between the one before it and the one after, with zeros beyond the ends."""
    width = rows.shape[1]
    return sliding_window_view(np.pad(rows, ((1, 1), (0, 0))).ravel(), _TAPS * width)[::width]


class WhisperTower(SpeechTower):
    def __init__(self, files: TowerFiles) -> None:
        self._fields = files.fields.with_defaults(**DEFAULTS)
        self._encoder = WhisperEncoder(self._fields, files.settings["audio"])
        self.max_rows = self._encoder.num_rows
        self.placeholders = {"audio": ""}
        self.rate, self.window_samples = self._encoder.mel.rate, self._encoder.num_samples

    def expand(self, modality: str, medium: Audio, options: Mapping[str, Any]) -> Expansion:
        samples = resampled(medium, self.rate)
        if len(samples) > self.window_samples:
            raise RequestError(
                f"It lasts {len(samples) / self.rate:.1f} seconds, but a prompt of this model holds "
                f"{self.window_samples / self.rate:g}. Call transcribe, which takes any length."
            )
        return Expansion("", "", [MediaItem(modality="audio", data=samples, num_rows=self.max_rows)])

    def option_names(self) -> Sequence[str]:
        return ()

    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        return self._encoder.programs(with_norm=True)

    def tensors(self, stored: Tensors) -> Tensors:
        return self._encoder.tensors(own_tensors(stored, {"encoder.": "encoder."}))

    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        return self._encoder.encode(item.data)

    def recognizer(self, tokenizer: Tokenizer) -> Recognizer:
        fields = self._fields
        return WhisperRecognizer(
            tokenizer,
            vocab_size=fields.size("vocab_size"),
            context=fields.size("max_target_positions"),
            rate=self.rate,
            tick_samples=self.window_samples // self.max_rows,
        )


TOWERS = [TowerFamily(model_types=("whisper",), tower=WhisperTower)]
