"""Decodes a sound file block by block: with libsndfile if it knows the format, and otherwise with PyAV.

libsndfile stops without an error at the length that a header gives or that it guesses. Files that were written as
streams, or joined end to end, are therefore mended or cut into parts first.
"""

import io
import itertools
import re
import zlib
from collections.abc import Generator, Iterator

import numpy as np
import soundfile
from numpy.typing import NDArray

from headrace.core.errors import RequestError
from headrace.media.container import open_container
from headrace.media.limits import MediaLimits

Block = tuple[NDArray[np.float32], int]  # [samples, channels], and their rate

_REMEDY = "Send a whole WAV, MP3, FLAC or Ogg file."
_BLOCK_VALUES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1
_MAX_MP3_PARTS = 1000  # Each costs a copy of the rest of the file.
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..", re.DOTALL)
# An ID3 tag, or the frame with a file's length. Chance does not put these in another kind of tag, as it does a frame.
_MP3_OPENING = re.compile(rb"ID3[\2-\4]\0.[\0-\x7f]{4}|" + _MP3_FRAME.pattern + rb"\0{9,32}(?:Xing|Info)", re.DOTALL)
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each block, which disturbs the MP3 decoder and fails without a length."""
        return False


def decoded_blocks(data: bytes, limits: MediaLimits) -> Iterator[Block]:
    if not data:
        raise RequestError(f"It is an empty file. {_REMEDY}")
    data = _without_tags(data)
    if _MP3_FRAME.match(data):
        yield from _mp3_blocks(data, limits)
    elif data.startswith(b"OggS"):
        for part in _ogg_parts(data):
            yield from _blocks(part, limits)
    elif data.startswith(b"RIFF") and (empty := data.find(b"data\0\0\0\0", 0, 4096)) > 0:
        # A program that streams a WAV cannot go back to write its size. The largest size means "to the end".
        yield from _blocks(data[: empty + 4] + b"\xff" * 4 + data[empty + 8 :], limits)
    else:
        yield from _blocks(data, limits)


def _blocks(data: bytes, limits: MediaLimits, num_added: int = 0) -> Generator[Block, None, int]:
    """It returns how many bytes it read. The first `num_added` samples are ours, and they falsify the length."""
    file = io.BytesIO(data)
    try:
        sound = _Stream(file)
    except soundfile.LibsndfileError:
        yield from _container_blocks(data, limits)
        return len(data)
    with sound:
        if sound.frames != _UNKNOWN_LENGTH and not num_added:
            limits.check_seconds(sound.frames / sound.samplerate)
        try:
            sound.read(num_added)
            while len(block := sound.read(_BLOCK_VALUES // sound.channels, "float32", always_2d=True)):
                yield block, sound.samplerate
        except soundfile.LibsndfileError as error:
            reason = error.error_string.removeprefix("Error : ").rstrip(".")
            raise RequestError(f"It is damaged ({reason}). {_REMEDY}") from None
    return file.tell()


def _container_blocks(data: bytes, limits: MediaLimits) -> Iterator[Block]:
    with open_container(data, limits, _REMEDY) as container:
        import av

        if not container.streams.audio:
            raise RequestError(f"It has no sound track. {_REMEDY}")
        limits.check_seconds((container.duration or 0) / av.time_base)
        frames = container.decode(audio=0)
        for _, alike in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
            to_floats = av.AudioResampler(format="flt")
            for frame in itertools.chain.from_iterable(map(to_floats.resample, alike)):
                yield np.asarray(frame.to_ndarray(), np.float32).reshape(frame.samples, -1), frame.rate


def _without_tags(data: bytes) -> bytes:
    """What follows any ID3 tags and their padding."""
    start = 128 if data.startswith(b"TAG") else 0
    while data.startswith(b"ID3", start):
        size = sum(byte << 7 * place for place, byte in enumerate(data[start + 6 : start + 10][::-1]))
        has_footer = len(data) > start + 5 and data[start + 5] & 0x10
        start += size + (20 if has_footer else 10)
    return data[start:].lstrip(b"\0") if start else data


def _mp3_blocks(data: bytes, limits: MediaLimits) -> Iterator[Block]:
    for _ in range(_MAX_MP3_PARTS):
        num_added = 0
        if b"Xing" not in data[:42] and b"Info" not in data[:42]:
            # Without that header the length is guessed from the first frame's size. The smallest makes it ample.
            frame, num_added = _smallest_mp3_frame(data[:4])
            data = frame + data
        num_read = yield from _blocks(data, limits, num_added)
        data = _without_tags(data[num_read:].lstrip(b"\0"))
        if not _MP3_FRAME.match(data) and (opening := _MP3_OPENING.search(data)):
            data = _without_tags(data[opening.start() :])
        if not _MP3_FRAME.match(data):
            return
    raise RequestError(f"It is more than {_MAX_MP3_PARTS} MP3 files joined together. Encode it again as one.")


def _smallest_mp3_frame(header: bytes) -> tuple[bytes, int]:
    """A silent frame at the lowest bit rate, with the sample rate and channels of `header`, and its samples."""
    version, rate_index = header[1] >> 3 & 3, header[2] >> 2 & 3
    if rate_index == 3:
        raise RequestError(f"It is damaged (its first frame has no sample rate). {_REMEDY}")
    rate = (44100, 48000, 32000)[rate_index] // {3: 1, 2: 2, 0: 4}[version]
    num_samples, bit_rate = (1152, 32000) if version == 3 else (576, 8000)
    start = bytes([0xFF, header[1] | 1, 0x10 | rate_index << 2, header[3]])
    return start.ljust(num_samples * bit_rate // (8 * rate), b"\0"), num_samples


def _ogg_parts(data: bytes) -> Iterator[bytes]:
    """Each link of a chain opens with a run of pages that are marked as the first of their streams."""
    start, previous, was_first = 0, 0, True
    for page in re.finditer(rb"OggS\0([\0-\7])", data):
        is_first = page[1] == b"\2"
        # The decoder passes over a damaged page, and the seconds in it. Only a link's last may be cut short.
        if page.start() and not is_first and not _is_whole_page(data[previous : page.start()]):
            raise RequestError(f"It is damaged (its page at byte {previous} has a wrong checksum). {_REMEDY}")
        if is_first and not was_first:
            yield data[start : page.start()]
            start = page.start()
        previous, was_first = page.start(), is_first
    yield data[start:]


def _is_whole_page(page: bytes) -> bool:
    """Ogg's checksum is zlib's with the bits of each byte in the other order, and without its inversions."""
    mirrored = page.translate(_MIRRORED)
    checksum = zlib.crc32(mirrored[:22] + bytes(4) + mirrored[26:], 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4, "big") == mirrored[22:26]
