"""The scheduler's time for a step, by the number of requests that run and that wait. No model runs.

python benchmarks/scheduling.py
"""

import random
import time

from headrace.core.batch import BLOCK_TOKENS, Sample
from headrace.core.cache_groups import FULL_ATTENTION, CacheLayout
from headrace.core.request import Request
from headrace.scheduler.cache.manager import CacheManager
from headrace.scheduler.cost import Estimate, StepCost
from headrace.scheduler.policy import StepLimits
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import TokenSequence

NUM_STEPS = 1000
NUM_BLOCKS = 20_000


def microseconds(num_running: int, num_queued: int) -> float:
    """A request that ends is replaced, so that the queue keeps its length."""
    layout = CacheLayout(
        sizes={FULL_ATTENTION: NUM_BLOCKS},
        block_bytes={FULL_ATTENTION: 1},
        budget_bytes=NUM_BLOCKS,
        max_rows=512,
        num_tokens=NUM_BLOCKS * BLOCK_TOKENS,
        max_length=NUM_BLOCKS * BLOCK_TOKENS,
    )
    limits = StepLimits(max_rows=layout.max_rows, max_num_seqs=num_running, max_seconds=0.25)
    cost = StepCost(Estimate(layer_seconds=float, head_seconds=float))
    scheduler = Scheduler(CacheManager(layout, prefix_caching=True), limits, cost, max_model_len=4096)
    rng, total, next_id = random.Random(0), 0.0, 0
    for _ in range(NUM_STEPS):
        while len(scheduler.sequences) < num_running + num_queued:
            prompt = rng.choices(range(50_000), k=64)
            next_id += 1
            request = Request(id=next_id, prompt_token_ids=prompt, max_tokens=rng.randint(50, 150))
            scheduler.add(TokenSequence(request, scheduler.max_length))
        started = time.perf_counter()
        scheduler.update([Sample(1, 0.0, 0, [])] * len(scheduler.schedule().readouts))
        total += time.perf_counter() - started
    return 1e6 * total / NUM_STEPS


def main() -> None:
    queues = (100, 1000, 10_000)
    print(f"| Running | {' | '.join(f'{count:,} queued' for count in queues)} |\n|---|---|---|---|")
    for num_running in (16, 64, 256):
        times = (min(microseconds(num_running, count) for _ in range(3)) for count in queues)
        print(f"| {num_running} | {' | '.join(f'{one:.0f} µs' for one in times)} |", flush=True)


if __name__ == "__main__":
    main()
