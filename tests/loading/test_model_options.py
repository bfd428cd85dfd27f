"""The options that change where a model comes from, or what it does by default."""

import numpy as np
import pytest
from support.checkpoints import edit_json
from support.hub import Hub, point_at
from support.scoring import complete, random_tokens

from headrace import LLM, EngineArgs, ModelError, OptionError, PoolerConfig, PoolingParams, RequestError, SamplingParams
from headrace.core.options import EngineOptions


def test_the_token_and_the_tokenizers_revision_reach_the_hub(tiny, tmp_path, monkeypatch):
    with Hub(tiny("qwen2")) as hub:
        point_at(monkeypatch, hub.url)
        LLM("ours/tiny", revision="v1", tokenizer_revision="v2", hf_token="hf_secret\n", download_dir=tmp_path)
    assert hub.authorizations == {"Bearer hf_secret"}
    revisions = {
        name: {path.split("/")[4] for path in hub.requests if name in path}
        for name in ("tokenizer.json", "/config.json", ".safet")
    }
    assert revisions == {"tokenizer.json": {"v2"}, "/config.json": {"v1"}, ".safet": {hub.commit}}


def test_the_token_is_never_shown():
    assert "secret" not in repr(EngineOptions(model="a", hf_token="secret")) + repr(EngineArgs(hf_token="secret"))
    with pytest.raises(OptionError, match="hf_token") as refusal:
        EngineOptions(model="a", hf_token="a secret")
    assert "secret" not in str(refusal.value)


def test_rope_scaling_is_that_override(tiny, qwen):
    scaling, prompt = {"rope_type": "yarn", "factor": 4.0}, random_tokens(50)
    own, overridden, plain = (
        complete(llm, prompt, logprobs=0)
        for llm in (
            LLM(tiny("qwen2"), rope_scaling=scaling),
            LLM(tiny("qwen2"), hf_overrides={"rope_scaling": scaling}),
            qwen,
        )
    )
    assert own == overridden != plain
    with pytest.raises(OptionError, match="Keep one"):
        LLM(tiny("qwen2"), rope_scaling=scaling, hf_overrides={"rope_scaling": scaling})


def test_overrides_beat_the_generation_config_and_requests_beat_them(qwen_copy):
    edit_json(qwen_copy / "generation_config.json", temperature=0.7, top_k=5)
    overrides = {"temperature": 0, "max_new_tokens": 3, "presence_penalty": 1.0, "eos_token_id": 9}
    llm = LLM(qwen_copy, override_generation_config=overrides)
    wanted = SamplingParams(temperature=0, top_k=5, max_tokens=3, presence_penalty=1.0)
    assert llm.get_default_sampling_params() == wanted
    assert llm.generate("a")[0].outputs == llm.generate("a", wanted)[0].outputs
    assert len(complete(llm, "a", max_tokens=7, ignore_eos=True).token_ids) == 7
    assert complete(llm, "a", logit_bias={9: 100}).finish_reason == "stop"
    alone = LLM(qwen_copy, generation_config="vllm", override_generation_config='{"top_p": 0.5}')
    assert alone.get_default_sampling_params() == SamplingParams(top_p=0.5)


@pytest.mark.parametrize("place", ["file", "option"])
def test_a_generation_config_can_be_greedy_short_and_ban_tokens(qwen, qwen_copy, place):
    first = complete(qwen, "a", max_tokens=1).token_ids[0]
    config = {"do_sample": False, "max_new_tokens": 5, "suppress_tokens": [first], "min_new_tokens": 5, "num_beams": 1}
    edit_json(qwen_copy / "generation_config.json", temperature=5.0, **(config if place == "file" else {}))
    llm = LLM(qwen_copy, override_generation_config=config if place == "option" else None, kv_cache_tokens=1024)
    expected = complete(qwen, "a", max_tokens=5, min_tokens=5, logit_bias={first: -1e9}).token_ids
    for params in (None, SamplingParams(max_tokens=None, min_tokens=5)):
        assert llm.generate("a", params)[0].outputs[0].token_ids == expected
    asked = complete(llm, "a", max_tokens=7, logit_bias={first: 100})
    assert asked.token_ids == [first] * 7


