"""The towers of SmolVLM, LLaVA and Gemma against transformers, from an image to logprobs."""

import functools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from support.checkpoints import copy_checkpoint, edit_json, edit_tensors
from support.scoring import bits
from support.vision import IDS, MODELS, ask, picture, placeholder, write_vision_model

from headrace import LLM, HeadraceError, RequestError, SamplingParams
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.loading.towers import ModelTower
from headrace.models.config import Fields
from headrace.models.towers.llava_next import LlavaOneVision
from headrace.models.towers.tower import TowerFiles

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, *write_vision_model(folder, name)

    return write


def load(folder, **options):
    return LLM(folder, **{"dtype": "float32", "num_threads": 1, "kv_cache_tokens": 4096} | options)


def tower_of(folder):
    return ModelTower(Model(EngineOptions(model=str(folder)))).tower


def largest_error(result, model, processor, images, options=None):
    """transformers itself refuses a prompt that has another count of slots than its tower gives rows."""
    is_nested = model.config.model_type in ("idefics3", "smolvlm")
    inputs = dict(processor([images] if is_nested else images, return_tensors="pt", **options or {}))
    for name in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(name, None)
    tokens, steps = bits(result.outputs[0])
    ids = torch.tensor([result.prompt_token_ids + tokens[:-1]])
    if types_name := {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}.get(model.config.model_type):
        inputs[types_name] = (ids == model.config.image_token_id).int()
    with torch.no_grad():
        expected = model(input_ids=ids, **inputs).logits[0, -len(tokens) :].log_softmax(-1)
    return max(abs(ours - expected[index, token]) for index, step in enumerate(steps) for token, ours in step.items())


@pytest.mark.parametrize("name", MODELS)
def test_two_images_give_the_logprobs_of_transformers(written, name):
    folder, model, processor = written(name)
    images, text = [picture(70, 101), picture(75, 31, 1)], f"This {placeholder(name)} or {placeholder(name)}?"
    with load(folder, max_num_batched_tokens=32) as llm:
        assert largest_error(ask(llm, text, images), model, processor, images) < 0.001


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("name", ["llava_next", "gemma3", "gemma4", "gemma4-spans"])
def test_the_other_back_ends(written, name, backend):
    folder, model, processor = written(name)
    with load(folder, backend=backend) as llm:
        result = ask(llm, f"See {placeholder(name)}.", images := [picture(40, 50)], max_tokens=2)
    assert largest_error(result, model, processor, images) < 0.001


@pytest.mark.parametrize("name", ["llava", "llava_onevision", "gemma3"])
def test_the_names_of_transformers_5(tmp_path, name):
    model, processor = write_vision_model(tmp_path, name, save_original_format=False)
    with load(tmp_path) as llm:
        result = ask(llm, f"See {placeholder(name)}.", images := [picture(30, 30)])
    assert largest_error(result, model, processor, images) < 0.001


@pytest.mark.parametrize("name", ["idefics3", "llava", "gemma3", "gemma4"])
def test_quantization_covers_the_tower(written, name):
    folder, model, processor = written(name)
    images, sizes = [picture(40, 50)], []
    for options in ({}, {"quantization": "int8", "dtype": "auto"}):
        with load(folder, **options) as llm:
            assert largest_error(ask(llm, f"See {placeholder(name)}.", images), model, processor, images) < 0.25
            sizes.append(llm.stats()["tower_weight_bytes"])
    assert sizes[1] < 0.7 * sizes[0]


@pytest.mark.parametrize(("name", "vocab_size", "slot"), [("gemma3", 262144, "<pad>"), ("llava", 32000, "<unk>")])
def test_a_vocabulary_that_ends_before_the_slot_s_token(written, name, vocab_size, slot):
    overrides = {"text_config": {"vocab_size": vocab_size}, "image_token_index": vocab_size}
    tower = ModelTower(Model(EngineOptions(model=str(written(name)[0]), hf_overrides=overrides))).tower
    expansion = tower.expand("image", np.asarray(picture(9, 9)), {})
    assert (expansion.slot, expansion.text.count(slot)) == (slot, expansion.items[0].num_rows)
    assert tower.placeholders["image"] == placeholder(name)


def test_the_budget_chooses_among_llava_s_grids_and_is_the_publisher_s_off_the_cpu(written):
    model = Model(EngineOptions(model=str(written("llava_onevision")[0])))
    tower, image = ModelTower(model).tower, np.asarray(picture(200, 200))
    grids = [tower.expand("image", image, {"max_pixels": count}).items[1].data.shape[0] for count in (1, 52**2, 78**2)]
    assert grids == [26, 52, 78]
    settings = {"image": Fields({}, ""), "processor": Fields({}, "")}
    budgets = [
        LlavaOneVision(TowerFiles(Fields({"hidden_size": 8}, ""), settings, is_on_cpu=flag)).max_pixels
        for flag in (True, False)
    ]
    assert budgets == [768**2, 2304**2]


def test_language_model_only_keeps_no_room_for_spans(written):
    options = (EngineOptions(model=str(written("gemma3")[0]), language_model_only=flag) for flag in (False, True))
    assert [Model(one).program.longest_span for one in options] == [49, 0]


