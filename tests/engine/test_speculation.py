"""Speculation changes how many steps an output takes, and nothing else."""

import random

import pytest
from support.checkpoints import PYTHIA, SMOL, copy_checkpoint, edit_json, edit_tensors, write_tiny
from support.scoring import PROSE, bits, complete, random_tokens
from support.servers import Server

from headrace import LLM, GenerationError, OptionError, SamplingParams, StructuredOutputsParams
from headrace.scheduler.cost import StepCost

NONE = {"method": "none"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
_FEW_TOKENS = dict.fromkeys((97, 98, 99), 6.0)  # so that a random model repeats itself
_SCHEMA = {"type": "array", "items": {"enum": ["abab", "abc"]}, "minItems": 6, "maxItems": 9}
PARAMS = [
    SamplingParams(**{"logprobs": 2, "max_tokens": 60, "seed": 3, "temperature": 0} | settings)
    for settings in (
        {},
        {"temperature": 0.7, "top_p": 0.9, "logit_bias": _FEW_TOKENS, "n": 2},
        {"temperature": 0.3, "frequency_penalty": 0.05, "repetition_penalty": 1.1, "logit_bias": _FEW_TOKENS},
        {"temperature": 1, "logit_bias": _FEW_TOKENS, "stop": ["abca", "ccb"]},
        {"logit_bias": _FEW_TOKENS | {256: 20.0}, "min_tokens": 23, "prompt_logprobs": 1},
        {"temperature": 1, "structured_outputs": StructuredOutputsParams(json=_SCHEMA)},
        *({"max_tokens": count} for count in (1, 3)),
    )
]
PROMPTS = [random_tokens(5 + 7 * index, seed=index % 2) * 3 for index in range(len(PARAMS))]


def outcomes(llm):
    results = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    return [(bits(one), one.text, one.finish_reason, one.stop_reason) for result in results for one in result.outputs]


@pytest.fixture(autouse=True)
def _estimated_costs(monkeypatch):
    """The counts of drafts would otherwise depend on how busy the machine is."""
    monkeypatch.setattr(StepCost, "learn", lambda *_: None)


@pytest.fixture(scope="module")
def near(tiny, tmp_path_factory):
    """A draft model that is often, but not always, right."""

    def make(name):
        folder = copy_checkpoint(tiny(name), tmp_path_factory.mktemp("near"))
        edit_tensors(folder, lambda tensors: next(t for key, t in tensors.items() if "down_proj" in key).mul_(0.7))
        return {"model": folder, "num_speculative_tokens": 4}

    return make


@pytest.mark.parametrize("method", ["ngram", "model", "default"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {}),
        ("qwen2", {"kv_cache_tokens": 256, "max_num_batched_tokens": 19, "quantization": "int4"}),
        ("qwen2-moe", {"enable_prefix_caching": False}),
        ("qwen3.5", {}),
        ("qwen3.5", {"kv_cache_tokens": 256, "max_num_batched_tokens": 19}),
        ("qwen3.5", {"backend": "reference", "max_num_batched_tokens": 30}),
    ],
    ids=str,
)
def test_outputs_are_the_same_bits(tiny, near, name, options, method):
    if method == "default" and "backend" in options:
        options = {"max_num_batched_tokens": 7, "enable_head_screening": False}
    plain = LLM(tiny(name), speculative_config=NONE, **options)
    llm = LLM(
        tiny(name), speculative_config=near(name) if method == "model" else {"ngram": NGRAM}.get(method), **options
    )
    for _ in range(1 if "backend" in options else 2):  # again from the prefix cache
        ours, expected = outcomes(llm), outcomes(plain)
        if "backend" in options:  # whose sums depend on the batch
            ours, expected = ([one[0][0] for one in both] for both in (ours, expected))
        assert ours == expected
    stats = llm.stats()
    assert 10 < stats["num_accepted_draft_tokens"] < stats["num_draft_tokens"]
    assert stats["kv_cache_tokens_in_use"] == plain.stats()["num_draft_tokens"] == 0


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, name):
    """So the draft's cache and state are what they should be, through preemptions and prefix hits too."""
    config = {"model": tiny(name), "num_speculative_tokens": 5}
    llm = LLM(tiny(name), speculative_config=config, kv_cache_tokens=320, max_num_batched_tokens=50)
    for _ in range(2):
        llm.generate(PROMPTS, SamplingParams(seed=1, max_tokens=90, ignore_eos=True), use_tqdm=False)
    stats = llm.stats()
    assert stats["num_preemptions"] > 0
    assert stats["num_accepted_draft_tokens"] == stats["num_draft_tokens"] > 600


@pytest.mark.parametrize("vocab_size", [300, 400])
def test_a_bad_draft_model_is_given_up(tiny, qwen, tmp_path, vocab_size):
    draft = write_tiny(tmp_path, "qwen3.5", vocab_size=vocab_size)
    llm = LLM(tiny("qwen2"), speculative_config={"model": draft, "num_speculative_tokens": 5})
    settings = {"max_tokens": 400, "ignore_eos": True, "logit_bias": {330: 1.0}, "repetition_penalty": 1.5}
    assert complete(llm, [330, 1], **settings).token_ids == complete(qwen, [330, 1], **settings).token_ids
    assert 0 < llm.stats()["num_draft_tokens"] < 100


