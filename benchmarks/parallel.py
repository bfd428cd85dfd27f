"""Two ranks of one thread against one process, on Qwen2.5-0.5B's shape in Q4_0. The engines take turns.

python benchmarks/parallel.py
"""

import statistics

from models import MODELS, gguf_of
from peers import Work, time_headrace

from headrace import LLM

NUM_ROUNDS = 11
PREFILL, ONE, SIXTEEN = Work(1, 512, 0), Work(1, 8, 48), Work(16, 8, 16)
# A split's work, and the threads of each process that it is compared with.
CASES = {
    "tensor_parallel_size": ([PREFILL, ONE, SIXTEEN], [2]),
    "context_parallel_size": ([PREFILL], [2]),
    "pipeline_parallel_size": ([SIXTEEN], [1, 2]),
}


def main() -> None:
    path, common = gguf_of(MODELS[0], "Q4_0"), {"enable_prefix_caching": False, "kv_cache_tokens": 4096}
    common |= {"speculative_config": {"method": "none"}}
    wholes = {count: LLM(path, num_threads=count, **common) for count in (1, 2)}
    for option, (works, counts) in CASES.items():
        with LLM(path, num_threads=1, **{option: 2}, **common) as split:
            share = max(split.stats()["weight_bytes_by_rank"]) / wholes[1].stats()["weight_bytes"]
            print(f"{option}=2: the larger rank has {share:.0%} of the weights")
            for work in works:
                part, engines = bool(work.num_steps), [split, *map(wholes.get, counts)]
                _, *rounds = ([time_headrace(llm, work)[part] for llm in engines] for _ in range(1 + NUM_ROUNDS))
                for index, count in enumerate(counts, 1):
                    ratios = sorted(times[index] / times[0] for times in rounds)
                    spread = f"{statistics.median(ratios):.2f}×, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
                    print(f"  {work.rows[part]}, against {count} thread{'s' * (count > 1)}: {spread}", flush=True)


if __name__ == "__main__":
    main()