def test_pan_and_scan(written):
    folder, model, processor = written("gemma3")
    options = {
        "do_pan_and_scan": True,
        "pan_and_scan_min_crop_size": 20,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    with load(folder) as llm:
        for size, num_tiles in (((30, 91), 4), ((61, 30), 3), ((30, 33), 1)):
            result = ask(llm, "See <start_of_image>.", images := [picture(*size)], options)
            assert result.prompt_token_ids.count(IDS["<image_soft_token>"]) == 49 * num_tiles
            assert largest_error(result, model, processor, images, options) < 0.001


@pytest.mark.parametrize("name", ["idefics3", "llava", "llava-padded", "llava_next", "llava_onevision", "gemma4"])
def test_odd_shapes(written, name):
    folder, model, processor = written(name)
    with load(folder) as llm:
        for size in ((5, 5), (6, 450), (450, 6), (97, 96)):
            result = ask(llm, f"See {placeholder(name)}.", images := [picture(*size)], max_tokens=1)
            assert largest_error(result, model, processor, images) < 0.001
        for size in ((1, 1), (1, 100_000), (100_000, 1)):
            assert len(ask(llm, f"See {placeholder(name)}.", picture(*size)).outputs[0].token_ids) == 6


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("idefics3", {"size": 512}, "size must be such as"),
        ("idefics3", {"size": {"longest_edge": 10**6}}, "longest_edge must be an integer from 1 to 4096"),
        ("idefics3", {"max_pixels": 0}, "max_pixels must be an integer of at least 1"),
        ("gemma3", {"do_pan_and_scan": "yes"}, "do_pan_and_scan must be true or false"),
        ("gemma4", {"max_soft_tokens": 5000}, "max_soft_tokens must be an integer from 1 to 1120"),
    ],
)
def test_bad_options(written, name, options, message):
    with pytest.raises(RequestError, match=message):
        tower_of(written(name)[0]).expand("image", np.asarray(picture(9, 9)), options)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "model_type must be one of .*'pixtral'"),
        ("llava", {"vision_feature_layer": -9}, "vision_feature_layer must be"),
        ("llava_next", {"vision_feature_select_strategy": "full"}, "vision_feature_select_strategy is 'full'"),
        ("llava_next", {"image_grid_pinpoints": [[24, 50]]}, "image_grid_pinpoints must be"),
        ("idefics3", {"scale_factor": 3}, "scale_factor must be"),
        ("gemma3", {"mm_tokens_per_image": 50}, "mm_tokens_per_image must be"),
        ("gemma4", {"vision_config": {"rope_parameters": {"rope_type": "yarn"}}}, "rope_type is 'yarn'"),
        ("gemma4", {"vision_config": None}, "only text"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(written, tmp_path, name, changes, message):
    edit_json(copy_checkpoint(written(name)[0], tmp_path) / "config.json", **changes)
    with pytest.raises(HeadraceError, match=message):
        tower_of(tmp_path)


def test_a_tower_that_lacks_a_tensor_leaves_text_working(written, tmp_path):
    copy_checkpoint(written("llava")[0], tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(next(name for name in tensors if "linear_2.bias" in name)))
    with load(tmp_path) as llm:
        with pytest.raises(HeadraceError, match=r"lacks the tensors 'multi_modal_projector\.linear_2\.bias'"):
            ask(llm, "<image>", picture(9, 9))
        assert llm.generate("Hello", SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs[0].token_ids


def test_smolvlm_s_tiles_and_their_budget(real):
    folder = real(SMOLVLM)
    tower, theirs = tower_of(folder), transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    cases = [
        ((300, 400), {}, {"size": {"longest_edge": 1024}}),
        ((300, 1500), {}, {}),  # the publisher's four tiles in a row fit the budget
        ((401, 300), {"max_pixels": 2048 * 2048}, {}),
        ((300, 400), {"size": {"longest_edge": 1300}}, {"size": {"longest_edge": 1300}}),
        ((300, 400), {"do_image_splitting": False}, {"do_image_splitting": False}),
        ((300, 600), {"do_resize": False}, {"do_resize": False}),
        ((300, 400), {"detail": "low"}, {"size": {"longest_edge": 512}}),
    ]
    for size, options, their_options in cases:
        expansion = tower.expand("image", np.asarray(image := picture(*size)), options)
        expected = theirs(text="<image>", images=[image], **their_options)
        assert theirs.tokenizer(expansion.text).input_ids == list(expected.input_ids[0])
        tiles = np.rint((np.array(expected.pixel_values[0]) + 1) * 127.5).transpose(0, 2, 3, 1)
        assert np.array_equal([item.data for item in expansion.items], tiles)


def test_smolvlm_gives_the_tokens_of_transformers(real):
    folder, image = real(SMOLVLM), Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(image).text((150, 160), "STOP", fill="red", font_size=140)
    question, options = {"type": "text", "text": "What does it say?"}, {"do_image_splitting": False}
    with load(folder, num_threads=None) as llm:
        messages = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}, question]}]
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
        (result,) = llm.chat(messages, params, mm_processor_kwargs=options)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    messages = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt", **options)
    assert result.prompt_token_ids == inputs.input_ids[0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(**inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    tokens, steps = bits(result.outputs[0])
    assert tokens == theirs.sequences[0, len(result.prompt_token_ids) :].tolist()
    for token, step, logits in zip(tokens, steps, theirs.logits, strict=True):
        assert step[token] == pytest.approx(logits[0].log_softmax(-1)[token].item(), abs=0.001)
    assert "stop" in result.outputs[0].text.lower()
