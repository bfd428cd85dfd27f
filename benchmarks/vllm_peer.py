"""Times a CPU build of vLLM for peers.py, which writes a line of JSON for each run."""

import itertools
import json
import os
import sys
import time


def main(checkpoint: str, num_threads: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    cores = sorted(os.sched_getaffinity(0))[: int(num_threads)]
    os.environ |= {
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    from vllm import LLM, SamplingParams

    options = {"enable_prefix_caching": False, "skip_tokenizer_init": True, "kv_cache_memory_bytes": 1 << 30}
    # Its fast products need bfloat16 on most processors.
    engine = LLM(checkpoint, dtype="bfloat16", max_model_len=8192, **options).llm_engine
    names = map(str, itertools.count())
    for line in sys.stdin:
        prompts, num_steps = json.loads(line)
        params = SamplingParams(temperature=0, max_tokens=1 + num_steps, ignore_eos=True, detokenize=False)
        started, begun = time.perf_counter(), set()
        for prompt in prompts:
            engine.add_request(next(names), {"prompt_token_ids": prompt}, params)
        while len(begun) < len(prompts):
            begun |= {output.request_id for output in engine.step()}
        prefilled = time.perf_counter()
        while engine.has_unfinished_requests():
            engine.step()
        print(json.dumps([prefilled - started, time.perf_counter() - prefilled]), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
