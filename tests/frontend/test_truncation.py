"""`truncate_prompt_tokens`, in Python and over HTTP."""

import pytest
import tokenizers
from support.checkpoints import END_OF_TEXT, IM_START
from support.servers import HI

from headrace import LLM, PoolingParams, RequestError, SamplingParams


def kept(llm, prompt, keywords=None, **params):
    return llm.generate([prompt], SamplingParams(**params), tokenization_kwargs=keywords)[0].prompt_token_ids


def test_generating_keeps_the_end_unless_told_otherwise(qwen):
    assert kept(qwen, "abcde", truncate_prompt_tokens=2) == kept(qwen, [1, 100, 101], truncate_prompt_tokens=2)
    assert kept(qwen, "abcde", {"truncation": True, "max_length": 2}) == [100, 101]
    assert kept(qwen, "abcde", {"truncate_prompt_tokens": 2, "truncation_side": "right"}) == [97, 98]
    assert kept(qwen, "ab", truncate_prompt_tokens=10**9) == [97, 98]
    cut, short = qwen.generate(["abcde", "de"], SamplingParams(seed=1, truncate_prompt_tokens=2))
    assert (cut.prompt, cut.outputs) == ("de", short.outputs)
    whole = qwen.chat(HI)[0].prompt_token_ids
    assert qwen.chat(HI, SamplingParams(truncate_prompt_tokens=5))[0].prompt_token_ids == whole[-5:]


def test_minus_one_leaves_room_for_the_output(tiny):
    llm = LLM(tiny("qwen2"), max_model_len=32)
    for prompt in ("a" * 300_000, [5] * 100):
        lengths = [len(kept(llm, prompt, truncate_prompt_tokens=-1, max_tokens=count)) for count in (8, 99, None)]
        assert lengths == [24, 31, 31]
    with pytest.raises(RequestError) as refusal:
        kept(llm, "a" * 40, truncate_prompt_tokens=35)
    assert refusal.value.code == "context_length_exceeded"


def test_a_limit_above_an_embedders_context_is_named(qwen_copy):
    llm = LLM(qwen_copy, runner="pooling", max_model_len=16)
    with pytest.raises(RequestError, match="truncate_prompt_tokens is 32, which keeps more than fits"):
        llm.embed("a" * 40, truncate_prompt_tokens=32)


def test_pooling_keeps_the_beginning_and_added_tokens_stay(qwen_copy):
    tokenizer = tokenizers.Tokenizer.from_file(str(qwen_copy / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A <|endoftext|>", special_tokens=[("<|im_start|>", IM_START), ("<|endoftext|>", END_OF_TEXT)]
    )
    tokenizer.save(str(qwen_copy / "tokenizer.json"))
    assert kept(LLM(qwen_copy), "abcde", truncate_prompt_tokens=4) == [IM_START, 100, 101, END_OF_TEXT]
    llm = LLM(qwen_copy, runner="pooling")
    (wanted,) = llm.embed("ab")
    for keywords in ({"truncate_prompt_tokens": 4}, {"pooling_params": PoolingParams(truncate_prompt_tokens=4)}):
        (result,) = llm.embed("abcde", **keywords)
        assert (result.prompt_token_ids, result.outputs) == (wanted.prompt_token_ids, wanted.outputs)


@pytest.mark.parametrize(
    "keywords",
    [{"truncate_prompt_tokens": 0}, {"truncate_prompt_tokens": -2}, {"truncation_side": "up"}, {"padding": 1}],
)
def test_bad_settings_are_named(qwen, keywords):
    with pytest.raises(RequestError, match=next(iter(keywords))):
        kept(qwen, "a", keywords)


def test_over_http(server):
    body = {"max_tokens": 0, "truncate_prompt_tokens": 3}
    assert server.post("/v1/completions", prompt="abcde", echo=True, **body)["choices"][0]["text"] == "cde"
    reply = server.post("/v1/completions", prompt="abcde", echo=True, truncation_side="right", **body)
    assert reply["choices"][0]["text"] == "abc"
    assert server.post("/v1/chat/completions", messages=HI, **body)["usage"]["prompt_tokens"] == 3
