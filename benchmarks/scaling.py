"""Time and memory at ten times the usual prompt, output, queue and batch file.

    python benchmarks/scaling.py

Each run is a new process. Time is its processor time and memory its peak, both less those of a job of size one. The
"stub" model is one narrow layer with SmolLM2's vocabulary, so that nothing but attention hides the engine's own costs.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STUB = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 131072}
_STUB |= {"num_attention_heads": 1, "num_key_value_heads": 1}
OPTIONS = {
    "real": {"quantization": "int8"},
    "stub": {"quantization": "int8", "load_format": "dummy", "hf_overrides": json.dumps(_STUB)},
}
JOBS = [
    ("real", "prompt", 800),
    ("real", "output", 800),
    ("stub", "output", 4000),
    ("stub", "queue", 2000),
    ("stub", "batch file", 2000),
]


def words(count: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(["water", "wheel", "river", "mill", "stone", "grain"], k=count))


def work(model: str, job: str, size: int) -> None:
    """Prints the cache's bytes for the longest sequence."""
    from headrace import LLM, SamplingParams

    options = {"speculative_config": {"method": "none"}, **OPTIONS[model]}
    llm = LLM(MODEL, num_threads=1, enable_prefix_caching=False, enable_head_screening=False, **options)
    prompts = [words(8, seed) for seed in range(size)] if job == "queue" else words(size if job == "prompt" else 1, 0)
    max_tokens = {"prompt": 1, "output": size, "queue": 4}[job]
    params = SamplingParams(
        max_tokens=max_tokens, ignore_eos=True, seed=0, prompt_logprobs=0 if job == "prompt" else None
    )
    result = llm.generate(prompts, params, use_tqdm=False)[0]
    print(llm.stats()["kv_cache_bytes_per_token"] * (len(result.prompt_token_ids) + max_tokens))


def command(model: str, job: str, size: int, folder: Path) -> list[str]:
    if job != "batch file":
        return [sys.executable, __file__, "--work", model, job, str(size)]
    (source := folder / "prompts.txt").write_text("".join(words(8, seed) + "\n" for seed in range(size)))
    flags = [f"--{name}={value}" for name, value in OPTIONS[model].items()]
    files = ["-i", str(source), "-o", str(folder / "results.jsonl")]
    flags += ["--max-tokens=4", "--num-threads=1", "--no-enable-prefix-caching", "--speculative-config.method=none"]
    return [sys.executable, "-m", "headrace", "run-batch", MODEL, *files, *flags]


def measure(model: str, job: str, size: int) -> tuple[float, float, float]:
    """Seconds, with those of child processes; MB at the peak of the largest process; MB of cache."""
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command(model, job, size, Path(folder)), text=True, **pipes)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    cache = 0 if job == "batch file" else int(output.split()[-1])
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, cache / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    if given := parser.parse_args().work:
        return work(given[0], given[1], int(given[2]))
    measure("real", "prompt", 1)  # fills the packed-weight cache
    print("| Model | Job | Size | Seconds | Memory, MB | Of which KV cache |\n|---|---|---|---|---|---|")
    for model, job, size in JOBS:
        least = measure(model, job, 1)
        usual, large = (
            [value - base for value, base in zip(measure(model, job, count), least, strict=True)]
            for count in (size, 10 * size)
        )
        print(
            f"| {model} | {job} | {size:,} to {10 * size:,} | {usual[0]:.1f} to {large[0]:.1f} "
            f"({large[0] / usual[0]:.1f}×) | {usual[1]:.0f} to {large[1]:.0f} | {usual[2]:.0f} to {large[2]:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
