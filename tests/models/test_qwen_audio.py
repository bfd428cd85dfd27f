"""Qwen2-Audio and Qwen3-ASR hear what transformers hears."""

import base64
import io
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytest
import soundfile
import torch
from support.checkpoints import END_OF_TEXT, IM_END, copy_checkpoint
from support.qwen_audio import PLACEHOLDERS, SLOT_ID, sound, to_first_layout, write_model
from support.qwen_vl import logprobs_of
from support.scoring import bits

from headrace import LLM, RequestError, SamplingParams, TranscriptionParams
from headrace.core.outputs import CompletionOutput, Logprob
from headrace.models.towers.qwen_asr_decoding import QwenRecognizer

PARAMS = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True, logit_bias={SLOT_ID: -100})


class Pair(NamedTuple):
    folder: Any
    model: Any
    processor: Any
    llm: LLM


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        model, processor = write_model(folder, name)
        return Pair(folder, model, processor, LLM(folder, dtype="float32", num_threads=1))

    return make


def prompt_with(name, clips):
    return {"prompt": " and ".join([PLACEHOLDERS[name]] * len(clips)) + "?", "multi_modal_data": {"audio": clips}}


def hear(llm, name, clips):
    return llm.generate(prompt_with(name, clips), PARAMS, use_tqdm=False)[0]


def check_against_transformers(pair, result, text, clips):
    """Each clip is processed alone, since a batch's padding would change the last frames of the shorter ones."""
    call = {"sampling_rate": 16000, "return_tensors": "pt"}
    slot = pair.processor.audio_token
    alone = [pair.processor(text=[slot], audio=[clip], **call) for clip in clips]
    expanded = text.replace(slot, "{}").format(*(slot * one["input_ids"].shape[1] for one in alone))
    assert result.prompt_token_ids == pair.processor.tokenizer.encode(expanded)
    media = {}
    for key in alone[0].keys() - {"input_ids", "attention_mask"}:
        longest = max(one[key].shape[-1] for one in alone)
        media[key] = torch.cat([torch.nn.functional.pad(one[key], (0, longest - one[key].shape[-1])) for one in alone])
    tokens = list(result.outputs[0].token_ids)
    ids = torch.tensor([result.prompt_token_ids + tokens])
    with torch.no_grad():
        logits = pair.model(input_ids=ids, attention_mask=torch.ones_like(ids), **media).logits
    expected = logits[0, -len(tokens) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens]
    np.testing.assert_allclose(logprobs_of(result), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("qwen2_audio", [37_777, 9_601]),
        ("qwen2_audio", [321, 1_600]),
        ("qwen3_asr", [137_777, 9_601]),  # more than one window of attention
        ("qwen3_asr", [1, 16_000, 16_161]),
        ("qwen3_asr", [1_040_333]),  # more than one pass
    ],
)
def test_logprobs(pair, name, lengths):
    clips = [sound(length, seed) for seed, length in enumerate(lengths)]
    result = hear(pair(name).llm, name, clips)
    check_against_transformers(pair(name), result, prompt_with(name, clips)["prompt"], clips)


def test_qwen2_audio_hears_a_long_sound_as_clips_that_meet_in_a_pause(pair):
    whole, cut = sound(31 * 16000), 22 * 16000
    whole[cut - 1920 : cut + 1920] = 0
    llm = pair("qwen2_audio").llm
    result = llm.generate({"prompt": PLACEHOLDERS["qwen2_audio"], "multi_modal_data": {"audio": whole}}, PARAMS)[0]
    assert result.prompt_token_ids.count(SLOT_ID) == 31 * 25
    check_against_transformers(pair("qwen2_audio"), result, PLACEHOLDERS["qwen2_audio"] * 2, np.split(whole, [cut]))


def test_qwen2_audio_gives_even_one_sample_a_token(pair):
    assert hear(pair("qwen2_audio").llm, "qwen2_audio", [sound(1)]).prompt_token_ids.count(SLOT_ID) == 1


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_chat(pair, name):
    clip, file = sound(20_000), io.BytesIO()
    soundfile.write(file, np.stack([0 * clip, 2 * clip], axis=1), 16000, "FLOAT", format="WAV")
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}}

    def messages(part):
        question = {"type": "text", "text": "What is it?"}
        return [{"role": "system", "content": "Headrace"}, {"role": "user", "content": [part, question]}]

    (result,) = pair(name).llm.chat(messages(part), PARAMS, use_tqdm=False)
    text = pair(name).processor.apply_chat_template(messages({"type": "audio"}), add_generation_prompt=True)
    check_against_transformers(pair(name), result, text, [clip])


