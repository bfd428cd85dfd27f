"""What a format costs: one model's next-token distributions against a reference's, over a text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.backends.protocol import read_outputs
from headrace.core.batch import Chunk, count_blocks
from headrace.core.errors import ModelError, OptionError
from headrace.core.progress import progress_bar
from headrace.engine.build import load_engine
from headrace.loading.model import Model
from headrace.weights.floats import Floats

STEP_TOKENS = 128  # whose logits are held at once


@dataclass(frozen=True)
class Quality:
    num_tokens: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float  # of the model from the reference, in nats a token
    top1_agreement: float
    drift: float  # the root mean square change of the true token's logprob


def measure(model: Model, reference: Model, windows: Sequence[list[int]]) -> Quality:
    """Each window is read afresh, and every token after its first is scored."""
    if model.shape.vocab != reference.shape.vocab:
        raise OptionError(
            f"{model.options.model} has {model.shape.vocab.size} tokens, but {reference.options.model} has "
            f"{reference.shape.vocab.size}. Name the same model in floats as --reference."
        )
    rows = []
    steps = zip(_Reader(model).logprobs(windows), _Reader(reference).logprobs(windows), strict=True)
    with progress_bar("Comparing", sum(len(window) - 1 for window in windows)) as advance:
        for (ours, targets), (theirs, _) in steps:
            true = np.arange(len(targets)), targets
            divergences = (np.exp(theirs) * (theirs - ours)).sum(axis=1, dtype=float)
            rows.append(np.stack([ours[true], theirs[true], divergences, ours.argmax(axis=1) == theirs.argmax(axis=1)]))
            advance(len(targets))
    logprobs, exact, divergences, agreements = np.concatenate(rows, axis=1)
    return Quality(
        num_tokens=len(exact),
        perplexity=math.exp(min(700, -logprobs.mean())),
        reference_perplexity=math.exp(min(700, -exact.mean())),
        kl_divergence=max(0.0, float(divergences.mean())),
        top1_agreement=float(agreements.mean()),
        drift=math.sqrt(np.square(logprobs - exact).mean()),
    )


class _Reader:
    def __init__(self, model: Model) -> None:
        model.task.require("generate")
        if model.options.distributed_executor_backend == "ray" and not model.options.num_threads:
            raise OptionError(
                "Two models would each reserve all of Ray's CPUs. Set --num-threads to half a rank's share."
            )
        engine = load_engine(model)
        self._model, self._backend = model, engine.backend
        self._num_blocks = [pool.num_blocks for pool in engine.scheduler.cache.budget.pools]

    def logprobs(self, windows: Sequence[list[int]]) -> Iterator[tuple[Floats, list[int]]]:
        """Some rows at a time, with the tokens that follow them."""
        self._model.check_token_ids(windows)
        num_earlier_ids = self._model.program.num_earlier_ids
        for window in windows:
            # A windowed group may have fewer blocks than the text, and then uses each again once it is out of sight.
            tables = [[index % size for index in range(count_blocks(len(window)))] for size in self._num_blocks]
            frequencies = self._model.rotary.for_prompt(len(window))[0]
            for start in range(0, len(window) - 1, STEP_TOKENS):
                targets = window[start + 1 : start + 1 + STEP_TOKENS]
                chunk = Chunk(window[start : start + len(targets)], start, tables, len(window), frequencies)
                chunk.earlier_ids = window[max(0, start - num_earlier_ids) : start]
                logits = read_outputs(self._backend, [chunk], range(len(targets)))
                if not np.isfinite(logits).all():
                    raise ModelError(
                        f"{self._model.options.model} gives logits that are not finite. Download it again."
                    )
                logits -= logits.max(axis=1, keepdims=True)
                logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
                yield logits, targets
