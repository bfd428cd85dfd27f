"""Peak memory beyond the weights and cache, and the share of a one-stream decode step that is spent in Python.

python benchmarks/overheads.py MODEL [int4|int8]
"""

import resource
import sys
import time
from typing import Any

from headrace import LLM, SamplingParams


class Timed:
    """Stands in for the native executor, and adds up the time inside it."""

    def __init__(self, executor: Any) -> None:
        self.executor = executor
        self.seconds = 0.0

    def __getattr__(self, name: str) -> Any:
        def call(argument: Any) -> Any:
            started = time.perf_counter()
            result = getattr(self.executor, name)(argument)
            self.seconds += time.perf_counter() - started
            return result

        return call


def main() -> None:
    llm = LLM(
        sys.argv[1], quantization=sys.argv[2] if len(sys.argv) > 2 else None, speculative_config={"method": "none"}
    )
    prompts = [list(range(first, first + 512)) for first in range(4)]
    llm.generate(prompts, SamplingParams(max_tokens=16, ignore_eos=True, prompt_logprobs=0), use_tqdm=False)
    stats = llm.stats()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cache = (stats["num_prompt_tokens"] + stats["num_generated_tokens"]) * stats["kv_cache_bytes_per_token"]
    rest = peak - stats["weight_bytes"] - cache
    print(f"peak {peak / 1e6:.0f} MB: weights, {cache / 1e6:.0f} MB of cache, and {rest / 1e6:.0f} MB more")

    engine = llm._engine.client.core
    timed = engine.backend._executor = Timed(engine.backend._executor)
    started = time.perf_counter()
    llm.generate([1], SamplingParams(temperature=0, max_tokens=256, ignore_eos=True), use_tqdm=False)
    total = time.perf_counter() - started
    print(f"Python {1 - timed.seconds / total:.1%} of a {1000 * total / 256:.1f} ms step")


if __name__ == "__main__":
    main()
