"""What sampling, surplus threads and a busy neighbour cost one stream's decoding, on Qwen2.5-0.5B's shape in Q4_0.

python benchmarks/crowding.py
"""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from models import MODELS, gguf_of

from headrace import LLM, SamplingParams

NUM_ROUNDS, NUM_STEPS = 9, 24
PROMPT = random.Random(0).choices(range(40000), k=64)
NO_DRAFTS = {"speculative_config": {"method": "none"}}
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "seed": 1}


def seconds(llm: LLM, **settings: float) -> float:
    params = SamplingParams(**{"temperature": 0} | settings, max_tokens=NUM_STEPS, ignore_eos=True)
    times = [time.perf_counter() for _ in llm.stream(PROMPT, params)]
    return times[-1] - times[0]


def beside_a_busy_process(llm: LLM) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return seconds(llm)
        finally:
            neighbour.kill()


def report(name: str, plain: LLM, other: Callable[[], float]) -> None:
    ratios = [seconds(plain) / other() for _ in range(NUM_ROUNDS)]
    print(f"{name}: {statistics.median(ratios):.0%} of the speed", flush=True)


def main() -> None:
    path = gguf_of(MODELS[0], "Q4_0")
    llm, unscreened = LLM(path, **NO_DRAFTS), LLM(path, enable_head_screening=False, **NO_DRAFTS)
    report("without head screening", llm, lambda: seconds(unscreened))
    report("top-p and penalties, against that", unscreened, lambda: seconds(unscreened, **SAMPLED))
    report("beside a busy process", llm, lambda: beside_a_busy_process(llm))
    for factor in (4, 32):
        with LLM(path, num_threads=factor * llm.stats()["num_threads"], **NO_DRAFTS) as crowded:
            report(f"{factor} threads to a core", llm, lambda: seconds(crowded))


if __name__ == "__main__":
    main()
