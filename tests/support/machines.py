"""A made-up machine with a clock of its own, for the scheduler's decisions that depend on time."""

import math
import random
from collections import defaultdict

from headrace.core.batch import Sample
from headrace.core.request import Request
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.cost import Estimate, KeyCost, StepCost
from headrace.scheduler.policy import StepLimits
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import TokenSequence
from support.scheduling import make_layout

# It is unlike every machine below, so they pass only if it is corrected.
ESTIMATE = Estimate(
    layer_seconds=lambda num_rows: math.hypot(0.01, 0.002 * num_rows),
    head_seconds=lambda num_readouts: 0.003,
    keys=(KeyCost(math.inf, 4e-7, 1e-7),),
)


def small_model(num_rows):
    """Qwen2.5-0.5B at 4 bits, on two AVX-512 cores."""
    return 0.007 + 0.0009 * num_rows


class Machine:
    """A request's output is the entry of `texts` for its seed, by position, or else zeros."""

    def __init__(
        self, layers=small_model, key_seconds=4.5e-7, *, estimate=ESTIMATE, num_blocks=4000, num_states=0, **limits
    ):
        self.now, self.steps, self.texts = 0.0, [], {}
        self.times = defaultdict(list)  # of each request's tokens
        self._layers, self._key_seconds, self._random = layers, key_seconds, random.Random(0)
        self.cost = StepCost(estimate, clock=lambda: self.now)
        cache = CacheManager(make_layout(num_blocks, 512, num_states), prefix_caching=True)
        limits = StepLimits(**{"max_rows": 512, "max_num_seqs": 256, "max_seconds": 0.25} | limits)
        self.scheduler = Scheduler(cache, limits, self.cost, max_model_len=1 << 20)

    def add(self, request_id, prompt, max_tokens=1, caller=None, **settings):
        """A number for `prompt` is the length of one that shares nothing with another."""
        prompt = [1000 + request_id] * prompt if isinstance(prompt, int) else prompt
        request = Request(id=request_id, prompt_token_ids=prompt, max_tokens=max_tokens, **settings)
        sequence = TokenSequence(request, self.scheduler.max_length)
        sequence.caller = request_id if caller is None else caller
        self.scheduler.add(sequence)

    def step(self):
        batch = self.scheduler.schedule()
        spans = [(chunk.start, len(chunk.token_ids)) for chunk in batch.chunks]
        num_keys = sum(num_rows * (start + num_rows / 2) for start, num_rows in spans)
        num_rows = sum(num_rows for _, num_rows in spans)
        seconds = (self._layers(num_rows) + self._key_seconds * num_keys) * self._random.uniform(0.9, 1.1)
        self.now += seconds
        self.steps.append((num_rows, seconds))
        tokens = [self.texts.get(one.sampling.seed, {}).get(one.position, 0) for one in batch.readouts]
        for update in self.scheduler.update([Sample(token, 0.0, 0, []) for token in tokens]):
            self.times[update.request_id].append(self.now)

    def finish(self, *request_ids):
        """Steps until those have ended, or else all. It returns how long that took."""
        started, unfinished = self.now, self.scheduler.sequences.keys()
        while unfinished & request_ids if request_ids else unfinished:
            self.step()
        return self.now - started
