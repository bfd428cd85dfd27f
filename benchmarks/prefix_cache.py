"""Times a long prompt's first token in one process, and then in a new one that finds the prompt on disk.

python benchmarks/prefix_cache.py [--tokens 10000] [--layers N] [--folder DIR]

The weights are random, and int8. Between the two runs the files are dropped from the system's page cache, so the
second one reads the disk itself. It fails unless that is 20 times as quick, and gives the same tokens and logprobs.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from models import SHAPES

from headrace import LLM, SamplingParams

MIN_SPEED_UP = 20
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen2.5-0.5B": SHAPES["Qwen2.5-0.5B"],
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "tie_word_embeddings": True,
    },
}


class Run(NamedTuple):
    seconds: float
    num_cached_tokens: int
    logprobs: list[dict[int, float]]


def run(model: Path, folder: Path, num_tokens: int) -> Run:
    prompt = random.Random(0).choices(range(100, 40_000), k=num_tokens)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=5, ignore_eos=True, detokenize=False)
    options = {"load_format": "dummy", "quantization": "int8", "speculative_config": {"method": "none"}}
    with LLM(model, prefix_cache_dir=folder, **options) as llm:
        started = time.perf_counter()
        steps = [(time.perf_counter() - started, step) for step in llm.stream(prompt, params)]
        logprobs = [{token: one.logprob for token, one in top.items()} for _, step in steps for top in step.logprobs]
        return Run(steps[0][0], llm.stats()["num_disk_cached_tokens"], logprobs)


def run_in_new_process(model: Path, folder: Path, num_tokens: int) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, model, folder, num_tokens).result()


def drop_from_page_cache(folder: Path) -> int:
    """Returns the files' size."""
    paths = list(folder.rglob("*.prefix"))
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in paths)


def compare(name: str, config: dict[str, Any], num_tokens: int, parent: Path | None) -> bool:
    with tempfile.TemporaryDirectory(dir=parent) as temporary:
        model, folder = Path(temporary), Path(temporary) / "prefixes"
        (model / "config.json").write_text(json.dumps(config))
        cold = run_in_new_process(model, folder, num_tokens)
        num_bytes = drop_from_page_cache(folder)
        warm = run_in_new_process(model, folder, num_tokens)
    speed_up, is_equal = cold.seconds / warm.seconds, cold.logprobs == warm.logprobs
    print(
        f"{name}: {cold.seconds:.2f} s cold, {warm.seconds:.3f} s after a restart, {speed_up:.0f} times as quick. "
        f"{warm.num_cached_tokens} of {num_tokens} tokens came from {num_bytes / 1e6:.0f} MB on disk. "
        f"The logprobs of {len(cold.logprobs)} tokens {'are equal' if is_equal else 'DIFFER'}.",
        flush=True,
    )
    return is_equal and speed_up >= MIN_SPEED_UP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10_000)
    parser.add_argument("--layers", type=int, help="fewer than the shapes have, for a quick try")
    parser.add_argument("--folder", type=Path, help="on the disk to measure, if the temporary folder is not")
    arguments = parser.parse_args()
    os.environ.setdefault("HEADRACE_LOG_LEVEL", "WARNING")
    layers = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    passed = [compare(name, config | layers, arguments.tokens, arguments.folder) for name, config in CONFIGS.items()]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