def test_on_a_real_model_copying_is_quick_and_a_full_batch_gets_no_drafts(real, smol):
    llm = LLM(real(SMOL), speculative_config={"method": "ngram", "num_speculative_tokens": 6})
    prompt, settings = f"{PROSE}\n\nOnce more:\n\n{PROSE[:40]}", {"max_tokens": 70, "logprobs": 1}
    assert bits(complete(llm, prompt, **settings)) == bits(complete(smol, prompt, **settings))
    before = llm.stats()
    assert before["num_steps"] < 25
    rng = random.Random(0)
    prompts = [rng.choices(range(999), k=2) * 3 for _ in range(24)]
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=4, ignore_eos=True), use_tqdm=False)
    assert llm.stats()["num_draft_tokens"] == before["num_draft_tokens"]


def test_drafts_beyond_the_end_are_not_counted(real, smol):
    llm = LLM(real(SMOL), speculative_config={"model": real(SMOL), "num_speculative_tokens": 5})
    for max_tokens in (1, 3, 64):
        params, chat = SamplingParams(temperature=0, max_tokens=max_tokens), [{"role": "user", "content": "Say yes."}]
        before = llm.stats()["num_generated_tokens"]
        ours, expected = (one.chat(chat, params, use_tqdm=False)[0].outputs[0] for one in (llm, smol))
        assert (ours, llm.stats()["num_generated_tokens"] - before) == (expected, len(expected.token_ids))


def test_drafts_come_from_recent_requests_of_the_same_salt_only(tiny):
    params = SamplingParams(seed=1, temperature=5, max_tokens=60, ignore_eos=True)

    def num_accepted(llm, salt):
        before = llm.stats()["num_accepted_draft_tokens"]
        llm.generate({"prompt_token_ids": random_tokens(40), "cache_salt": salt}, params, use_tqdm=False)
        return llm.stats()["num_accepted_draft_tokens"] - before

    llm, uncached = LLM(tiny("qwen2")), LLM(tiny("qwen2"), enable_prefix_caching=False)
    assert [num_accepted(llm, salt) > 30 for salt in "abab"] == [False, False, True, True]
    llm.reset_prefix_cache()
    assert [num_accepted(one, "a") for one in (llm, uncached, uncached)] == [0, 0, 0]


@pytest.mark.parametrize("options", [{"backend": "reference"}, {"speculative_config": NGRAM | NONE}], ids=str)
def test_only_the_cpu_back_end_drafts_unasked_and_none_turns_that_off(tiny, options):
    llm = LLM(tiny("qwen2"), **options)
    complete(llm, "a" * 20, max_tokens=8, logit_bias={97: 100})
    assert llm.stats()["num_draft_tokens"] == 0


def test_a_grammar_fails_as_it_does_without_drafts(tiny):
    grammar = StructuredOutputsParams(grammar="start: A X\nA: /a{20}/\nX: /b+/ & /c+/")
    messages = []
    for llm in (
        LLM(tiny("qwen2"), speculative_config=NONE),
        LLM(tiny("qwen2"), speculative_config=NGRAM | {"enforce_eager": True}),
    ):
        with pytest.raises(GenerationError) as caught:
            complete(llm, "a" * 11, max_tokens=40, logit_bias={97: 30, 98: 10}, structured_outputs=grammar)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_the_server_reports_acceptance(tiny, qwen):
    with Server(
        tiny("qwen2"),
    ) as server:
        body = {
            "model": "m",
            "prompt": "ababab",
            "max_tokens": 50,
            "temperature": 0,
            "logit_bias": {"97": 100},
            "stop": "a" * 31,
        }
        assert server.post("/v1/completions", **body)["usage"]["completion_tokens"] == 31
        lines = [line.split() for line in server.http.get("/metrics").text.splitlines() if line.startswith("vllm:spec")]
    drafts, tokens, accepted, *by_position = (float(line[-1]) for line in lines)
    assert 0 < drafts < accepted == sum(by_position) <= tokens


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[1]", "speculative_config must be a JSON object"),
        ({"method": "eagle", "model": "a/b", "num_speculative_tokens": 2}, "method.*'eagle'"),
        ({"method": "ngram"}, "num_speculative_tokens.*None"),
        ({"method": "draft_model", "num_speculative_tokens": 2}, "model must be a name"),
        (NGRAM | {"num_speculative_tokens": 0}, "num_speculative_tokens.*is 0"),
        (NGRAM | {"prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min.*is 5"),
        (NGRAM | {"lookup": 1}, "no field 'lookup'"),
    ],
)
def test_bad_settings_are_refused(tiny, config, message):
    with pytest.raises(OptionError, match=message):
        LLM(tiny("qwen2"), speculative_config=config)


def test_a_draft_with_another_vocabulary_or_a_pooling_model_is_refused(real, qwen_copy):
    with pytest.raises(OptionError, match="another vocabulary"):
        LLM(qwen_copy, speculative_config={"model": real(PYTHIA), "num_speculative_tokens": 2})
    edit_json(qwen_copy / "config.json", is_causal=False)
    with pytest.raises(OptionError, match="does not generate"):
        LLM(qwen_copy, speculative_config=NGRAM)
