"""Logprobs of given tokens, from Headrace and from transformers."""

import random

import numpy as np
import torch
import transformers

from headrace import SamplingParams
from support.checkpoints import VOCAB_SIZE

PROSE = (
    "A water wheel turns the fall of a river into the motion of a shaft. The channel that brings water to the wheel is "
    "called the headrace, and the one that carries it away is the tailrace. In 1759 John Smeaton measured model wheels "
    "and found that those fed from above recover about twice as much of the water's energy as those pushed from below. "
    "Mills ground grain, sawed timber and drove the first cotton machines; by 1850 steam had begun to take their place."
)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def our_logprobs(llm, token_ids):
    (result,) = llm.generate(token_ids, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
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