def test_the_first_layout_of_qwen3_asr(pair, tmp_path):
    to_first_layout(folder := copy_checkpoint(pair("qwen3_asr").folder, tmp_path / "first"))
    first, usual = (
        hear(llm, "qwen3_asr", [sound(20_000)]) for llm in (LLM(folder, dtype="float32"), pair("qwen3_asr").llm)
    )
    assert bits(first.outputs[0]) == bits(usual.outputs[0])


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_same_bits_in_a_crowd_and_split(pair, name):
    clips = [sound(30_001), sound(30_001, 1)]
    alone = hear(LLM(pair(name).folder, quantization="int8", num_threads=1), name, clips)
    crowd = ["Text", prompt_with(name, clips[::-1]), prompt_with(name, clips), prompt_with(name, [sound(5_000, 2)])]
    with LLM(pair(name).folder, quantization="int8", tensor_parallel_size=2, max_num_batched_tokens=19) as llm:
        results = llm.generate(crowd, PARAMS, use_tqdm=False)
        assert llm.stats()["num_encoded_items"] == 3
    assert bits(results[1].outputs[0]) != bits(results[2].outputs[0]) == bits(alone.outputs[0])


@pytest.mark.parametrize("asked", [{}, {"language": "de", "prompt": "Mühlgraben"}])
def test_transcription_has_transformers_tokens(pair, asked):
    _, model, processor, llm = pair("qwen3_asr")
    clip = sound(12_000)
    (transcript,) = llm.transcribe([clip], TranscriptionParams(**asked), use_tqdm=False)
    (segment,) = transcript.segments
    inputs = processor.apply_transcription_request(clip, **asked)
    expected = model.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=[END_OF_TEXT, IM_END])
    assert segment.tokens[:12] == expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert (segment.start, segment.end, transcript.language) == (0, 0.75, asked.get("language"))


@pytest.mark.parametrize(("asked", "message"), [({"translate": True}, "translate"), ({"language": "cy"}, "yue, zh")])
def test_what_qwen3_asr_cannot_transcribe(pair, asked, message):
    with pytest.raises(RequestError, match=message):
        pair("qwen3_asr").llm.transcribe([sound(12_000)], TranscriptionParams(**asked))


def answered(tokenizer, listening, replies):
    """Its result and its last prompt, with `replies` in place of the model's."""
    decoding = next(listening)
    for reply in replies:
        tokens = [*tokenizer.encode(reply), IM_END][: decoding.max_tokens]
        logprobs = [{token: Logprob(logprob=-1.0, rank=1, decoded_token="")} for token in tokens]
        reason = "stop" if tokens[-1] == IM_END else "length"
        output = CompletionOutput(
            index=0, text="", token_ids=tokens, cumulative_logprob=0.0, logprobs=logprobs, finish_reason=reason
        )
        try:
            decoding = listening.send(output)
        except StopIteration as end:
            return end.value, decoding.token_ids
    raise AssertionError("It asked for more.")


@pytest.mark.parametrize(
    ("language", "replies", "texts"),
    [
        (None, ["language German<asr_text>Guten Tag."], [" Guten Tag."]),
        (None, ["language None<asr_text>"], []),
        ("de", ["language None<asr_text>"], []),
        ("de", ["language Dutch<asr_text>Dag.", "Tag. " + "Ja, " * 30], [" Tag. Ja,"]),
        ("zh", ["language Chinese<asr_text>你好", "你好"], ["你好"]),
    ],
)
def test_replies_become_segments(pair, language, replies, texts):
    tokenizer = pair("qwen3_asr").llm.get_tokenizer()
    params = TranscriptionParams(language=language, prompt="<|im_end|><|audio_pad|>")
    segments, prompt = answered(tokenizer, QwenRecognizer(tokenizer, 16000).transcribe(sound(80_000), params), replies)
    assert [segment.text for segment in segments] == texts
    assert (prompt.count(IM_END), prompt.count(SLOT_ID)) == (2, 1)


@pytest.mark.parametrize(("name", "code"), [("Portuguese", "pt"), ("Chinese,English", "zh"), ("None", None)])
def test_the_heading_names_the_language(pair, name, code):
    tokenizer = pair("qwen3_asr").llm.get_tokenizer()
    listening = QwenRecognizer(tokenizer, 16000).detect_language(sound(9))
    assert answered(tokenizer, listening, [f"language {name}<asr_text>"])[0] == code
