"""Any split gives the bits of one process."""

import functools
import itertools

import numpy as np
import pytest
from support.checkpoints import PYTHIA, SMOL, write_tiny
from support.models import loader
from support.scoring import PROSE, bits, complete, random_tokens
from support.workloads import outcomes

from headrace import LLM, SamplingParams
from headrace.parallel.dealing import deal_groups

SMALL = {"kv_cache_tokens": 4096, "max_num_batched_tokens": 100}
# Qwen2.5-0.5B's heads, and a vocabulary whose shares are large enough to be screened.
FOURTEEN = {"num_attention_heads": 14, "num_key_value_heads": 2, "hidden_size": 256, "vocab_size": 1100}


def layout(text):
    """From such as "t3 p2 c2 e"."""
    names = {"t": "tensor_parallel_size", "p": "pipeline_parallel_size", "c": "context_parallel_size"}
    sizes = {names[word[0]]: int(word[1:]) for word in text.split() if word != "e"}
    return sizes | {"enable_expert_parallel": "e" in text}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model's loader, and its outcomes in one process."""

    @functools.cache
    def make(name, format, **sizes):
        load = functools.partial(loader(tmp_path_factory.mktemp("model"), name, format, **sizes), **SMALL)
        return load, outcomes(load())

    return make


@pytest.mark.parametrize("degree", [2, 3, 4, 7])
@pytest.mark.parametrize("format", [None, "int4", "gptq", "gguf"])
def test_fourteen_heads(model, format, degree):
    load, expected = model("qwen2", format, **FOURTEEN, head_dim=128 if format == "gguf" else 32)
    with load(tensor_parallel_size=degree) as llm:
        assert (llm.stats()["num_ranks"], outcomes(llm)) == (degree, expected)


@pytest.mark.parametrize(
    ("name", "format", "text"),
    [
        ("qwen2", "awq", "t6"),
        ("qwen2", "fp8", "t2 p2"),
        ("qwen2", "int8 cache", "c2 t2"),
        ("qwen2-window", None, "c3"),
        ("qwen3", "int8", "t2 c2 p2"),
        ("qwen3-dynamic", None, "t3 c2"),
        ("llama", None, "t4"),
        ("llama-biased", "int4", "t5"),
        ("neox", "gptq", "t4"),
        ("neox-serial", None, "p2 t2"),
        ("qwen2-moe", None, "t4 e"),
        ("qwen2-moe", "int4", "t3 c2"),
        ("qwen2-moe", "int8", "p3"),
        ("qwen3-moe", "gptq", "t4 e"),
        ("qwen3-moe", "gptq", "t2"),
        ("qwen3-moe", "awq", "t2"),
        ("qwen3-moe", "gguf", "t3"),
        ("qwen3-moe", "gguf", "t2 e c2"),
        ("qwen3-next", None, "t3 e"),  # its third rank has no linear-attention head
        ("qwen3-next", "int4", "p4"),
        ("qwen3.5", "gguf", "t2"),
        ("qwen3.5-moe", None, "c2 t2 p2"),
    ],
)
def test_each_family_and_layout(model, name, format, text):
    load, expected = model(name, format)
    with load(**layout(text)) as llm:
        assert outcomes(llm) == expected


def test_uneven_stages_under_preemption(model):
    load, expected = model("qwen3-next", "int4")
    with load(pipeline_parallel_size=2, pipeline_layer_partition="1,3", kv_cache_tokens=208, num_threads=2) as llm:
        assert outcomes(llm) == expected
        assert llm.stats()["num_preemptions"] > 0


@pytest.mark.parametrize(("method", "text"), [("ngram", "t2 c2"), ("model", "p2 t2")])
def test_speculation(tiny, method, text):
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=1, ignore_eos=True, logit_bias={7: 6, 8: 6})
    prompts = [random_tokens(20, seed) * 2 for seed in range(2)]
    config = {"model": tiny("qwen2") if method == "model" else "ngram", "num_speculative_tokens": 4}
    with LLM(tiny("qwen2"), speculative_config=config, **SMALL, **layout(text)) as llm:
        ours, plain = (one.generate(prompts, params, use_tqdm=False) for one in (llm, LLM(tiny("qwen2"))))
        assert [one.outputs for one in ours] == [one.outputs for one in plain]
        assert llm.stats()["num_accepted_draft_tokens"] > 0


@pytest.mark.parametrize(
    ("ability", "kind", "options", "text"),
    [
        ("embed", "CausalLM", {"hf_overrides": {"is_causal": False, "pooling_mode": "mean"}}, "c2 t2"),
        ("embed", "CausalLM", {"hf_overrides": {"pooling_mode": "weightedmean"}}, "p2 c2"),
        ("classify", "SequenceClassification", {}, "t3 p2"),
    ],
)
def test_pooling(tmp_path, ability, kind, options, text):
    folder, prompts = write_tiny(tmp_path, "qwen3", kind=kind), [random_tokens(n, n) for n in (1, 230, 40)]
    with LLM(folder, **SMALL, **options, **layout(text)) as llm:
        ours, plain = (getattr(one, ability)(prompts, use_tqdm=False) for one in (llm, LLM(folder, **options)))
    assert [one.outputs for one in ours] == [one.outputs for one in plain]


def test_injected_embeddings(tiny):
    prompt = {"prompt_embeds": np.random.default_rng(0).standard_normal((130, 72), np.float32)}
    with LLM(tiny("qwen2"), **SMALL, **layout("t2 p2 c2")) as llm:
        assert complete(llm, prompt, logprobs=2) == complete(LLM(tiny("qwen2")), prompt, logprobs=2)


@pytest.mark.parametrize(("name", "quantization", "degree"), [(SMOL, None, 2), (SMOL, "int8", 2), (PYTHIA, None, 3)])
def test_real_weights(real, name, quantization, degree):
    """Scoring the prompt gathers more logits than one round of an exchange holds."""

    def run(llm):
        (scored,) = llm.generate(PROSE, SamplingParams(seed=1, logprobs=2, prompt_logprobs=1), use_tqdm=False)
        return scored.prompt_logprobs, bits(scored.outputs[0]), complete(llm, PROSE[:60]).token_ids

    whole = LLM(real(name), quantization=quantization)
    with LLM(real(name), quantization=quantization, tensor_parallel_size=degree) as llm:
        assert run(llm) == run(whole)
        assert max(llm.stats()["weight_bytes_by_rank"]) < 1.15 / degree * whole.stats()["weight_bytes"]
        assert llm.stats()["fingerprint"] == whole.stats()["fingerprint"]


def test_heads_are_dealt_within_their_kv_heads():
    assert list(map(len, deal_groups([7, 7], 4))) == [4, 3, 4, 3]
    for num_groups, size in itertools.product(range(1, 9), repeat=2):
        for num_ranks in range(1, num_groups * size + 1):
            runs = deal_groups([size] * num_groups, num_ranks)
            assert (len(runs), all(runs), [head for run in runs for head in run]) == (
                num_ranks,
                True,
                list(range(num_groups * size)),
            )
            assert all(run[0] // size == run[-1] // size or run.start % size == run.stop % size == 0 for run in runs)
