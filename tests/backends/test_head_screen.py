"""Screening the head reads less of it, and picks the token that the whole head would."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import SMOL
from support.programs import ISAS, Sketch, normal
from support.scoring import PROSE, complete

from headrace import LLM
from headrace.core.batch import NO_CANDIDATE, NOT_FINITE, Batch, Readout, Sampling

VOCAB_SIZE = 2003


def compare(inputs, head, format, **settings):
    """The tokens, once screening has agreed with the whole head, and the share of the head's bytes that it read."""
    s = Sketch(inputs)
    logits = s.g.linear(s.x, s.weight(head, format))
    batch = Batch([s.chunk()], [Readout(row, None, **{"sampling": Sampling()} | settings) for row in range(s.num_rows)])
    backend = s.backend(logits, ISAS[0], rounds_input=True)
    tokens, amounts = [], []
    backend.take_profile(enabled=True)
    for _ in range(2):  # the first step makes no copy
        tokens.append([sample.token_id for sample in backend.step(batch)])
        amounts.append(sum(work.bytes for work in backend.take_profile(enabled=True).values()))
    assert tokens[0] == tokens[1]
    return tokens[0], amounts[1] / amounts[0]


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int8"])
@given(
    rows=st.integers(1, 9),
    width=st.integers(1, 150),
    spread=st.sampled_from([0, 1e-7, 1e-3, 0.05, 1]),
    seed=st.integers(0, 99),
)
def test_near_ties_and_ties_fall_as_without_it(format, rows, width, spread, seed):
    head = normal(1, width, seed=seed) + np.float32(spread) * normal(VOCAB_SIZE, width, seed=seed)
    compare(normal(rows, width, seed=seed + 1) ** 3, head, format)


@pytest.mark.parametrize("format", ["float16", "int8"])
def test_a_winner_whose_copy_errs_all_one_way(format):
    """Each of its weights is rounded down by nearly half a step, and each of its rival's up."""
    head = np.zeros((VOCAB_SIZE, 64), np.float32)
    head[:, ::32] = -16
    head[1500], head[7] = head[0] + 3.49 * (head[0] == 0), head[0] + 3.51 * (head[0] == 0)
    head[7, 1] = 0
    assert compare(np.ones((1, 64)), head, format)[0] == [1500]


def test_penalties_biases_bans_and_masks():
    inputs, head = normal(6, 96), normal(VOCAB_SIZE, 96)
    plain, share = compare(inputs[:1], head, "bfloat16")
    assert share < 0.5
    order = np.argsort(-(inputs @ head.T))[:, :3].ravel().tolist()
    penalties = Sampling(repetition_penalty=3, frequency_penalty=1)
    assert compare(inputs, head, "int8", sampling=penalties, history=order)[0][0] != plain[0]
    assert set(compare(inputs, head, "int8", banned_ids=order)[0]).isdisjoint(order)
    assert compare(inputs, head, "int8", sampling=Sampling(logit_bias=((2002, 99.0),)))[0] == [2002] * 6
    assert {token % 8 for token in compare(inputs, head, "int8", mask=b"\x04" * 251)[0]} == {2}
    assert compare(inputs, head, "int8", mask=bytes(251))[0] == [NO_CANDIDATE] * 6


def test_values_that_are_not_finite_or_too_large_for_the_copy():
    inputs, head = normal(2, 40), normal(VOCAB_SIZE, 40)
    assert compare(inputs * [[1], [np.nan]], head, "int8")[0][1] == NOT_FINITE
    assert compare(inputs, head * 1e9, "float32")[1] == 1
    compare(inputs * 1e36, head, "float32")
    compare(inputs * 1e-33, head, "float32")
    compare(inputs, head * 1e-25, "float32")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_on_real_weights(real, quantization):
    with_it, without = (LLM(real(SMOL), quantization=quantization, enable_head_screening=on) for on in (True, False))
    settings = {"max_tokens": 100, "ignore_eos": True, "repetition_penalty": 1.2}
    assert complete(with_it, PROSE[:90], **settings).token_ids == complete(without, PROSE[:90], **settings).token_ids
