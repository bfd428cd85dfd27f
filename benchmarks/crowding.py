"""One stream's decoding on Qwen2.5-0.5B's shape in Q4_0: its barriers, and what neighbours and sampling cost it.

python benchmarks/crowding.py
"""

import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from models import MODELS, gguf_of

from headrace import LLM, SamplingParams
from headrace.cli.profile import profile
from headrace.core.options import EngineOptions
from headrace.core.request import Request
from headrace.core.topology import processor_name
from headrace.engine.build import load_engine
from headrace.loading.model import Model
from headrace.tools.peaks import Peaks

NUM_ROUNDS, NUM_STEPS = 9, 40
PROMPT = random.Random(0).choices(range(40000), k=64)
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "seed": 1}
PLAIN = {"num_threads": 2, "speculative_config": {"method": "none"}}

# It computes for argv[1] seconds and sleeps for argv[2], and at the end prints its share of a core.
NEIGHBOUR = """
import select, sys, time
print(flush=True)
started, used = time.monotonic(), time.process_time()
while not select.select([sys.stdin], [], [], float(sys.argv[2]))[0]:
    end = time.process_time() + float(sys.argv[1])
    while time.process_time() < end:
        pass
print((time.process_time() - used) / (time.monotonic() - started))
"""


def seconds(llm: LLM, **settings: float) -> float:
    params = SamplingParams(**{"temperature": 0} | settings, max_tokens=NUM_STEPS, ignore_eos=True)
    times = [time.perf_counter() for _ in llm.stream(PROMPT, params)]
    return times[-1] - times[0]


@contextmanager
def neighbour(cpus: set[int], pause: float, shares: list[float]) -> Iterator[None]:
    command = [sys.executable, "-c", NEIGHBOUR, "0.005", str(pause)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        os.sched_setaffinity(process.pid, cpus)
        process.stdout.readline()
        yield
        shares.append(float(process.communicate("\n")[0]))


def ratio(plain: LLM, other: Callable[[], float]) -> str:
    ratios = [seconds(plain) / other() for _ in range(NUM_ROUNDS)]
    return f"{statistics.median(ratios):.0%} of the speed"


def report_neighbour(name: str, llm: LLM, cpus: list[set[int]], pause: float = 0) -> None:
    """The rounds take turns among `cpus`, so that each of our threads meets the neighbour."""
    shares: list[float] = []

    def beside() -> float:
        with neighbour(cpus[len(shares) % len(cpus)], pause, shares):
            return seconds(llm)

    print(f"{name}: {ratio(llm, beside)}, while it gets {statistics.median(shares):.0%} of a core", flush=True)


def report_barriers(path: Path) -> None:
    engine = load_engine(Model(EngineOptions.from_keywords({"model": path, **PLAIN})), show_progress=False)
    for id, length in enumerate((64, 1024)):
        request = Request(id=id, prompt_token_ids=PROMPT * (length // len(PROMPT)), max_tokens=1)
        steps = profile(engine, Peaks(1, {"float": 1, "8-bit": 1, "4-bit": 1}), [request], 8)
        print(f"barriers for a token after {length}: {steps['all']['barriers']:.0f}", flush=True)


def main() -> None:
    path, two = gguf_of(MODELS[0], "Q4_0"), sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, two)
    print(f"Two threads of {processor_name()}")
    report_barriers(path)
    llm, unscreened = LLM(path, **PLAIN), LLM(path, enable_head_screening=False, **PLAIN)
    report_neighbour("beside a busy process that is held to one core", llm, [{cpu} for cpu in two])
    report_neighbour("beside one that works 5 ms and sleeps 5 ms there", llm, [{cpu} for cpu in two], 0.005)
    report_neighbour("beside a busy process that may use either core", llm, [set(two)])
    print("without head screening:", ratio(llm, lambda: seconds(unscreened)))
    print("top-p and penalties, against that:", ratio(unscreened, lambda: seconds(unscreened, **SAMPLED)))
    for factor in (4, 32):
        with LLM(path, **PLAIN | {"num_threads": 2 * factor}) as crowded:
            print(f"{factor} threads to a core:", ratio(llm, lambda: seconds(crowded)), flush=True)


if __name__ == "__main__":
    main()
