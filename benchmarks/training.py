"""The memory that each level of sleep frees, and the seconds that waking and an update take.

It also checks that after an update, tokens and logprobs equal those of a fresh engine on the new weights.

python benchmarks/training.py [MODEL]
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (with which safetensors reads bfloat16)
import numpy as np
import psutil
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from headrace import LLM, SamplingParams

NUM_ROUNDS = 3
NUM_CACHED_TOKENS = 4096
SETTINGS: list[dict[str, Any]] = [{}, {"quantization": "int8"}, {"quantization": "int4"}, {"tensor_parallel_size": 2}]
PROMPT = "The channel that brings water to a wheel"
PARAMS = [SamplingParams(temperature=0, max_tokens=16), SamplingParams(seed=1, max_tokens=16, logprobs=5)]


def megabytes() -> int:
    """Resident in this process and its ranks."""
    return sum(one.memory_info().rss for one in [psutil.Process(), *psutil.Process().children(recursive=True)]) // 10**6


def seconds(action: Callable[[], object], before: Callable[[], object] = lambda: None) -> str:
    times = []
    for _ in range(NUM_ROUNDS):
        before()
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return f"{statistics.median(times):.2f} s"


def outputs(llm: LLM) -> object:
    return [result.outputs for result in llm.generate([PROMPT] * len(PARAMS), PARAMS, use_tqdm=False)]


def write_trained(original: Path, folder: Path) -> None:
    """Every weight moves by about a hundredth of itself."""
    shutil.copytree(original, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    rng = np.random.default_rng(0)
    for file in original.glob("*.safetensors"):
        tensors = load_file(file)
        for name, values in tensors.items():
            tensors[name] = (values * (1 + rng.standard_normal(values.shape, np.float32) / 100)).astype(values.dtype)
        save_file(tensors, folder / file.name)


def measure(original: Path, trained: Path, options: dict[str, Any]) -> None:
    with LLM(original, weight_cache_gb=0, **options) as llm:
        before = outputs(llm)
        prompts = [[first] * 256 for first in range(NUM_CACHED_TOKENS // 256)]
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        sizes = []
        for level in (0, 1, 2):
            llm.sleep(level)
            sizes.append(megabytes())
        llm.wake_up()
        print(f"{options or 'As stored'}: {sizes[0]} MB awake, {sizes[1]} at level 1, {sizes[2]} at level 2")
        print(f"  waking from level 1: {seconds(llm.wake_up, lambda: llm.sleep(1))}")
        print(f"  waking from level 2: {seconds(llm.wake_up, lambda: llm.sleep(2))}")
        arrays = {name: values for file in trained.glob("*.safetensors") for name, values in load_file(file).items()}
        print(f"  an update from arrays: {seconds(lambda: llm.update_weights(arrays))}")
        after = outputs(llm)
    with LLM(trained, weight_cache_gb=0, **options) as fresh:
        print(
            f"  equal to a fresh engine: {after == outputs(fresh)}; differs from before: {after != before}", flush=True
        )


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
    original = Path(
        name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    )
    with tempfile.TemporaryDirectory() as folder:
        write_trained(original, Path(folder))
        for options in SETTINGS:
            measure(original, Path(folder), options)


if __name__ == "__main__":
    main()
