"""The families that test_same_bits.py leaves out, each under all of its conditions at once."""

import json

import pytest
from support.checkpoints import CONFIGS
from support.scoring import bits, complete, our_logprobs, random_tokens
from support.workloads import outcomes

from headrace import LLM, SamplingParams
from headrace.models.registry import build_program, language_fields
from headrace.parallel.tensors import TensorSplit
from headrace.program.ops import Attention

FAMILIES = ["mistral", "ministral3", "mixtral", "phi3", "smollm3", "granite", "granite-hybrid"]
FAMILIES += ["gemma2", "gemma3", "gemma4", "gemma4-moe", "gpt-oss", "qwen4", "qwen4-moe"]
PROMPT = random_tokens(150, seed=1) + random_tokens(20, seed=2) * 3  # whose repeats give drafts
CROWD = [random_tokens(length, seed=length) for length in (1, 16, 33, 129)]
SETTINGS = {"temperature": 0.9, "seed": 5, "max_tokens": 30, "logprobs": 3, "ignore_eos": True}
SMALL = {"kv_cache_tokens": 1024, "max_model_len": 512, "weight_cache_gb": 0}


@pytest.mark.parametrize("name", FAMILIES)
def test_among_others_in_small_chunks_with_drafts_and_from_the_cache(tiny, name):
    options = SMALL | {"quantization": "int8"}
    solo = LLM(tiny(name), num_threads=1, speculative_config={"method": "none"}, enable_prefix_caching=False, **options)
    alone = bits(complete(solo, PROMPT, **SETTINGS))
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    busy = LLM(tiny(name), num_threads=3, max_num_batched_tokens=13, speculative_config=drafts, **options)
    for is_cached in (False, True):
        result = busy.generate([*CROWD, PROMPT], SamplingParams(**SETTINGS), use_tqdm=False)[-1]
        assert (result.num_cached_tokens > 0, bits(result.outputs[0])) == (is_cached, alone)
    if name != "phi3":  # whose frequencies go by the length that a request can reach
        tokens, logprobs = alone
        rescored = our_logprobs(busy, PROMPT + tokens)[-len(tokens) :]
        assert rescored.tolist() == [step[token] for token, step in zip(tokens, logprobs, strict=True)]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("gemma4-moe", {"tensor_parallel_size": 3}),
        ("gemma4", {"context_parallel_size": 2, "pipeline_layer_partition": "3,1", "pipeline_parallel_size": 2}),
        ("gpt-oss", {"tensor_parallel_size": 3}),
        ("gpt-oss", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("granite-hybrid", {"tensor_parallel_size": 3}),
        ("qwen4-moe", {"tensor_parallel_size": 3}),
        ("qwen4-moe", {"context_parallel_size": 2, "pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_split(tiny, name, split):
    with LLM(tiny(name), num_threads=1, **SMALL, **split) as llm:
        assert outcomes(llm) == outcomes(LLM(tiny(name), num_threads=1, **SMALL))


@pytest.mark.parametrize("name", CONFIGS)
def test_at_every_degree_each_rank_makes_what_it_reads(tiny, name):
    program, _ = build_program(language_fields(json.loads((tiny(name) / "config.json").read_text()), name))
    num_heads = min(op.q.width // op.head_dim for op in program.ops if isinstance(op, Attention))
    for degree in range(2, num_heads + 1):
        for share in map(TensorSplit(program, degree, deals_experts=False).share, range(degree)):
            made = set()
            for op in share.ops:
                assert made.issuperset(op.inputs), op.out
                made.add(op.out)
            assert program.output in made
