"""Sound files and samples, as people have them, give the samples of a clean one."""

import io
import sys

import av
import numpy as np
import pytest
import soundfile
import torch

from headrace.core.errors import RequestError
from headrace.media.audio import read_audio, resampled
from headrace.media.limits import MediaLimits


def tones(rate, seconds=1.5):
    time = np.arange(round(rate * seconds)) / rate
    chord = 0.2 * np.sin(2 * np.pi * 440 * time) + 0.1 * np.sin(2 * np.pi * 1234 * time)
    return (chord * np.sin(np.pi * time / seconds)).astype(np.float32)


def on_last_channel(samples, num_channels):
    return np.stack([0 * samples] * (num_channels - 1) + [num_channels * samples], axis=1)


def written(samples, rate, format="WAV", subtype=None, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format, subtype=subtype, **options)
    return file.getvalue()


class Pipe:
    data = b""

    def write(self, data):
        self.data += data

    def getvalue(self):
        return self.data


def muxed(samples, rate, format, codec, file=None):
    file, layout = file or io.BytesIO(), "mono" if samples.ndim == 1 else "stereo"
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def heard(given, **limits):
    samples = resampled(read_audio(given, MediaLimits(**limits)), 16000)
    assert samples.dtype == np.float32
    return samples


CLEAN = tones(16000)


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "num_channels", "tolerance"),
    [
        ("WAV", "PCM_U8", 8000, 1, 0.02),
        ("WAV", "ULAW", 8000, 1, 0.02),
        ("WAV", "PCM_16", 44100, 2, 1e-4),
        ("WAVEX", "PCM_24", 96000, 3, 1e-4),
        ("WAV", "PCM_32", 11025, 1, 1e-4),
        ("WAV", "FLOAT", 48000, 6, 1e-4),
        ("WAV", "DOUBLE", 16000, 1, 0),
        ("AIFF", "PCM_16", 22050, 2, 1e-4),
        ("FLAC", "PCM_16", 48000, 2, 1e-4),
        ("MP3", None, 44100, 2, 0.02),
        ("OGG", "VORBIS", 44100, 2, 0.02),
        ("OGG", "OPUS", 48000, 2, 0.02),
    ],
)
def test_files(format, subtype, rate, num_channels, tolerance):
    data = written(on_last_channel(tones(rate), num_channels), rate, format, subtype)
    np.testing.assert_allclose(heard(data)[: len(CLEAN)], CLEAN, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("format", "codec"), [("ipod", "aac"), ("ipod", "alac"), ("webm", "libopus")])
def test_containers(format, codec, monkeypatch):
    data = muxed(on_last_channel(tones(48000), 2), 48000, format, codec)
    np.testing.assert_allclose(heard(data)[: len(CLEAN)], CLEAN, atol=0.03)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match=r"headrace\[video\]"):
        heard(data)


def test_a_file_gives_the_bits_of_its_samples():
    samples = np.random.default_rng(0).uniform(-1, 1, (300_000, 2)).astype(np.float32)
    assert np.array_equal(heard(written(samples, 44100, subtype="FLOAT")), heard((samples.T.copy(), 44100)))


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_a_streaming_header(size):
    data, field = written(CLEAN, 16000), size.to_bytes(4, "little")
    assert np.array_equal(heard(data[:4] + field + data[8:40] + field + data[44:], max_media_seconds=2), heard(data))


