"""Video files as people have them, and frames with their metadata."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest
from support.hub import Hub
from support.videos import number_of, numbered, video_file

from headrace import RequestError
from headrace.media import video as video_module
from headrace.media.limits import MediaLimits
from headrace.media.video import read_video

FRAMES = list(map(numbered, range(60)))
LIMITS = MediaLimits()


def numbers(video, indices):
    return list(map(number_of, video.frames(indices, lambda frame: frame)))


@pytest.fixture(scope="module")
def clip():
    return video_file(FRAMES[:20])


@pytest.mark.parametrize(
    ("kind", "codec", "fps", "options"),
    [
        ("mp4", "libx264", Fraction(30000, 1001), {"x264-params": "keyint=8:bframes=3:b-adapt=0:open-gop=1"}),
        ("mov", "libx265", 30, {"x265-params": "keyint=8:min-keyint=8:log-level=0:pools=none"}),
        ("webm", "libvpx-vp9", 30, {"g": "8", "deadline": "realtime"}),
        ("matroska", "libx264", 24, {}),
        ("mpegts", "libx264", 25, {"g": "8"}),
        ("avi", "mpeg4", 25, {"bf": "2"}),
        ("avi", "libx264", 25, {"x264-params": "keyint=8:bframes=3:b-adapt=0"}),
        ("flv", "libx264", 25, {}),
        ("mpeg", "mpeg2video", 25, {"bf": "2"}),
        ("h264", "libx264", 25, {"x264-params": "keyint=8:bframes=3:b-adapt=0"}),
        ("gif", "gif", 10, {}),
    ],
)
def test_each_index_gives_its_frame(kind, codec, fps, options):
    video = read_video(video_file(FRAMES, kind, codec, fps=fps, **options), LIMITS)
    assert (video.num_frames, video.fps, video.height, video.width) == (60, float(fps), 48, 64)
    for indices in (list(range(60)), [0, 7, 7, 8, 30, 31, 59], [15, 47], [58]):
        assert numbers(video, indices) == indices


def test_uneven_frames_are_shown_at_their_times():
    seconds = [0, 0.1, 0.2, 0.3, 3, 3.1, 5]
    video = read_video(video_file(FRAMES[:7], "matroska", seconds=seconds), LIMITS)
    asked = [0, 0.25, 1, 2.9, 3, 4, 5]
    assert numbers(video, [round(time * video.fps) for time in asked]) == [0, 2, 3, 3, 4, 5, 6]


@pytest.mark.parametrize("count", [1, 3])
def test_a_clip_of_under_a_second(count):
    video = read_video(video_file(FRAMES[5 : 5 + count], fps=30), LIMITS)
    assert (video.fps, numbers(video, range(video.num_frames))) == (30, list(range(5, 5 + count)))


@pytest.mark.parametrize("degrees", [-90, 90, 180])
def test_a_phone_s_rotation_is_undone(degrees):
    stored = [np.rot90(frame, -degrees // 90) for frame in FRAMES[11:14]]
    video = read_video(video_file(stored, prepare=lambda stream: stream.set_display_rotation(degrees)), LIMITS)
    assert (video.height, video.width, numbers(video, [0, 2])) == (48, 64, [11, 13])


def test_pixels_that_are_not_square_are_stretched():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    video = read_video(video_file(FRAMES[:2], prepare=widen), LIMITS)
    assert (video.height, video.width) == (48, 96)


def test_a_dark_frame_among_float_levels_stays_dark():
    levels = np.stack([np.ones_like(FRAMES[0]), FRAMES[5]]).astype(np.float32)
    dark, other = read_video(levels, LIMITS).frames([0, 1], lambda frame: frame)
    assert (dark.max(), number_of(other)) == (1, 5)


@pytest.mark.parametrize("limit", [{"max_image_pixels": 3000}, {"max_video_frames": 3}, {"max_media_seconds": 1.5}])
def test_limits(clip, limit):
    for given in (clip, (FRAMES[:20], {"fps": 10})):
        with pytest.raises(RequestError, match=next(iter(limit))):
            numbers(read_video(given, MediaLimits(**limit)), range(4))


def test_damage_gives_frames_or_a_request_error(clip):
    rng, webm = np.random.default_rng(0), video_file(FRAMES[:20], "webm", "libvpx-vp9", deadline="realtime")
    for whole in [clip, webm] * 40:
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(0, len(data), 6)] = rng.integers(0, 256, 6)
        with contextlib.suppress(RequestError):
            video = read_video(data.tobytes(), LIMITS)
            assert len(video.frames([0, video.num_frames - 1], lambda frame: frame)) == 2


def test_a_playlist_reaches_no_file_or_server(tmp_path):
    (path := tmp_path / "clip.ts").write_bytes(video_file(FRAMES[:20], "mpegts"))
    with Hub(tmp_path) as server:
        for target in (path, f"{server.url}/a/b/resolve/main/clip.ts"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile '{target}'\n"):
                with pytest.raises(RequestError, match="not in a supported format"):
                    read_video(playlist.encode(), LIMITS)
        assert not server.requests


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "Send an MP4"),
        (b"not a video" * 50, "Send an MP4"),
        (7, "neither a video file"),
        ([], "no frames"),
        ([FRAMES[0], 7, 7], "Frame 1: "),
        ((FRAMES[:3], {"fps": 0}), "fps must be"),
        ((FRAMES[:3], {"frames_indices": [0, 1]}), "a list of 3 numbers"),
    ],
)
def test_what_is_not_a_video(given, message):
    with pytest.raises(RequestError, match=message):
        numbers(read_video(given, LIMITS), [0, 1])


def test_a_file_without_pyav_names_the_extra(clip, monkeypatch):
    monkeypatch.setattr(video_module, "find_spec", lambda name: None)
    with pytest.raises(RequestError, match=r"headrace\[video\]"):
        read_video(clip, LIMITS)
