"""For each GGUF type: the size in memory, the speed of loading, and speeds against llama.cpp on the same file.

python benchmarks/gguf_types.py [TYPE ...] [--prefill 512] [--rounds 3]

Each file has Qwen3-0.6B's shape, whose widths are whole blocks, and random matrices that are all of the one type.
Loading is the whole of starting an engine on one thread, with the file in the page cache, in the best round.
"""

import argparse
import math
import tempfile
import time
from functools import partial
from pathlib import Path

import peers
from compare import alternate
from models import gguf_of_blocks
from peers import Work

from headrace import LLM
from headrace.core.topology import processor_name
from headrace.weights.gguf.container import read_contents

SHAPE = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}


def loading(path: Path, num_rounds: int) -> list[str]:
    num_weights = sum(math.prod(tensor.shape) for tensor in read_contents([path]).tensors.values())
    seconds = []
    for _ in range(num_rounds):
        started = time.perf_counter()
        with LLM(path, num_threads=1, weight_cache_gb=0) as llm:
            seconds.append(time.perf_counter() - started)
            num_bytes = llm.stats()["weight_bytes"]
    return [f"{num_bytes / path.stat().st_size:.2f}×", f"{num_weights / min(seconds) / 1e6:.0f}"]


def speeds(path: Path, works: list[Work], num_rounds: int, num_threads: int | None) -> list[str]:
    with LLM(path, num_threads=num_threads, enable_prefix_caching=False, speculative_config={"method": "none"}) as llm:
        engines = {
            "Headrace": partial(peers.headrace, llm),
            "llama.cpp": partial(peers.llama_cpp, path, llm.stats()["num_threads"]),
        }
        rows = [row for work in works for row in alternate(engines, work, num_rounds)]
    return [row.cell(engine) for row in rows for engine in engines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=["Q2_K", "Q3_K", "IQ4_XS", "MXFP4"], help="of block")
    parser.add_argument("--steps", type=int, default=32, help="of decode; 0 leaves it out")
    parser.add_argument("--prefill", type=int, default=0, help="tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    works = [Work(1, 8, arguments.steps)] * bool(arguments.steps)
    works += [Work(1, arguments.prefill, 0)] * bool(arguments.prefill)
    columns = ["Type", "Memory over file", "M weights loaded a second"]
    columns += [column for work in works for name in work.rows if name for column in (name, "llama.cpp")]
    print(f"{processor_name()}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for block_type in arguments.types:
        with tempfile.TemporaryDirectory() as folder:
            path = gguf_of_blocks(SHAPE, block_type, Path(folder) / "model.gguf")
            cells = loading(path, arguments.rounds) + (
                speeds(path, works, arguments.rounds, arguments.threads) if works else []
            )
        print(f"| {block_type} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
