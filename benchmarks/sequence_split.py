"""The cache split along the sequence, with Qwen2.5-0.5B's attention, dummy weights, and ranks of one thread.

python benchmarks/sequence_split.py

First 14 query and 2 KV heads on 4 and 8 ranks: whether the bits are one process's, and each rank's cache, as it is
counted and as the rank's memory grows when a prompt fills it. Then the speed of one KV head's two ranks, which two
cores can run.
"""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from headrace import LLM, SamplingParams

NUM_ROUNDS, NUM_STEPS = 5, 64
MEMORY_TOKENS, SPEED_TOKENS = 4096, 8192
# The MLPs and the vocabulary are small, so that attention is most of the work.
SHAPE = {
    "model_type": "qwen2",
    "hidden_size": 128,
    "intermediate_size": 128,
    "vocab_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1 << 20,
}
ONE_KV_HEAD = {"num_attention_heads": 7, "num_key_value_heads": 1, "num_hidden_layers": 2}
PARAMS = SamplingParams(seed=0, logprobs=2, max_tokens=1 + NUM_STEPS, ignore_eos=True, detokenize=False)


def load(folder: str, num_tokens: int, tensor_size: int, sequence_size: int, **options: Any) -> LLM:
    return LLM(
        folder,
        load_format="dummy",
        num_threads=1,
        kv_cache_tokens=num_tokens,
        enable_prefix_caching=False,
        speculative_config={"method": "none"},
        tensor_parallel_size=tensor_size,
        decode_context_parallel_size=sequence_size,
        **options,
    )


def private_bytes() -> list[int]:
    """Of each rank. The memory in which they meet is left out."""
    return [(memory := rank.memory_info()).rss - memory.shared for rank in psutil.Process().children()]


def prompt_that_fills(num_tokens: int) -> list[int]:
    return random.Random(0).choices(range(1024), k=num_tokens - 1 - NUM_STEPS)


def show_memory(folder: str, num_tokens: int) -> None:
    prompt = prompt_that_fills(num_tokens)
    with load(folder, num_tokens, 1, 1) as whole:
        expected = whole.generate([prompt], PARAMS, use_tqdm=False)[0].outputs
        print(f"One process: {whole.stats()['kv_cache_bytes_by_rank'][0] / 1e6:.1f} MB of cache")
    for tensor_size, sequence_size in ((4, 1), (4, 2), (8, 4)):
        with load(folder, num_tokens, tensor_size, sequence_size) as llm:
            llm.generate([[1] * 512], SamplingParams(max_tokens=1, detokenize=False), use_tqdm=False)
            llm.generate([prompt[:1]], PARAMS, use_tqdm=False)
            before = private_bytes()
            is_same = llm.generate([prompt], PARAMS, use_tqdm=False)[0].outputs == expected
            growth = max(after - earlier for after, earlier in zip(private_bytes(), before, strict=True))
            print(
                f"-tp {tensor_size} -dcp {sequence_size}: {'the same' if is_same else 'OTHER'} bits, "
                f"{max(llm.stats()['kv_cache_bytes_by_rank']) / 1e6:.1f} MB of cache on each rank, "
                f"which grew by up to {growth / 1e6:.1f} MB after the first 512 tokens",
                flush=True,
            )


def seconds(llm: LLM, prompt: list[int]) -> tuple[float, float]:
    """Of prefill and of decode."""
    started = time.perf_counter()
    times = [time.perf_counter() for _ in llm.stream(prompt, PARAMS)]
    return times[0] - started, times[-1] - times[0]


def show_speed(folder: str, num_tokens: int) -> None:
    prompt = prompt_that_fills(num_tokens)
    copied, split = (load(folder, num_tokens, 2, size, hf_overrides=ONE_KV_HEAD) for size in (1, 2))
    with copied, split:
        _, *rounds = ((seconds(copied, prompt), seconds(split, prompt)) for _ in range(1 + NUM_ROUNDS))
    for part, name in enumerate(("prefill", "decode")):
        ratios = sorted(theirs[part] / ours[part] for theirs, ours in rounds)
        spread = f"{statistics.median(ratios):.2f}×, from {ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"-tp 2 -dcp 2 against -tp 2, {name}: {spread}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPE))
        show_memory(folder, MEMORY_TOKENS)
        show_speed(folder, SPEED_TOKENS)


if __name__ == "__main__":
    main()
