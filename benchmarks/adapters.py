"""What adapters cost, on Qwen2.5-0.5B's shape at int4, with float32 adapters of rank 16 on all seven projections.

python benchmarks/adapters.py
"""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
from models import MODELS, checkpoint_of
from peers import Work
from random_adapters import write_adapters

from headrace import LLM, LoRARequest, SamplingParams

NUM_ROUNDS, NUM_ADAPTERS = 9, 100
WORK = Work(16, 8, 24)


def seconds(llm: LLM, adapters: list[LoRARequest] | None, work: Work = WORK) -> float:
    params = SamplingParams(temperature=0, max_tokens=1 + work.num_steps, ignore_eos=True)
    started = time.perf_counter()
    llm.generate(work.prompts, params, lora_request=adapters, use_tqdm=False)
    return time.perf_counter() - started


def main() -> None:
    base = checkpoint_of(MODELS[0])
    options = {
        "load_format": "dummy",
        "quantization": "int4",
        "enable_prefix_caching": False,
        "speculative_config": {"method": "none"},
    }
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(base, Path(folder), NUM_ADAPTERS)
        plain, adapted = LLM(base, **options), LLM(base, enable_lora=True, **options)
        cases = {
            "16 streams over 8 adapters": (adapted, adapters[:8] * 2),
            "the same with lora_dtype=float32": (
                LLM(base, enable_lora=True, lora_dtype="float32", **options),
                adapters[:8] * 2,
            ),
            "16 streams of the base, with enable_lora": (adapted, None),
        }
        _, *rounds = ([seconds(*case) for case in [(plain, None), *cases.values()]] for _ in range(1 + NUM_ROUNDS))
        for index, name in enumerate(cases, 1):
            shares = sorted(times[0] / times[index] for times in rounds)
            print(f"{name}: {statistics.median(shares):.0%} of the speed, from {shares[0]:.0%} to {shares[-1]:.0%}")
        del plain, adapted, cases

        llm, sizes = LLM(base, enable_lora=True, max_loras=4, **options), []
        for _ in range(2):
            for first in range(0, NUM_ADAPTERS, 10):
                last = seconds(llm, adapters[first : first + 10], Work(10, 1, 1))
                sizes.append(psutil.Process().memory_info().rss / 1e6)
        print(f"{llm.stats()['num_adapter_loads']} loads into 4 slots, {100 * last:.0f} ms each with its steps")
        print("MB in use after each ten:", *(f"{size:.0f}" for size in sizes))


if __name__ == "__main__":
    main()
