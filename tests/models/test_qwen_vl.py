"""Images for the Qwen models, against transformers on random weights."""

import re

import numpy as np
import pytest
from support import pinned, quantized
from support.checkpoints import copy_checkpoint, edit_json
from support.qwen_vl import (
    IMAGE,
    IMAGE_ID,
    MODELS,
    PARAMS,
    image_processor,
    logprobs_of,
    picture,
    their_logprobs,
    tower_of,
    write_model,
)

from headrace import LLM, RequestError
from headrace.backends.cpu import _native
from headrace.loading.prepare import _NUMERICS_REVISION

PICTURES = [picture(150, 270), picture(330, 100, 1)]
PROMPT = {"prompt": f"Is {IMAGE} like {IMAGE}?", "multi_modal_data": {"image": PICTURES}}


@pytest.fixture(scope="module")
def qwen3_vl(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")
    return folder


@pytest.fixture(scope="module")
def tower(qwen3_vl):
    return tower_of(qwen3_vl)


def answer(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.generate(PROMPT, PARAMS)[0]


@pytest.mark.parametrize("name", MODELS)
def test_two_images_match_transformers(tmp_path, name):
    model = write_model(tmp_path, name, save_original_format=name != "qwen2_vl")
    result = answer(tmp_path, dtype="float32", max_num_batched_tokens=48)
    media = image_processor(name)(PICTURES, return_tensors="pt")
    assert result.prompt_token_ids.count(IMAGE_ID) == len(media["pixel_values"]) // 4
    np.testing.assert_allclose(logprobs_of(result), their_logprobs(model, result, **media), atol=2e-4)


@pytest.mark.parametrize("split", ["pipeline_parallel_size", "tensor_parallel_size"])
def test_a_split_gives_the_same_bits(qwen3_vl, split):
    assert logprobs_of(answer(qwen3_vl, **{split: 2})) == logprobs_of(answer(qwen3_vl))


@pytest.mark.parametrize("isa", _native.supported_isas()[1:])
def test_each_instruction_set_gives_the_pinned_bits(tmp_path, monkeypatch, isa):
    monkeypatch.setenv("HEADRACE_ISA", isa)
    assert pinned.digests_of("qwen2_5_vl-media", tmp_path) == pinned.recorded(_NUMERICS_REVISION)["qwen2_5_vl-media"]


@pytest.mark.parametrize("scheme", [quantized.gptq(desc_act=True), quantized.awq(), quantized.fp8(block=(32, 32))])
@pytest.mark.parametrize("quantizes_tower", [False, True])
def test_quantised_checkpoints(qwen3_vl, tmp_path, monkeypatch, scheme, quantizes_tower):
    modules = r"self_attn\.[qkvo]_proj" + r"|qkv|attn\.proj|linear_fc\d" * quantizes_tower
    monkeypatch.setattr(quantized, "_PROJECTION", re.compile(rf"(.*(?:{modules}))\.weight"))
    ours, decoded = (answer(one, dtype="float32") for one in quantized.write_quantized(qwen3_vl, tmp_path, *scheme))
    np.testing.assert_allclose(logprobs_of(ours), logprobs_of(decoded), atol=2e-4)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, (608, 832)),
        ({"detail": "low"}, (416, 576)),
        ({"max_pixels": 2_000_000}, (1216, 1632)),
        ({"min_pixels": 2_000_000}, (1216, 1632)),
        ({"size": {"shortest_edge": 1, "longest_edge": 100_000}}, (256, 352)),
    ],
)
def test_a_request_moves_the_pixel_budget(tower, options, size):
    (item,) = tower.expand("image", np.zeros((1512, 2016, 3), np.uint8), options).items
    assert item.data.shape[1:3] == size


def test_a_gpu_has_the_publisher_s_budget(qwen3_vl):
    assert tower_of(qwen3_vl, device="cuda").max_pixels == 16777216


def test_sizes_are_those_of_transformers(tower):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    for size in [(1, 1), (3, 500), (48, 80), (272, 304), (700, 900), (3000, 17)]:
        (item,) = tower.expand("image", np.zeros((*size, 3), np.uint8), {"min_pixels": 4000}).items
        assert item.data.shape[1:3] == smart_resize(*size, 32, 4000, tower.max_pixels)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        ((2, 500), {}, "at most 200 times"),
        ((40, 64), {"do_resize": False}, "multiple of 32"),
        ((40, 64), {"min_pixels": 10**11}, "the tower takes up to 16777216"),
        ((40, 64), {"max_pixels": "many"}, "max_pixels must be an integer"),
        ((40, 64), {"size": {"height": 64, "width": 64}}, "size must be two areas"),
    ],
)
def test_sizes_that_are_refused(tower, size, options, message):
    with pytest.raises(RequestError, match=message):
        tower.expand("image", np.zeros((*size, 3), np.uint8), options)


def test_a_checkpoint_without_its_tower_takes_only_text(qwen3_vl, tmp_path):
    edit_json(copy_checkpoint(qwen3_vl, tmp_path) / "config.json", drop=["vision_config"])
    with pytest.raises(RequestError, match="takes only text"):
        answer(tmp_path)
