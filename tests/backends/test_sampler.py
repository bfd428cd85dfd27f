"""The samplers, on logits that the test chooses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.programs import ISAS, Sketch, normal

from headrace.core.batch import LOGPROBS_MODES, NO_CANDIDATE, NOT_FINITE, Batch, Readout, Sampling

EVERYWHERE = pytest.mark.parametrize("isa", ["numpy", "torch", *ISAS])


def run(logits, readouts, isa):
    s = Sketch([logits])
    return s.backend(s.x, isa).step(Batch([s.chunk()], readouts))


def greedy(logits, isa, history=(), num_prompt_tokens=0, banned_ids=(), **settings):
    readout = Readout(0, None, 0, Sampling(**settings), 0, history, num_prompt_tokens, banned_ids)
    return run(logits, [readout], isa)[0].token_id


@given(
    size=st.integers(8, 3000),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.3, 1, 2.5]),
        top_k=st.sampled_from([0, 1, 5, 700]),
        top_p=st.sampled_from([1, 0.9, 0.3, 1e-6]),
        min_p=st.sampled_from([0, 0.05, 1]),
        repetition_penalty=st.sampled_from([1, 1.4]),
        presence_penalty=st.sampled_from([0, 1.5]),
        frequency_penalty=st.sampled_from([0, -0.7]),
        logit_bias=st.sampled_from([(), ((3, 4.0), (5, -np.inf))]),
        seed=st.integers(0, 2**64 - 1),
        sample_index=st.integers(0, 3),
    ),
)
def test_the_native_sampler_agrees_with_sorting(size, sampling):
    logits = 2 * normal(size)
    readouts = [Readout(0, 4, 0, sampling, position, [1, 2, 2, 7, 7, 0], 3, [4]) for position in range(8)]
    expected, first, *others = (run(logits, readouts, isa) for isa in ("numpy", *ISAS))
    assert all(other == first for other in others)
    for ours, theirs in zip(first, expected, strict=True):
        assert (ours.token_id, ours.rank) == (theirs.token_id, theirs.rank)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=2e-6)
        np.testing.assert_allclose(ours.top, theirs.top, atol=2e-6)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [40, 25, 20, 10, 5]),
        ({"temperature": 0.5}, [1600, 625, 400, 100, 25]),
        ({"top_k": 2}, [40, 25, 0, 0, 0]),
        ({"top_p": 0.7}, [40, 25, 20, 0, 0]),
        ({"min_p": 0.2}, [40, 25, 20, 10, 0]),
        ({"top_k": 3, "top_p": 0.7}, [40, 25, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("varied", ["seed", "sample_index", "position"])
def test_draws_follow_the_distribution(settings, weights, varied):
    count, sampling = 20_000, Sampling(**{"temperature": 1} | settings)
    readouts = [
        Readout(0, None, sampling=sampling, position=i)
        if varied == "position"
        else Readout(0, None, sampling=replace(sampling, **{varied: i}))
        for i in range(count)
    ]
    drawn = np.bincount(
        [sample.token_id for sample in run(np.log([40, 25, 20, 10, 5]), readouts, ISAS[0])], minlength=5
    )
    expected = count * np.array(weights) / sum(weights)
    assert (abs(drawn - expected) <= 4 * np.sqrt(expected)).all()


@EVERYWHERE
@pytest.mark.parametrize("mode", LOGPROBS_MODES)
@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"temperature": 0}, [0, 1, 3, 4, 5]),
        ({"temperature": 0.5}, [0, 1, 3, 4, 5]),
        ({"temperature": 0.01}, [0, 1, 3, 4, 5]),  # at which most weights vanish
        ({"temperature": 0.01, "top_k": 4}, [0, 1, 3, 4]),
        ({"temperature": 2, "top_k": 3}, [0, 1, 3]),
        ({"temperature": 1, "top_p": 0.7}, [0, 1]),
        ({"temperature": 1, "top_p": 0.85}, [0, 1, 3]),
        ({"temperature": 1, "min_p": 0.1}, [0, 1, 3, 4]),
    ],
    ids=str,
)
def test_logprobs_modes(isa, mode, settings, kept):
    """Token 2 is banned, and token 1 has a bias. A prompt's score is never processed."""
    logits, sampling = np.log([40, 12.5, 20, 10, 5, 1]), Sampling(logit_bias=((1, np.log(2)),), **settings)
    readouts = [
        Readout(0, 6, sampling=sampling, banned_ids=[2], logprobs_mode=mode),
        Readout(0, 6, target_id=2, logprobs_mode=mode),
    ]
    raw = dict(enumerate(logits))
    processed = {token: np.log([40, 25, 0.1, 10, 5, 1][token]) / (sampling.temperature or 1) for token in kept}
    samples = run(logits, readouts, isa)
    for sample, values in zip(samples, (processed if "processed" in mode else raw, raw), strict=True):
        log_total = np.logaddexp.reduce(list(values.values())) if "logprobs" in mode else 0
        expected = {token: values[token] - log_total for token in sorted(values, key=values.get, reverse=True)}
        assert [token for token, _ in sample.top] == list(expected)
        assert dict(sample.top) == pytest.approx(expected, rel=1e-5, abs=1e-5)
        assert sample.top[sample.rank - 1] == (sample.token_id, sample.logprob)
    assert samples[0].token_id == run(logits, [replace(readouts[0], logprobs_mode="raw_logprobs")], isa)[0].token_id


