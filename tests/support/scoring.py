"""Logprobs of given tokens, from Headrace and from transformers."""

import random

import numpy as np
import torch
import transformers

from headrace import LLM, SamplingParams
from headrace.core.options import EngineOptions
from headrace.loading.model import Model
from headrace.loading.prepare import prepare
from headrace.weights.floats import read_floats
from support.checkpoints import VOCAB_SIZE

PROSE = (
    "A water wheel turns the fall of a river into the motion of a shaft. The channel that brings water to the wheel is "
    "called the headrace, and the one that carries it away is the tailrace. In 1759 John Smeaton measured model wheels "
    "and found that those fed from above recover about twice as much of the water's energy as those pushed from below. "
    "Mills ground grain, sawed timber and drove the first cotton machines; by 1850 steam had begun to take their place."
)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def our_logprobs(llm, token_ids, **adapter):
    (result,) = llm.generate(token_ids, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False, **adapter)
    return np.array(
        [entry[token].logprob for token, entry in zip(token_ids[1:], result.prompt_logprobs[1:], strict=True)]
    )


def their_logprobs(model, token_ids):
    """`model` is a folder or a loaded model."""
    loaded = model if callable(model) else transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logprobs = loaded(input_ids=torch.tensor([token_ids])).logits[0, :-1].log_softmax(-1)
    return logprobs[range(len(token_ids) - 1), token_ids[1:]].numpy()


def bits(output):
    """A completion's ids and logprobs, to compare exactly."""
    return output.token_ids, [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]


def complete(llm, prompt, **params):
    return llm.generate([prompt], SamplingParams(**{"temperature": 0} | params), use_tqdm=False)[0].outputs[0]


def loaded_weights(model, **options):
    """Each weight's format, and its decoded values."""
    program, source = prepare(Model(EngineOptions(model=str(model), **options)))
    return {weight.name: (weight.format, read_floats(source, weight.take(()))) for weight in program.weights}


def check_against_decoded(model, decoded):
    """`decoded` is a float32 checkpoint of the values that the quantised `model` stands for."""
    tokens = random_tokens(150)
    exact = our_logprobs(LLM(model, dtype="float32"), tokens)
    expected = their_logprobs(decoded, tokens)
    for ours in (exact, our_logprobs(LLM(model, dtype="float32", backend="torch"), tokens)):
        np.testing.assert_allclose(ours, expected, atol=0.001)
    # Yardsticks: the reference rounds the same activations, and int8 rounds them by other code, with the weights.
    # Medians, since a router's near tie may fall either way.
    fast, twin, int8 = (
        np.median(abs(our_logprobs(llm, tokens) - exact))
        for llm in (LLM(model), LLM(model, backend="reference"), LLM(decoded, quantization="int8"))
    )
    assert fast <= 1.5 * min(twin, int8) + 1e-4
