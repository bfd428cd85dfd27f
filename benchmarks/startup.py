"""Seconds from the start of a process to its first token, on Qwen2.5-0.5B's shape in Q4_0, with the file cached.

python benchmarks/startup.py
"""

import statistics
import subprocess
import sys
import time

from models import MODELS, gguf_of

NUM_ROUNDS = 15
PROMPT = "The channel that brings water to a wheel"
SCRIPTS = {
    "Headrace": "from headrace import LLM, SamplingParams; llm = LLM(path); "
    "llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)",
    "llama-cpp-python": "import os; from llama_cpp import Llama; cores = len(os.sched_getaffinity(0)); "
    "llm = Llama(path, verbose=False, n_threads=cores, n_threads_batch=cores); "
    "llm(prompt, temperature=0, max_tokens=1)",
}


def seconds(script: str, path: str) -> float:
    command = [sys.executable, "-c", f"path, prompt = {path!r}, {PROMPT!r}; {script}; print(flush=True)"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.readline():
            raise RuntimeError(f"This has failed: {script}")
        return time.perf_counter() - started


def main() -> None:
    path = str(gguf_of(MODELS[0], "Q4_0"))
    rounds = [[seconds(script, path) for script in SCRIPTS.values()] for _ in range(NUM_ROUNDS)]
    for name, times in zip(SCRIPTS, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s")
    print(f"ratio {statistics.median(ours / theirs for ours, theirs in rounds):.2f}")


if __name__ == "__main__":
    main()