def test_processed_logprobs_cover_the_tokens_that_can_be_drawn_and_keep_their_bits():
    logits, sampling = 2 * normal(3000), Sampling(1.3, top_k=700, top_p=0.2)
    readouts = [Readout(0, None, sampling=sampling, position=position) for position in range(1000)]
    readouts[0] = Readout(0, 3000, sampling=sampling, logprobs_mode="processed_logprobs")
    first, *others = (run(logits, readouts, isa) for isa in ISAS)
    assert all(other == first for other in others)
    assert {sample.token_id for sample in first} == {token for token, _ in first[0].top}


@EVERYWHERE
def test_one_step_returns_samples_and_rows(isa):
    logits = normal(40)
    sampled, returned = Readout(0, 1, sampling=Sampling()), Readout(0, None, returns_row=True)
    results = run(logits, [returned, sampled] * 150, isa)
    assert all(row.tobytes() == logits.tobytes() for row in results[::2])
    assert {sample.token_id for sample in results[1::2]} == {logits.argmax()}


@EVERYWHERE
def test_penalties_cover_the_right_tokens(isa):
    logits = [3.0, 2.8, 2.0]
    assert greedy(logits, isa, [0], 1, repetition_penalty=1.2) == 1
    assert greedy([-1.0, -1.1], isa, [0], 1, repetition_penalty=1.2) == 1
    assert greedy(logits, isa, [0], 1, presence_penalty=2, frequency_penalty=2) == 0
    assert greedy(logits, isa, [2, 0, 0], 1, presence_penalty=0.15) == 0
    assert greedy(logits, isa, [2, 0, 0], 1, frequency_penalty=0.15) == 1


@EVERYWHERE
def test_ties_go_to_the_lowest_id(isa):
    (sample,) = run([0.0] * 20 + [1.0] * 20, [Readout(0, 2, sampling=Sampling())], isa)
    assert (sample.token_id, [token for token, _ in sample.top]) == (20, [20, 21])


@EVERYWHERE
def test_a_row_with_nothing_to_choose_says_why(isa):
    assert greedy([1.0, np.nan, 0.0], isa) == greedy([np.inf, 0.0], isa) == NOT_FINITE
    assert greedy([1.0, 0.0], isa, banned_ids=[0, 1]) == NO_CANDIDATE
