"""Ranks of one thread against one process, on Qwen2.5-0.5B's shape in Q4_0. The engines take turns.

python benchmarks/parallel.py
"""

import statistics

from models import MODELS, gguf_of
from peers import Work, time_headrace

from headrace import LLM

NUM_ROUNDS = 9
PREFILL, ONE, SIXTEEN = Work(1, 512, 0), Work(1, 8, 48), Work(16, 8, 16)
# A split, the threads of the process that it is compared with, and the work.
CASES = [
    ("tensor_parallel_size", 2, [PREFILL, ONE, SIXTEEN]),
    ("context_parallel_size", 2, [PREFILL]),
    ("pipeline_parallel_size", 1, [SIXTEEN]),
]


def main() -> None:
    path, common = gguf_of(MODELS[0], "Q4_0"), {"enable_prefix_caching": False, "kv_cache_tokens": 4096}
    for option, num_threads, works in CASES:
        with (
            LLM(path, num_threads=num_threads, **common) as whole,
            LLM(path, num_threads=1, **{option: 2}, **common) as split,
        ):
            share = max(split.stats()["weight_bytes_by_rank"]) / whole.stats()["weight_bytes"]
            print(f"{option}=2 against {num_threads} thread(s); the larger rank has {share:.0%} of the weights")
            for work in works:
                part = bool(work.num_steps)
                rounds = [[time_headrace(llm, work)[part] for llm in (whole, split)] for _ in range(1 + NUM_ROUNDS)]
                ratios = sorted(theirs / ours for theirs, ours in rounds[1:])
                print(
                    f"  {work.rows[part]}: {statistics.median(ratios):.2f}×, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
                )


if __name__ == "__main__":
    main()
