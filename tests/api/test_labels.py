"""Labels from a generating model, prompt scores from the prefix cache, and logprob_token_ids."""

import math

import numpy as np
import pytest
from support import templates
from support.servers import HI

from headrace import LLM, PoolingParams, RequestError, SamplingParams

LABELS = ["yes", "yes, but", "no", "n", "é"]
PROMPTS = ["Is it so? ", "A question that fills over two blocks of the cache: ", "x" * 32]
SCORING = SamplingParams(max_tokens=0, prompt_logprobs=0)
RAW = PoolingParams(use_activation=False)
CONTEXT = "One long context, which five endings have in common. " * 2


def by_prompt_logprobs(llm, texts, **keywords):
    """The likelihood of each whole text, normalised over the texts."""
    totals = [
        math.fsum(
            step[token].logprob for token, step in zip(one.prompt_token_ids, one.prompt_logprobs, strict=True) if step
        )
        for one in llm.generate(texts, SCORING, **keywords)
    ]
    weights = np.exp(np.array(totals) - max(totals))
    return pytest.approx(list(weights / weights.sum()), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen2", {}), ("qwen2-window", {"enable_prefix_caching": False}), ("qwen3.5", {"max_num_batched_tokens": 7})],
)
def test_labels_equal_what_prompt_logprobs_give(tiny, name, options):
    with LLM(tiny(name), kv_cache_tokens=2048, num_threads=1, **options) as llm:
        results = llm.classify(PROMPTS, labels=LABELS)
        assert llm.stats()["num_prompt_tokens"] == sum(map(len, PROMPTS))
        for prompt, result in zip(PROMPTS, results, strict=True):
            assert result.outputs.probs == by_prompt_logprobs(llm, [prompt + label for label in LABELS])
            assert result.outputs.probs == llm.classify(prompt, labels=LABELS)[0].outputs.probs


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (templates.LLAMA_CALLS, ""),
        (templates.STRICT, "<think></think>"),  # its generation prompt, with thinking turned off
        (templates.STRICT.replace("enable_thinking is false", "false"), "<think>\n\n</think>\n\n"),  # it always thinks
    ],
    ids=["plain", "hybrid", "thinker"],
)
def test_after_a_conversation_the_end_of_the_turn_counts(qwen, template, opening):
    asked = qwen.get_tokenizer().apply_chat_template(HI, chat_template=template, tokenize=False)
    texts = [f"{asked}<|im_start|>assistant\n{opening}{label}<|im_end|>" for label in LABELS]
    one, (first, _) = (qwen.classify(given, labels=LABELS, chat_template=template) for given in (HI, [HI, HI]))
    assert one[0].outputs.probs == first.outputs.probs == by_prompt_logprobs(qwen, texts)


def test_labels_can_continue_the_last_message(qwen):
    messages, template = [*HI, {"role": "assistant", "content": "So: "}], templates.LLAMA_CALLS
    (result,) = qwen.classify(messages, labels=LABELS, chat_template=template, continue_final_message=True)
    begun = qwen.get_tokenizer().decode(result.prompt_token_ids)
    assert begun.endswith("assistant\nSo: ")
    assert result.outputs.probs == by_prompt_logprobs(qwen, [f"{begun}{label}<|im_end|>" for label in LABELS])


def test_real_labels_join_their_prompt_as_text_does(smol):
    labels, prompt = ["positive", "negative", "hard to say"], "Review: I loved it, wonderful!\nSentiment:"
    spaced = [f" {label}" for label in labels]
    (before,), (after,) = smol.classify(prompt, labels=spaced), smol.classify(prompt + " ", labels=labels)
    assert before.outputs.probs == after.outputs.probs == by_prompt_logprobs(smol, [prompt + one for one in spaced])
    assert before.outputs.probs[0] > 0.5
    (given,) = smol.classify(ids := smol.get_tokenizer().encode(prompt + " "), labels=labels)
    assert given.prompt_token_ids == ids


def test_raw_likelihoods_and_truncation(qwen):
    (raw,) = qwen.classify("ab", labels=["c"], pooling_params=RAW)
    assert raw.outputs.probs == [qwen.generate("abc", SCORING)[0].prompt_logprobs[2][ord("c")].logprob]
    long = "a" * (qwen.stats()["max_model_len"] - 2)
    with pytest.raises(RequestError, match=r"Prompt 1: .* with its longest label"):
        qwen.classify(["a", long], labels=LABELS)
    assert sum(qwen.classify(long, labels=LABELS, truncate_prompt_tokens=-1)[0].outputs.probs) == pytest.approx(1)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", ""], "not empty or blank"),
        (["a", " "], "not empty or blank"),
        (["a", "b", "a"], "'a' more than once"),
        ([], "at least one string"),
        ("ab", "at least one string"),
        (["a", 1], "each of labels"),
        (None, "only with labels"),
    ],
)
def test_bad_labels_are_refused(qwen, labels, message):
    with pytest.raises(RequestError, match=message):
        qwen.classify("a", labels=labels)


