"""Logits processors, and what logprobs report."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support.checkpoints import VOCAB_SIZE
from support.engines import open_engine, run_requests, samples_of
from support.scoring import random_tokens

from headrace import LLM, OptionError, SamplingParams
from headrace.core.batch import Sampling
from headrace.core.request import Request

SETTINGS = [
    {},
    {"sampling": Sampling(0.9, top_p=0.9, seed=1), "num_prompt_logprobs": 1},
    {"sampling": Sampling(0.7, repetition_penalty=1.3, frequency_penalty=0.2, seed=2), "bad_words": ((5,), (6, 7))},
    {"sampling": Sampling(logit_bias=((9, 30.0),)), "allowed_mask": b"\xf7" * 42},
]
REQUESTS = [
    Request(id=index, prompt_token_ids=random_tokens(20 + 9 * index, index), max_tokens=40, num_logprobs=2, **settings)
    for index, settings in enumerate(SETTINGS)
]
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}


class Recorder:
    def __init__(self):
        self.calls = []

    def __call__(self, output_ids, logits):
        assert (logits.dtype, logits.shape, logits.flags.writeable) == (np.float32, (VOCAB_SIZE,), True)
        self.calls.append(output_ids)
        return logits


def token_ids(updates):
    return [sample.token_id for sample in samples_of(updates)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"kv_cache_tokens": 128, "max_num_batched_tokens": 19}),
        ("qwen3.5", {"speculative_config": NGRAM}),
        ("qwen2", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "kv_cache_tokens": 128, "num_threads": 1}),
        ("qwen2", {"context_parallel_size": 2, "num_threads": 1}),
        ("qwen2", {"backend": "torch", "dtype": "float32", "kv_cache_tokens": 128}),
        ("qwen2", {"backend": "reference", "dtype": "float32"}),
    ],
    ids=str,
)
def test_an_identity_processor_is_called_once_for_each_token_and_changes_nothing(tiny, name, options):
    expected = run_requests(open_engine(tiny(name), dtype=options.get("dtype", "auto")), REQUESTS)
    with closing(open_engine(tiny(name), **options)) as engine:
        for chosen in ((0, 1, 2, 3), (1, 2)):
            recorders = {index: Recorder() for index in chosen}
            results = run_requests(engine, REQUESTS, recorders)
            for ours, theirs in zip(results, expected, strict=True):
                assert token_ids(ours) == token_ids(theirs)
                if "backend" not in options:
                    assert (samples_of(ours), ours[0].prompt_scores) == (samples_of(theirs), theirs[0].prompt_scores)
            for index, recorder in recorders.items():
                assert recorder.calls == [token_ids(results[index])[:count] for count in range(40)]
        stats = engine.stats()
    assert (stats["num_preemptions"] > 0) == ("kv_cache_tokens" in options)
    assert (stats["num_accepted_draft_tokens"] > 0) == ("backend" not in options)


def test_batch_mates_keep_their_overlap(tiny):
    engine = open_engine(tiny("qwen2"), backend="torch")
    engine.add(REQUESTS[0])
    engine.add(REQUESTS[1], processor=Recorder())
    for _ in range(10):
        assert REQUESTS[0].id in [update.request_id for update in engine.step()]
        assert len(engine._in_flight) == 1


@pytest.mark.parametrize("backend", ["cpu", "torch", "reference"])
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_a_processor_chooses_the_tokens(tiny, backend, mode):
    def count_up(output_ids, logits):
        logits[len(output_ids)] = np.inf
        return logits

    engine = open_engine(tiny("qwen2"), backend=backend, logprobs_mode=mode)
    request = replace(REQUESTS[2], max_tokens=5, sampling=Sampling(0.5))
    (updates,) = run_requests(engine, [request], {2: count_up})
    assert token_ids(updates) == [0, 1, 2, 3, 4]
    scoring = Request(
        id=9, prompt_token_ids=[*request.prompt_token_ids, *range(5)], max_tokens=0, num_prompt_logprobs=0
    )
    raw = [score.logprob for score in run_requests(engine, [scoring])[0][0].prompt_scores[-5:]]
    expected = raw if mode == "raw_logprobs" else [0] * 5
    assert [sample.logprob for sample in samples_of(updates)] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: 1 / 0, "raised ZeroDivisionError: division by zero"),
        (lambda _: None, r"returned None"),
        (lambda logits: logits[None], "shape (1, 331). Return logits of shape (331,)"),
        (lambda logits: logits.astype(str), "returned an array of <U"),
        (lambda logits: np.where(np.arange(VOCAB_SIZE) == 7, np.nan, logits), "NaN for token 7"),
        (lambda logits: logits - np.inf, "left no token"),
        (lambda logits: np.where(np.arange(VOCAB_SIZE) == 5, logits, -np.inf), "left no token"),  # a bad word
    ],
)
def test_a_faulty_processor_ends_only_its_own_request(tiny, fault, message):
    engine = open_engine(tiny("qwen2"))
    expected = run_requests(engine, REQUESTS)
    results = run_requests(engine, REQUESTS, {2: lambda ids, logits: fault(logits) if len(ids) == 3 else logits})
    last = results[2][-1]
    assert (last.finish_reason, last.is_models_fault) == ("error", False)
    assert message in last.error
    expected[2] = expected[2][:3]
    assert list(map(samples_of, results)) == list(map(samples_of, expected))
    assert engine.stats()["kv_cache_tokens_in_use"] == 0


def test_an_interrupted_processor_costs_its_batch_mates_no_token(tiny):
    engine, interrupts = open_engine(tiny("qwen2")), [KeyboardInterrupt]
    expected = run_requests(engine, REQUESTS[:1])

    def interrupted(_, logits):
        if interrupts:
            raise interrupts.pop()
        return logits

    engine.add(REQUESTS[0])
    engine.add(REQUESTS[1], processor=interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert [update.samples for update in engine.step() if update.request_id == 0] == [expected[0][0].samples]


def test_the_logprobs_mode_is_an_option_and_part_of_the_fingerprint(tiny):
    params = SamplingParams(temperature=0.5, top_k=2, seed=1, max_tokens=1, logprobs=4, prompt_logprobs=0)
    raw, processed = (LLM(tiny("qwen2"), logprobs_mode=mode) for mode in ("raw_logits", "processed_logits"))
    ours, theirs = (llm.generate([1, 2, 3], params)[0] for llm in (processed, raw))
    assert ours.prompt_logprobs == theirs.prompt_logprobs
    best = {token: 2 * entry.logprob for token, entry in theirs.outputs[0].logprobs[0].items() if entry.rank <= 2}
    assert {token: entry.logprob for token, entry in ours.outputs[0].logprobs[0].items()} == best
    assert len({llm.stats()["fingerprint"] for llm in (raw, processed, LLM(tiny("qwen2")))}) == 3
    with pytest.raises(OptionError, match=r"logprobs_mode.*'raw_logits'.*'logits'"):
        LLM(tiny("qwen2"), logprobs_mode="logits")
