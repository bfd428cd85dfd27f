"""Whisper against transformers, and the engine's promises for a model with cross-attention."""

import numpy as np
import pytest
import torch
import transformers
from support.seeded_whisper import FIRST_TIMESTAMP, IDS, OPENING, RATE, babble, heard, spoken, write_whisper

from headrace import LLM, OptionError, RequestError, SamplingParams, TranscriptionParams
from headrace.models.towers.whisper_rules import WhisperRules

SCORED = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


def load(folder, **options):
    return LLM(folder, **{"num_threads": 1, "kv_cache_tokens": 8192, **options})


def scores(llm, *sounds):
    results = llm.generate(list(map(heard, sounds)), SCORED, use_tqdm=False)
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]


def features(samples, seconds):
    extractor = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    return extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"dtype": "float32"}, 0.002),
        ({"dtype": "float32", "backend": "torch"}, 0.002),
        ({"dtype": "float32", "max_model_len": 24}, 0.002),  # as in vLLM, that need not count the encoder's rows
        ({"dtype": "bfloat16"}, 0.03),
        ({"quantization": "int8"}, 0.1),
    ],
)
def test_logprobs_are_those_of_transformers(folder, options, tolerance):
    samples = babble("a", 1.3) + 0.5 * np.sin(np.arange(20800, dtype=np.float32) / 3)  # so that the bins are far apart
    with load(folder, **options) as llm:
        ((token_ids, logprobs),) = scores(llm, samples)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    with torch.no_grad():
        logits = model(features(samples, 2), decoder_input_ids=torch.tensor([OPENING + token_ids])).logits
    assert len(token_ids) == 12
    for expected, step in zip(logits[0, len(OPENING) - 1 : -1].log_softmax(-1), logprobs, strict=True):
        assert [entry.logprob for entry in step.values()] == pytest.approx(expected[list(step)].tolist(), abs=tolerance)


def test_the_same_bits_alone_in_a_crowd_cached_and_split(folder):
    sounds = [babble(name, 1.5) for name in "abcde"]

    def results(llm):
        return scores(llm, *sounds), llm.transcribe((babble("long", 5), RATE), use_tqdm=False)

    with load(folder) as llm:
        alone = [scores(llm, sound)[0] for sound in sounds]
        assert len({str(one) for one in alone}) == len(sounds)
        expected = results(llm)
        assert expected[0] == alone
        num_encoded = llm.stats()["num_encoded_items"]
        assert results(llm) == expected
        assert llm.stats()["num_encoded_items"] == num_encoded
    for options in (
        {"max_num_batched_tokens": 37, "kv_cache_tokens": 256, "encoder_cache_gb": 0},
        {"enable_prefix_caching": False, "num_threads": 2},
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
    ):
        with load(folder, **options) as llm:
            assert results(llm) == expected, options


def test_the_engines_logprobs_mode_does_not_change_a_transcript(folder):
    transcripts = []
    for mode in ("raw_logprobs", "processed_logits"):
        with load(folder, logprobs_mode=mode) as llm:
            transcripts += llm.transcribe((babble("a", 1), RATE), use_tqdm=False)
    assert transcripts[0] == transcripts[1]


def test_what_cannot_work_is_refused(folder):
    with load(folder) as llm:
        with pytest.raises(RequestError, match=r"cannot chat\. Use transcribe"):
            llm.chat([{"role": "user", "content": "Hello"}])
        with pytest.raises(RequestError, match="Use transcribe or /v1/audio/transcriptions"):
            llm.generate("Hello")
        with pytest.raises(RequestError, match=r"lasts 3\.0 seconds.*Call transcribe"):
            llm.generate(heard(babble("a", 3)))
    for options in (
        {"runner": "pooling"},
        {"enable_lora": True},
        {"speculative_config": {"model": str(folder), "num_speculative_tokens": 2}},
    ):
        with pytest.raises(OptionError, match=f"can only transcribe. Leave out {next(iter(options))}"):
            load(folder, **options)


def test_the_timestamp_rules_are_those_of_transformers():
    config = transformers.GenerationConfig(
        no_timestamps_token_id=IDS["notimestamps"], eos_token_id=IDS["endoftext"], max_initial_timestamp_index=50
    )
    theirs = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=0)
    ours = WhisperRules(end=IDS["endoftext"], first_timestamp=FIRST_TIMESTAMP, blank=(), has_timestamps=True)
    random, num_forced = np.random.default_rng(0), 0
    for _ in range(20):
        token_ids = []
        while len(token_ids) < 20 and IDS["endoftext"] not in token_ids:
            logits = random.normal(0, 2, FIRST_TIMESTAMP + 1501).astype(np.float32)
            logits[IDS["endoftext"] + 1 : FIRST_TIMESTAMP] = -np.inf
            logits[FIRST_TIMESTAMP:] -= 2 + np.arange(1501) / 200
            expected = theirs(torch.tensor([token_ids], dtype=torch.long), torch.from_numpy(logits)[None])[0].numpy()
            np.testing.assert_array_equal(ours(token_ids, logits.copy()), expected)
            token_ids.append(int(expected.argmax()))
            num_forced += len(token_ids) > 2 and token_ids[-2] < FIRST_TIMESTAMP <= token_ids[-1] != logits.argmax()
    assert num_forced > 10  # by the sum of the timestamps' probabilities


def test_real_weights_give_the_tokens_of_transformers(real):
    folder = real("openai/whisper-tiny")
    samples = spoken("The little girl found a yellow bicycle near the station. Her brother painted it on Monday.")
    model, heard_features = transformers.WhisperForConditionalGeneration.from_pretrained(folder), features(samples, 30)
    with load(folder, dtype="float32") as llm:
        for timestamps in (False, True):
            (ours,) = llm.transcribe((samples, RATE), TranscriptionParams(timestamps=timestamps), use_tqdm=False)
            (theirs,) = model.generate(heard_features, return_timestamps=timestamps, task="transcribe").tolist()
            assert [token for segment in ours.segments for token in segment.tokens] == theirs
            assert (ours.language, "station" in ours.text) == ("en", True)
        text, sound = "<|startoftranscript|><|en|>", {"multi_modal_data": {"audio": (samples, RATE)}}
        prompts = [{"prompt": text, **sound}, {"encoder_prompt": {"prompt": "", **sound}, "decoder_prompt": text}]
        results = llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        assert [result.prompt_token_ids for result in results] == [[50258, 50259]] * 2
        assert llm.stats()["num_encoded_items"] == 1