def test_the_route_gives_what_python_gives(server, qwen):
    for body, given in (({"input": PROMPTS}, PROMPTS), ({"messages": HI}, HI)):
        data = server.post("/classify", labels=LABELS, **body)["data"]
        results = qwen.classify(given, labels=LABELS, chat_template=templates.JSON_CALLS)
        assert [item["probs"] for item in data] == server.same([result.outputs.probs for result in results])
        assert [item["label"] for item in data] == [LABELS[np.argmax(result.outputs.probs)] for result in results]
    for body in ({"labels": ["a", "a"]}, {"labels": [""]}, {"labels": []}, {}, {"labels": ["a"], "messages": HI}):
        assert server.http.post("/classify", json={"input": "a", **body}).status_code == 400


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5"])
def test_scored_endings_compute_their_context_once(tiny, name):
    texts = [CONTEXT + ending for ending in ("a", "bb", "cc", "d", "ee")]
    shared = len(CONTEXT) // 16 * 16

    def scored(llm, count, **fields):
        params = SamplingParams(max_tokens=0, prompt_logprobs=count)
        results = llm.generate([{"prompt": text, **fields} for text in texts], params)
        return [one.prompt_logprobs for one in results], [one.num_cached_tokens for one in results]

    with LLM(tiny(name), kv_cache_tokens=2048, num_threads=1, enable_prefix_caching=False) as plain:
        expected = [scored(plain, count)[0] for count in range(3)]
    with LLM(tiny(name), kv_cache_tokens=2048, num_threads=1) as llm:
        once = [0, *[shared] * 4]
        assert scored(llm, 1) == (expected[1], once)
        assert scored(llm, 0) == (expected[0], [shared] * 5)  # fewer alternatives than were kept
        assert scored(llm, 2) == (expected[2], once)
        assert scored(llm, 2, cache_salt="other") == (expected[2], once)
        llm.reset_prefix_cache()
        assert scored(llm, 2) == (expected[2], once)


def test_adapters_have_their_own_scores_and_labels(tiny, tmp_path):
    from support.adapters import write_adapter

    folder = tiny("qwen2")
    adapters = [
        None,
        write_adapter(folder, tmp_path / "a")[0],
        write_adapter(folder, tmp_path / "b", seed=1, virtual_tokens=21)[0],
    ]
    with LLM(folder, kv_cache_tokens=2048, num_threads=1, enable_lora=True) as llm:
        first, again = (llm.generate([CONTEXT] * 3, SCORING, lora_request=adapters) for _ in range(2))
        assert [one.num_cached_tokens for one in first + again] == [0, 0, 0, 96, 96, 112 - 21]
        assert [one.prompt_logprobs for one in first] == [one.prompt_logprobs for one in again]
        for adapter, result in zip(
            adapters, llm.classify(["a"] * 3, labels=LABELS, lora_request=adapters), strict=True
        ):
            assert result.outputs.probs == by_prompt_logprobs(llm, [f"a{one}" for one in LABELS], lora_request=adapter)


@pytest.mark.parametrize("backend", ["cpu", "reference", "torch"])
def test_logprob_token_ids_give_those_tokens_logprobs(tiny, backend):
    listed, settings = [200, 3, 97], {"max_tokens": 3, "temperature": 0}
    with LLM(tiny("qwen2"), kv_cache_tokens=256, num_threads=1, backend=backend) as llm:
        some, every = (
            llm.generate("abc", SamplingParams(**settings, **wanted))[0].outputs[0]
            for wanted in ({"logprob_token_ids": listed}, {"logprobs": -1})
        )
        assert some.cumulative_logprob == every.cumulative_logprob
        for token, step, whole in zip(some.token_ids, some.logprobs, every.logprobs, strict=True):
            assert step == {one: whole[one] for one in (token, *listed)}
        with pytest.raises(RequestError, match="logprob_token_ids"):
            llm.generate("a", SamplingParams(logprob_token_ids=[10**6]))


def test_logprob_token_ids_over_http(server):
    body = {"logprob_token_ids": [97, 98], "max_tokens": 1, "logit_bias": {"99": 100}, "temperature": 0}
    completion = server.post("/v1/completions", prompt="a", logprobs=5, **body)["choices"][0]
    assert set(completion["logprobs"]["top_logprobs"][0]) == set("abc")
    (step,) = server.post("/v1/chat/completions", messages=HI, logprobs=True, **body)["choices"][0]["logprobs"][
        "content"
    ]
    assert {entry["token"] for entry in step["top_logprobs"]} == set("abc")
