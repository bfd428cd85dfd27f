"""Video for the Qwen models, against transformers on random weights."""

import importlib
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from support import qwen_vl
from support.qwen_vl import IMAGE, PARAMS, VIDEO, image_processor, logprobs_of, picture, their_logprobs, tower_of
from support.videos import video_file
from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
from transformers.video_utils import VideoMetadata

from headrace import LLM, RequestError
from headrace.media.decoded import Video
from headrace.media.limits import MediaLimits
from headrace.media.video import read_video

FRAMES = [np.asarray(picture(60, 100, seed)) for seed in range(37)]
FPS = 10


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")}
    return {name: (folder, qwen_vl.write_model(folder, name)) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def modules():
    """transformers' video processors. Only their resizing needs torchvision, and here Pillow does that."""
    importlib.import_module("transformers.video_processing_utils")
    absent = ["torchvision", *(f"torchvision.transforms{rest}" for rest in ("", ".v2", ".v2.functional"))]
    with mock.patch.dict(sys.modules, dict.fromkeys(absent, mock.MagicMock())):
        return {
            number: importlib.import_module(f"transformers.models.qwen{number}_vl.video_processing_qwen{number}_vl")
            for number in "23"
        }


def their_indices(modules, name, total, rate, **asked):
    processor = getattr(modules[name[4]], f"Qwen{name[4]}VLVideoProcessor")
    settings = SimpleNamespace(fps=2, num_frames=None, temporal_patch_size=2, min_frames=4, max_frames=768)
    return processor.sample_frames(settings, VideoMetadata(total, rate), **asked).tolist()


def their_inputs(modules, name, indices):
    """Of these FRAMES."""
    processor, size = image_processor(name), SimpleNamespace(height=56, width=112)
    if name == "qwen3_vl":
        size.height, size.width = modules["3"].smart_resize(len(indices), 60, 100, 2, 32, 4096, 25165824)
    resized = [picture(60, 100, index).resize((size.width, size.height), 3) for index in indices]
    values = (np.stack(resized) / 255 - processor.image_mean) / processor.image_std
    frames = torch.tensor(values, dtype=torch.float32).permute(0, 3, 1, 2)[None].contiguous()
    patches, *grid = modules["3"].Qwen3VLVideoProcessor.patchify(None, frames, processor.patch_size, 2, 2)
    media = {"pixel_values_videos": patches[0], "video_grid_thw": torch.tensor([grid])}
    seconds = 2 / VideoMetadata(len(FRAMES), FPS, frames_indices=indices).sampled_fps
    return media | ({"second_per_grid_ts": torch.tensor([seconds])} if name == "qwen2_5_vl" else {})


def timestamps(text):
    return re.findall(r"<([\d.]+) seconds>", text)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_file_and_sampled_frames_match_transformers(written, modules, name):
    (folder, model), still = written[name], picture(64, 64)
    chosen = [0, 9, 18, 27, 36]
    metadata = VideoMetadata(len(FRAMES), FPS, frames_indices=chosen)
    cases = [
        (video_file(FRAMES, "matroska", "ffv1", fps=FPS), their_indices(modules, name, len(FRAMES), FPS)),
        ((np.stack([FRAMES[index] for index in chosen]), metadata), chosen),
    ]
    with LLM(folder, dtype="float32") as llm:
        for video, indices in cases:
            prompt = {"prompt": f"See {VIDEO} and {IMAGE}.", "multi_modal_data": {"video": video, "image": still}}
            (result,) = llm.generate(prompt, PARAMS)
            media = their_inputs(modules, name, indices) | dict(image_processor(name)(still, return_tensors="pt"))
            np.testing.assert_allclose(logprobs_of(result), their_logprobs(model, result, **media), atol=2e-4)
            times = Qwen3VLProcessor._calculate_timestamps(None, list(indices), FPS) if name == "qwen3_vl" else []
            text = llm.get_tokenizer().decode(result.prompt_token_ids)
            assert timestamps(text) == [f"{time:.1f}" for time in times]


def blank_video(total, fps, asked, height=32, width=32):
    def frames(indices, shrink):
        asked[:] = indices
        return [shrink(np.zeros((height, width, 3), np.uint8))] * len(indices)

    return Video(total, fps, height, width, frames, needs_sampling=True)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_the_frames_are_those_of_transformers(written, modules, name):
    tower, asked = tower_of(written[name][0]), []
    for total, fps in [(2, 30), (5, 30), (301, 29.97), (500, 24), (9, 1)]:
        for options in ({}, {"fps": 0.7}, {"num_frames": min(total - total % 2, 6)}):
            tower.expand("video", blank_video(total, fps, asked), options)
            assert asked == their_indices(modules, name, total, fps, **options)
    assert tower.expand("video", blank_video(1, 30, asked), {}).items[0].num_rows


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
def test_a_long_video_is_held_to_a_budget_that_a_request_may_raise(written, name):
    tower, asked = tower_of(written[name][0], hf_overrides='{"text_config": {"max_position_embeddings": 9000}}'), []

    def count_tokens(**options):
        return sum(
            item.num_rows for item in tower.expand("video", blank_video(9000, 30, asked, 720, 1280), options).items
        )

    assert 1500 < count_tokens() <= 2048
    assert (len(asked), asked[0]) == (64, 0)
    assert asked[-1] > 8800
    assert 4096 < count_tokens(total_pixels=12_000_000, max_frames=16) <= 9000
    with pytest.raises(RequestError, match="max_model_len is 9000"):
        count_tokens(total_pixels=10**9, fps=2)


@pytest.mark.parametrize(
    ("metadata", "options", "expected"),
    [
        (None, {}, ["0.2", "1.2", "2.2", "3.2"]),
        (None, {"fps": [1.0], "do_sample_frames": False}, ["0.5", "2.5", "4.5", "6.5"]),
        ({"fps": 4}, {}, ["0.2", "1.5"]),
        ({"fps": 4, "do_sample_frames": False}, {}, ["0.1", "0.6", "1.1", "1.6"]),
        (
            {"fps": 1, "frames_indices": range(10, 90, 10), "total_num_frames": 99.0},
            {},
            ["15.0", "35.0", "55.0", "75.0"],
        ),
    ],
)
def test_the_times_of_given_frames(written, metadata, options, expected):
    video = read_video((FRAMES[:8], metadata), MediaLimits())
    assert timestamps(tower_of(written["qwen3_vl"][0]).expand("video", video, options).text) == expected
