"""`LLMEngine`, `EngineArgs` and `get_metrics`."""

import argparse
import dataclasses

import pytest
from support.scoring import random_tokens

from headrace import (
    LLM,
    Counter,
    EngineArgs,
    Gauge,
    Histogram,
    LLMEngine,
    OptionError,
    PoolingParams,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
    Vector,
)
from headrace.server.metrics import render

PARAMS = SamplingParams(seed=3, max_tokens=12, ignore_eos=True, logprobs=1, best_of=1, logits_processors=None)


@pytest.fixture
def engine(tiny):
    options = {"max_num_batched_tokens": 32, "swap_space": 4, "speculative_config": {"method": "none"}}
    return LLMEngine.from_engine_args(EngineArgs(model=tiny("qwen2"), **options))


def drain(engine):
    steps = []
    while engine.has_unfinished_requests():
        steps.append(engine.step())
    return [output for step in steps for output in step]


def test_steps_give_what_generate_gives(engine, qwen):
    prompts = {"a": TextPrompt(prompt="abc"), "b": TokensPrompt(prompt_token_ids=random_tokens(70)), "c": "x"}
    outputs = []
    for request_id, prompt in prompts.items():
        engine.add_request(request_id, prompt, PARAMS)
        outputs += engine.step()
    assert engine.get_num_unfinished_requests() == 3
    outputs += drain(engine)
    for request_id, wanted in zip(prompts, qwen.generate(list(prompts.values()), PARAMS), strict=True):
        own = [output for output in outputs if output.request_id == request_id]
        assert [len(output.outputs[0].token_ids) for output in own] == list(range(1, 13))
        assert (own[-1].outputs, own[-1].finished, own[-2].finished) == (wanted.outputs, True, False)
    assert engine.step() == []


def test_ids_are_unique_while_unfinished_and_aborts_free_blocks(engine):
    engine.add_request("a", "x", PARAMS)
    engine.step()
    with pytest.raises(RequestError, match="'a' is in use"):
        engine.add_request("a", "y", PARAMS)
    engine.abort_request(["a", "unknown"])
    assert (engine.has_unfinished_requests(), engine.stats()["kv_cache_tokens_in_use"]) == (False, 0)
    engine.add_request("a", "y", dataclasses.replace(PARAMS, output_kind=RequestOutputKind.FINAL_ONLY))
    assert [(output.prompt, output.finished) for output in drain(engine)] == [("y", True)]


def test_a_failed_request_ends_alone(engine, caplog):
    engine.add_request("bad", "x", SamplingParams(ignore_eos=True, logits_processors=["support.processors:explode"]))
    engine.add_request("good", "x", PARAMS)
    ends = {output.request_id: output.outputs[0].finish_reason for output in drain(engine) if output.finished}
    assert (ends, "boom" in caplog.text) == ({"bad": "error", "good": "length"}, True)


def test_pooling_requests(tiny):
    engine = LLMEngine.from_engine_args(EngineArgs(model=tiny("qwen2"), runner="pooling"))
    engine.add_request("a", "abc", PoolingParams())
    (result,) = drain(engine)
    llm = LLM(tiny("qwen2"), runner="pooling")
    assert (result.request_id, result.outputs.data.tolist()) == ("a", llm.embed("abc")[0].outputs.embedding)
    rows = llm.encode("abc", pooling_task="token_embed")[0].outputs.data
    assert (len(rows), rows[-1].tolist()) == (3, result.outputs.data.tolist())
    with pytest.raises(RequestError, match="cannot classify"):
        llm.encode("abc", pooling_task="classify")


def test_engine_args_in_the_ways_that_scripts_use_them(tiny):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    flags = parser.parse_args(["--model", str(tiny("qwen2")), "--max-model-len", "64", "--no-enable-prefix-caching"])
    args = EngineArgs.from_cli_args(argparse.Namespace(own_flag=1, **vars(flags)))
    assert (args.max_model_len, args.enable_prefix_caching, args.max_num_seqs) == (64, False, 256)
    for llm in (LLM(**vars(flags)), LLM(**dataclasses.asdict(args)), LLM.from_engine_args(args)):
        assert llm.stats()["max_model_len"] == 64
    with pytest.raises(OptionError, match="Did you mean 'max_model_len'"):
        EngineArgs(model="a", max_model_length=1)


def test_metrics_count_what_ran(tiny):
    llm = LLM(tiny("qwen2"))
    llm.generate(["abc", "de"], PARAMS)
    metrics = {(one.name, one.labels.get("finished_reason")): one for one in llm.get_metrics()}
    tokens, lengths = metrics["vllm:generation_tokens", None], metrics["vllm:request_prompt_tokens", None]
    assert (type(tokens), tokens.value, metrics["vllm:request_success", "length"].value) == (Counter, 24, 2)
    assert (type(lengths), lengths.count, lengths.sum) == (Histogram, 2, 5)
    assert [lengths.buckets[bound] for bound in ("1.0", "2.0", "5.0", "+Inf")] == [0, 1, 2, 2]
    assert metrics["vllm:num_requests_running", None] == Gauge("vllm:num_requests_running", tokens.labels, 0)


def test_accepted_drafts_are_counted_by_position(tiny):
    llm = LLM(tiny("qwen2"), speculative_config={"method": "ngram", "num_speculative_tokens": 3})
    llm.generate("a" * 20, SamplingParams(max_tokens=40, logit_bias={97: 100}))
    (vector,) = (metric for metric in llm.get_metrics() if isinstance(metric, Vector))
    assert (len(vector.values), sum(vector.values)) == (3, llm.stats()["num_accepted_draft_tokens"])
    assert f'position="2"}} {vector.values[2]}.0' in render([vector]).decode()
