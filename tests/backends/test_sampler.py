"""The samplers, on logits that the test chooses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.programs import ISAS, Sketch, normal

from headrace.core.batch import NO_CANDIDATE, NOT_FINITE, Batch, Readout, Sampling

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