@pytest.mark.parametrize(("format", "codec"), [("flac", "flac"), ("webm", "libopus"), ("mp3", "libmp3lame")])
def test_files_without_a_length_are_limited_while_they_are_decoded(format, codec):
    data = muxed(tones(48000, 8), 48000, format, codec, Pipe())
    assert len(heard(data, max_media_seconds=8.2)) == pytest.approx(8 * 16000, abs=1000)
    with pytest.raises(RequestError, match="max_media_seconds"):
        heard(data, max_media_seconds=2)


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_mp3_of_variable_bit_rate_without_its_header(rate):
    samples = tones(rate, 3)
    samples[: rate // 2] += np.random.default_rng(0).normal(0, 0.2, rate // 2)  # The first frames are the largest.
    data = written(samples, rate, "MP3", bitrate_mode="VARIABLE", compression_level=0.5)
    bare, whole = heard(data[data.index(data[:2], 4) :]), heard(data)
    delay = round(1105 * 16000 / rate)  # of the encoder and the decoder, which the header would have stated
    np.testing.assert_allclose(bare[delay:][16000 : len(whole)], whole[16000:], atol=0.04)


@pytest.mark.parametrize(("format", "between"), [("OGG", b""), ("MP3", b""), ("MP3", b"TAG" + bytes(125))])
def test_files_joined_end_to_end(format, between):
    first, second = written(tones(44100), 44100, format), written(on_last_channel(tones(24000), 2), 24000, format)
    tag = b"ID3\4\0\0\0\0\1\2" + bytes(140) if between else b""
    np.testing.assert_allclose(heard(tag + first + between + tag + second), np.tile(CLEAN, 2), atol=0.03)


@pytest.mark.parametrize("between", [b"\n", bytes(300), b"APETAGEX" + b"\xff\xfb\x90\0 art" * 9 + b"TAG" + bytes(125)])
@pytest.mark.parametrize("tag", [b"", b"ID3\4\0\0\0\0\1\2" + bytes(130)])
def test_no_sound_is_lost_after_what_lies_between_mp3_files(between, tag):
    file = tag + written(tones(44100), 44100, "MP3") + between
    np.testing.assert_allclose(heard(2 * file), np.tile(CLEAN, 2), atol=0.03)


@pytest.mark.parametrize("offset", [0, 100])
def test_an_ogg_file_with_a_damaged_page_is_refused(offset):
    data = bytearray(written(np.random.default_rng(0).uniform(-0.5, 0.5, 80000), 16000, "OGG"))
    data[data.index(b"OggS", len(data) // 2) + offset] ^= 1
    with pytest.raises(RequestError, match="wrong checksum"):
        heard(data)


def test_python_forms():
    stereo, pcm = on_last_channel(CLEAN, 2), np.round(CLEAN * 32768).astype(np.int16)
    tensor = torch.tensor(stereo.T, requires_grad=True)
    for given in (CLEAN, CLEAN.tolist(), (CLEAN, None), [CLEAN, 16000.0], stereo, stereo.T.tolist(), (tensor, 16000)):
        assert np.array_equal(heard(given), CLEAN)
    for given in ((pcm, np.int64(16000)), pcm.astype(np.int32) << 16, (tones(48000)[None].astype(float), 48000)):
        np.testing.assert_allclose(heard(given), CLEAN, atol=1e-4)
    assert heard(np.array([0, 128, 192], np.uint8)).tolist() == [-1, 0, 0.5]
    assert len(heard(([0.5], 48000))) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "empty file"),
        (b"not a sound" * 20, "damaged.*Send a whole WAV"),
        (b"\xff\xfb\x9c\0", "damaged"),
        (written(CLEAN, 16000)[:30], "damaged"),
        (written(CLEAN, 16000, "FLAC")[:5000], "damaged"),
        (muxed(CLEAN, 16000, "ipod", "aac")[:3000], "damaged"),
        (written(CLEAN[:0], 16000), "no samples"),
        (written(np.array([0, np.inf]), 16000, subtype="FLOAT"), "infinite"),
        (written(np.zeros(80000), 8000, "FLAC"), "lasts 10 seconds"),
        (written(CLEAN[:3], 1), "sample rate is 1"),
        ((np.zeros(80000), 8000), "lasts 10 seconds"),
        (np.zeros((2, 0)), "no samples"),
        ([0.0, float("nan")], "NaN"),
        ([0.0, 1e300], "huge"),
        ([0, 1000, -1000], "int16"),
        ((CLEAN, 0), "sample rate is 0"),
        ((CLEAN, "fast"), "sample rate"),
        ([[0.0, 0.1], [0.0]], "differ in length"),
        (np.zeros((128, 3000)), "128 channels"),
        (np.zeros((2, 2, 2)), "one or two axes"),
        (None, r"\(samples, rate\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(given, message):
    with pytest.raises(RequestError, match=message):
        heard(given, max_media_seconds=5)


def test_a_playlist_reaches_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.aac").write_bytes(muxed(CLEAN, 16000, "adts", "aac"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/private.aac\n#EXT-X-ENDLIST\n"
    for text in ("ffconcat version 1.0\nfile private.aac\n", playlist):
        with pytest.raises(RequestError, match="not in a supported format"):
            heard(text.encode())
