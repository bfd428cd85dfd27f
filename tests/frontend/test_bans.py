"""`allowed_token_ids` and `bad_words`."""

import pytest
from support.checkpoints import VOCAB_SIZE
from support.scoring import complete

from headrace import LLM, GenerationError, RequestError, SamplingParams

NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}


def test_the_best_allowed_token_is_taken_and_logprobs_stay_raw(qwen):
    free = complete(qwen, "a", max_tokens=1, logprobs=5).logprobs[0]
    ranked = sorted(free, key=lambda token: free[token].rank)
    output = complete(qwen, "a", max_tokens=1, logprobs=0, allowed_token_ids=[ranked[4], ranked[2]])
    assert output.logprobs == [{ranked[2]: free[ranked[2]]}]


def test_samples_stay_within_the_allowed_tokens_and_the_grammar(qwen):
    allowed = qwen.get_tokenizer().convert_tokens_to_ids(list("a12"))
    settings = {"temperature": 50, "seed": 1, "max_tokens": 30, "allowed_token_ids": allowed}
    assert set(complete(qwen, "a", **settings).text) == set("a12")
    assert set(complete(qwen, "a", **settings, structured_outputs={"regex": "[0-9]{30}"}).text) == set("12")
    with pytest.raises(GenerationError, match="allowed_token_ids"):
        complete(qwen, "a", **settings, structured_outputs={"regex": "b"})


@pytest.mark.parametrize("options", [{}, NGRAM, {"backend": "torch"}])
def test_a_bad_word_loses_only_its_last_token(tiny, options):
    llm = LLM(tiny("qwen2"), **options)
    x, q, z = llm.get_tokenizer().convert_tokens_to_ids(list("XQZ"))
    settings = {"max_tokens": 12, "logit_bias": {x: 300, q: 200, z: 100}}
    assert complete(llm, "XXQXXQXXX", bad_words=["XXX"], **settings).text == "XXQ" * 4  # the prompt does not count
    assert complete(llm, "a", bad_words=["XX", "Q"], **settings).text == "XZ" * 6


def test_a_bad_word_is_banned_after_a_space_too(smol):
    prompt = "The capital of France is"
    assert complete(smol, prompt, max_tokens=1).text == " Paris"
    assert complete(smol, prompt, max_tokens=1, bad_words=["Paris"]).text != " Paris"


@pytest.mark.parametrize(
    "settings",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": 3},
        {"allowed_token_ids": [VOCAB_SIZE]},
        {"bad_words": "one"},
        {"bad_words": [""]},
        {"bad_words": [1]},
        {"bad_words": ["a"] * 257},
        {"bad_words": ["a" * 257]},
    ],
)
def test_bad_values_are_refused_by_name(qwen, settings):
    with pytest.raises(RequestError, match=next(iter(settings))):
        qwen.generate("a", SamplingParams(**settings))
