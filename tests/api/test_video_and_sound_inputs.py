"""Video and sound by each way in, and the spellings of the Qwen models' placeholders."""

import asyncio
import base64

import pytest
from support import pinned, seeded_qwen_audio, seeded_qwen_vl
from support.commands import headrace
from support.media_inputs import pixels
from support.seeded_whisper import babble, wav
from support.servers import Server
from support.videos import numbered, video_file

from headrace import LLM, AsyncEngineArgs, AsyncLLM, EngineArgs, LLMEngine, RequestError, SamplingParams

PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
OPTIONS = {"num_threads": 1, "kv_cache_tokens": 4096}
FLAGS = ("--num-threads", 1, "--kv-cache-tokens", 4096)
IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
# It shows only text, so the model's placeholder is written there.
TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By modality: a checkpoint, and a file."""
    seeing, hearing = tmp_path_factory.mktemp("seeing"), tmp_path_factory.mktemp("hearing")
    seeded_qwen_vl.write_model(seeing, "qwen3_vl", pinned.family("qwen3_vl_text", pinned.THREE_AXES))
    seeded_qwen_audio.write_model(hearing, "qwen2_audio", pinned.family("qwen2"))
    for folder in (seeing, hearing):
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    (seeing / "preprocessor_config.json").write_text('{"size": {"shortest_edge": 64, "longest_edge": 1024}}')
    (video := seeing / "a.mp4").write_bytes(video_file([numbered(number) for number in range(20)]))
    (sound := hearing / "a.wav").write_bytes(wav(babble("a", 1)))
    return {"video": (seeing, video), "audio": (hearing, sound)}


def bits(result):
    return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].cumulative_logprob


@pytest.mark.parametrize("modality", ["video", "audio"])
def test_every_way_in_gives_the_same_reply(models, modality):
    folder, file = models[modality]
    url = f"data:{modality}/x;base64,{base64.b64encode(file.read_bytes()).decode()}"
    parts = [{"type": f"{modality}_url", f"{modality}_url": {"url": url}}, {"type": "text", "text": "Why?"}]
    messages = [{"role": "user", "content": parts}]
    with LLM(folder, **OPTIONS) as llm:
        (expected,) = llm.chat(messages, PARAMS)
    text, prompt = expected.outputs[0].text, {"prompt": expected.prompt, "multi_modal_data": {modality: file}}

    engine = LLMEngine.from_engine_args(EngineArgs(model=folder, **OPTIONS))
    engine.add_request("a", prompt, PARAMS)
    results = []
    while engine.has_unfinished_requests():
        results += engine.step()
    assert bits(results[-1]) == bits(expected)

    async def generate():
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder, **OPTIONS))
        try:
            return [result async for result in engine.generate(prompt, PARAMS, "a")][-1]
        finally:
            engine.shutdown()

    assert bits(asyncio.run(generate())) == bits(expected)
    flags = (f"--{modality}", file, "-p", "Why?", "--temperature", 0, "--max-tokens", 4)
    assert headrace("generate", folder, *FLAGS, *flags)[:2] == (0, text + "\n")
    with Server(folder, *FLAGS) as served:
        reply = served.openai.chat.completions.create(model="m", messages=messages, max_tokens=4, temperature=0)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, len(expected.prompt_token_ids))


def expanded(llm, text, **media):
    """The prompt that the model gets, which is the same from token ids."""
    tokenizer = llm.get_tokenizer()
    forms = [{"prompt": text}, {"prompt_token_ids": tokenizer.encode(text)}]
    of_text, of_ids = llm.generate([form | {"multi_modal_data": media} for form in forms], PARAMS)
    assert bits(of_text) == bits(of_ids)
    return "".join(tokenizer.convert_ids_to_tokens(of_text.prompt_token_ids))


def test_a_bare_slot_of_an_image_or_a_video(models):
    folder, file = models["video"]
    with LLM(folder, **OPTIONS) as llm:
        whole = expanded(llm, IMAGE, image=pixels(1))
        run = "<|image_pad|>" * whole.count("<|image_pad|>")
        assert expanded(llm, f"<|image_pad|>a{IMAGE}", image=[pixels(2), pixels(1)]) == f"{run}a{whole}"
        assert expanded(llm, "<|vision_start|><|image_pad|>", image=pixels(1)) == f"<|vision_start|>{run}"
        assert expanded(llm, whole, image=pixels(1)) == whole
        assert expanded(llm, "<|video_pad|>", video=file) == expanded(llm, VIDEO, video=file)
        with pytest.raises(RequestError, match="has 2 of the placeholder"):
            expanded(llm, f"<|image_pad|>{IMAGE}", image=pixels(1))
        parts = ["<|image_pad|>", {"image": pixels(1)}]  # a message's text is never one
        (result,) = llm.chat([{"role": "user", "content": parts}], PARAMS)
        slot_id = llm.get_tokenizer().convert_tokens_to_ids("<|image_pad|>")
        assert result.prompt_token_ids.count(slot_id) == whole.count("<|image_pad|>")


def test_a_bare_slot_of_a_sound(models):
    folder, file = models["audio"]
    with LLM(folder, **OPTIONS) as llm:
        assert expanded(llm, "a<|AUDIO|>b", audio=file) == f"a{'<|AUDIO|>' * 25}b"
