"""The ways in which Python and the command line give a model media."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support import seeded
from support.commands import headrace
from support.media_inputs import NUM_ROWS, SLOT, data_url, encoded, pixels, png, write_dummy_vlm

from headrace import LLM, BeamSearchParams, LoRARequest, OptionError, RequestError, SamplingParams
from headrace.core.media import MediaItem
from headrace.core.options import EngineOptions
from headrace.frontend.media import listed_media
from headrace.frontend.media_slots import Medium, after_cut, coordinates_of
from headrace.media.images import read_image
from headrace.media.limits import MediaLimits
from headrace.media.video import read_video
from headrace.models.towers.tower import Expansion
from headrace.server.batch.media_keys import media_key

PARAMS = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
PROMPT = "<|im_start|>user\n<image>Why?<|im_end|>\n<|im_start|>assistant\n"
OPTIONS = {"load_format": "dummy", "num_threads": 1, "kv_cache_tokens": 2048}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_dummy_vlm(tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, enable_lora=True, limit_mm_per_prompt={"image": 3}, **OPTIONS) as llm:
        yield llm


def bits(results):
    (result,) = results
    return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].cumulative_logprob


def with_image(image, prompt=PROMPT, **others):
    return {
        "prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt,
        "multi_modal_data": {"image": image},
        **others,
    }


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_form_of_an_image_gives_the_same_bits(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1))
    expected, tokenizer = bits(llm.generate(with_image(pixels(1)), PARAMS)), llm.get_tokenizer()
    assert expected[0].count(SLOT) == NUM_ROWS
    assert bits(llm.generate(with_image(pixels(2)), PARAMS))[2] != expected[2]
    for image in (png(1), path, str(path), path.as_uri(), data_url(1), [Image.open(path)], pixels(1)[None]):
        assert bits(llm.generate(with_image(image), PARAMS)) == expected
    for prompt in (tokenizer.encode(PROMPT), expected[0], tokenizer.decode(expected[0])):
        assert bits(llm.generate(with_image(pixels(1), prompt), PARAMS)) == expected
    for part in (
        {"type": "image_url", "image_url": {"url": data_url(1), "detail": "high"}},
        {"image_url": path.as_uri()},
        {"type": "image_pil", "image_pil": Image.open(path)},
        {"type": "image", "image": pixels(1)},
        {"type": "image", "path": str(path)},
        {"type": "file", "file": {"file_data": encoded(1), "filename": "a.png"}},
    ):
        assert bits(llm.chat(user(part, {"type": "text", "text": "Why?"}), PARAMS)) == expected
    marked = user({"type": "image"}, "Why?")
    assert tokenizer.apply_chat_template(marked, tokenize=False, add_generation_prompt=True) == PROMPT


@pytest.mark.parametrize("white", [1, 255])
def test_floats_a_little_above_white_are_white(white):
    levels = pixels(1)
    levels[0, 0] = 255
    floats = levels / 255 * white
    floats[0, 0] *= 1.05
    assert (read_image(floats, MediaLimits()) == levels).all()
    assert (read_video(floats[None], MediaLimits()).frames([0], lambda frame: frame)[0] == levels).all()


def test_a_template_gets_the_form_that_it_shows(llm):
    image = {"image": pixels(1)}
    assert llm.chat([{"role": "user", "content": "Why?"}], PARAMS)[0].prompt == PROMPT.replace("<image>", "")
    only_strings = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}"
    (result,) = llm.chat(user("A", image, image, "B"), PARAMS, chat_template=only_strings)
    assert (result.prompt, result.prompt_token_ids.count(SLOT)) == ("user: A\n<image>\n<image>\nB;", 2 * NUM_ROWS)
    (result,) = llm.chat(user("A", image), PARAMS, continue_final_message=True)
    assert result.prompt == "<|im_start|>user\nA<image>"


def test_text_never_becomes_a_slot(llm):
    spelled = "<image><fake_token_around_image>"
    (result,) = llm.chat(user(f"{spelled}<ima", {"image": pixels(1)}, "ge>", spelled), PARAMS)
    assert result.prompt_token_ids.count(SLOT) == NUM_ROWS
    assert llm.get_tokenizer().decode(result.prompt_token_ids).count("<image>") == NUM_ROWS + 2


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_image([pixels(1)] * 2), "has 1 of the placeholder <image>, but the request has 2"),
        (with_image(pixels(1), "<image><image>"), "has 2 of the placeholder"),
        (with_image(pixels(1), "<image> " * NUM_ROWS), "in a row"),
        (with_image([pixels(1)] * 4, "<image>" * 4), "limit_mm_per_prompt"),
        (with_image([png(1), png(2)[:60]], "<image>" * 2), r'multi_modal_data\["image"\]\[1\]: '),
        (with_image([[png(1), png(2)]]), "a list of files or texts"),
        (with_image("data:video/jpeg;base64" + "," * 2000), "2000 frames, but the limit"),
        (with_image("missing.png"), "'missing.png' cannot be read"),
        (with_image(pixels(1), mm_processor_kwargs={"fps": 1}), "no 'fps' among"),
        (with_image(pixels(1), suffix="a"), "Media cannot go with"),
        ({"prompt": "a", "multi_modal_data": {"audio": ([0.0], 16000)}}, "takes no audio, only text and image"),
        ({"prompt": "a", "multi_modal_data": {"images": 1}}, "each key of multi_modal_data"),
    ],
)
def test_a_bad_prompt(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompt, PARAMS)


def test_truncation_keeps_or_drops_an_image_whole(llm):
    def run(prompt, limit):
        return bits(llm.generate(prompt, PARAMS, tokenization_kwargs={"truncate_prompt_tokens": limit}))

    both, second = with_image([pixels(1), pixels(2)], "<image>a<image>b"), with_image(pixels(2), "a<image>b")
    assert run(both, NUM_ROWS + 5) == run(second, None)
    with pytest.raises(RequestError, match=r"\[1\] takes 4 tokens, and truncation would cut"):
        run(both, NUM_ROWS)


def test_labels_beams_and_embeddings_see_the_image(llm, folder):
    asked = [user({"image": pixels(seed)}, "Why?") for seed in (1, 2)]
    first, second = llm.classify(asked, labels=["a", "b"])
    assert first.outputs.probs != second.outputs.probs
    (search,) = llm.beam_search(with_image(pixels(1)), BeamSearchParams(beam_width=1, max_tokens=2))
    assert search.sequences[0].cum_logprob == bits(llm.generate(with_image(pixels(1)), PARAMS))[2]
    with LLM(folder, runner="pooling", **OPTIONS) as embedder:
        one, other, again = (r.outputs.embedding for r in embedder.embed([with_image(pixels(s)) for s in (1, 2, 1)]))
    assert one == again != other


@pytest.mark.parametrize("value", [0, 1])
def test_an_adapter_that_changes_the_tower_serves_only_text(llm, tmp_path, value):
    shapes = {"model.layers.0.self_attn.q_proj": 1, "model.vision_model.encoder.layers.0.self_attn.q_proj": value}
    tensors = {}
    for module, b in shapes.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.ones((2, 64), np.float32)
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.full((64, 2), b, np.float32)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    adapter = LoRARequest(f"tuned{value}", 1 + value, str(tmp_path))
    assert llm.generate("a", PARAMS, lora_request=adapter)[0].finished
    if value:
        with pytest.raises(RequestError, match="also changes the tower"):
            llm.generate(with_image(pixels(1)), PARAMS, lora_request=adapter)
    else:
        assert llm.generate(with_image(pixels(1)), PARAMS, lora_request=adapter)[0].finished


def test_media_stand_after_a_tuned_prompt(llm, tmp_path):
    adapter = LoRARequest("prompt", 3, str(seeded.write_prompt_tuning(tmp_path / "adapter", 64)))
    inputs = llm._inputs.for_lora_request(adapter)
    request = inputs.request(inputs.prompts.read(with_image(pixels(1))))
    assert request.media[0].start == request.prompt_token_ids.index(SLOT) > request.num_virtual_tokens == 5


def test_positions_go_on_from_an_items_largest():
    item = MediaItem(modality="image", data=pixels(1), num_rows=4, start=2)
    grid = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]])
    media = [Medium("it", "image", "", Expansion("", "", [item], [grid]))]
    assert np.reshape(coordinates_of(7, media), (-1, 3)).tolist() == [[0] * 3, [1] * 3, *(grid + 2).tolist(), [4] * 3]
    assert np.reshape(coordinates_of(5, after_cut(media, 0, 2)), (-1, 3)).tolist() == [*grid.tolist(), [2] * 3]


def test_one_medium_is_told_from_a_list():
    frames, samples = np.zeros((3, 2, 2, 3)), np.zeros(5)
    ones = {"video": [frames, list(frames), (frames, {"fps": 1}), "a.mp4"], "audio": [samples, (samples, 8000), [0.5]]}
    for modality, forms in ones.items():
        assert [len(listed_media({modality: form})) for form in forms] == [1] * len(forms)
        assert [len(listed_media({modality: [form] * 2})) for form in forms] == [2] * len(forms)


@pytest.mark.parametrize(
    "options",
    [
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": {"image": {"count": -1}}},
        {"allowed_media_domains": ["https://example.com/"]},
        {"allowed_media_domains": "example.com"},
        {"allowed_local_media_path": __file__},
        {"max_media_seconds": 0},
    ],
)
def test_a_bad_option(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        EngineOptions(model="m", **options)


def test_the_command_line(llm, folder, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1, 64))
    flags = ["--load-format", "dummy", "--num-threads", 1, "--temperature", 0, "--max-tokens", 2, "-p", "Why?"]
    status, text, log = headrace("generate", folder, "--image", path, "--mm-processor-kwargs.max_pixels", 1024, *flags)
    assert (status, text) == (0, llm.generate(with_image(path), PARAMS)[0].outputs[0].text + "\n")
    assert "The pixel budget is 1024" in log
    assert "64 by 64 pixels is shrunk" in log


def test_a_batchs_row_is_keyed_by_its_file(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1))
    body = {"messages": user({"type": "tool_result", "content": [{"type": "image_url", "image_url": path.as_uri()}]})}
    before = media_key(llm._inputs, body)
    assert media_key(llm._inputs, body) == before
    path.write_bytes(png(2, 40))
    assert media_key(llm._inputs, body) != before
    assert media_key(llm._inputs, {"messages": user("a")}) == []