def test_a_generation_config_that_cannot_be_followed_is_refused_until_it_is_overridden(qwen_copy):
    edit_json(qwen_copy / "generation_config.json", no_repeat_ngram_size=3, do_sample=False)
    with pytest.raises(ModelError, match="no_repeat_ngram_size is 3"):
        LLM(qwen_copy, kv_cache_tokens=1024)
    overrides = {"no_repeat_ngram_size": 0, "temperature": 0.5}
    llm = LLM(qwen_copy, override_generation_config=overrides, kv_cache_tokens=1024)
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5)


def test_hf_overrides_may_hold_max_model_len(tiny):
    llm = LLM(tiny("qwen2"), hf_overrides={"max_model_len": 100, "is_matryoshka": True}, kv_cache_tokens=1024)
    assert llm.stats()["max_model_len"] == 100


def test_an_embedder_takes_use_activation_for_normalize_and_no_instruction(tiny):
    llm = LLM(tiny("qwen2"), runner="pooling", kv_cache_tokens=1024)
    raw, same, unit = (
        llm.embed("abc", pooling_params=PoolingParams(**params))[0].outputs
        for params in ({"use_activation": False}, {"normalize": False}, {})
    )
    assert raw == same != unit
    with pytest.raises(RequestError, match="instruction"):
        llm.score("a", "b", instruction="Find")


def test_pooler_config_chooses_the_rows_and_their_scale(tiny):
    def embed(config, **params):
        llm = LLM(tiny("qwen2"), runner="pooling", pooler_config=config)
        return llm.encode("abcab", PoolingParams(**params))[0].outputs.data

    rows = embed({"pooling_type": "ALL", "use_activation": False})
    assert embed(PoolerConfig(pooling_type="MEAN", normalize=False)) == pytest.approx(rows.mean(axis=0), abs=1e-6)
    assert embed({"seq_pooling_type": "CLS", "dimensions": 4}) == pytest.approx(
        rows[0, :4] / np.linalg.norm(rows[0, :4])
    )
    assert (embed({"tok_pooling_type": "STEP", "step_tag_id": 98, "normalize": False}) == rows[[1, 4]]).all()
    assert (embed({"dimensions": 4}, dimensions=6, normalize=False) == rows[-1, :6]).all()


def test_pooler_config_calibrates_a_classifier(tiny):
    def scores(**config):
        llm = LLM(tiny("qwen3"), hf_overrides={"classifier_from_token": ["n", "y"]}, pooler_config=config)
        return np.array(llm.classify("abc")[0].outputs.probs)

    calibrated = (scores(use_activation=False) - 1) / 2
    assert scores(use_activation=False, logit_mean=1, logit_sigma=2) == pytest.approx(calibrated)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"override_generation_config": {"num_beams": 4}}, "num_beams is 4"),
        ({"override_generation_config": {"beams": 4}}, "cannot set 'beams'"),
        ({"hf_overrides": {"rope_thetta": 5}}, "'rope_thetta'.*Did you mean 'rope_theta'"),
        ({"hf_overrides": {"text_config": {"context": 5}}}, "'context'"),
        ({"structured_outputs_config": {"enable_in_reasoning": True}}, "enable_in_reasoning"),
        ({"override_generation_config": {"top_p": 7}}, "top_p.*7"),
        ({"pooler_config": {"pooling_type": "MEAN"}}, "runner='pooling'"),
        ({"pooler_config": {"pooling_type": "MEDIAN"}}, "MEDIAN"),
        ({"pooler_config": {"enable_chunked_processing": True}}, "enable_chunked_processing"),
        ({"pooler_config": {"logit_sigma": 0}}, "logit_sigma"),
        ({"rope_scaling": "yarn"}, "JSON object"),
    ],
)
def test_what_cannot_be_honoured_is_named(tiny, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny("qwen2"), **options)
