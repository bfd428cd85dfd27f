"""Gemma's and gpt-oss's shapes at 4 bits, against llama.cpp on the same file of random weights.

python benchmarks/families.py [SHAPE ...] [--prefill 512] [--steps 32] [--rounds 3]

A shape that has a share of its model's layers has about that share of its vocabulary too, so that the head weighs
what it does in the whole model. The first run writes the files.
"""

import argparse
from pathlib import Path
from typing import Any

from gguf_types import speeds
from models import CACHE, gguf_of_blocks
from peers import Work

from headrace.core.topology import processor_name

_GEMMA = {"model_type": "gemma3", "head_dim": 256, "tie_word_embeddings": True, "rms_norm_eps": 1e-6, "rope_theta": 1e6}
# The config, the type of its matrices, and that of its experts.
SHAPES: dict[str, tuple[dict[str, Any], str, str]] = {
    # 6 of its 34 layers: five with a window, and one without.
    "gemma-3-4b": (
        _GEMMA
        | {
            "vocab_size": 46272,
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 6,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "sliding_window": 1024,
        },
        "Q4_K_M",
        "",
    ),
    # Whole, and in the type of Google's own files.
    "gemma-3-1b": (
        _GEMMA
        | {
            "vocab_size": 262144,
            "hidden_size": 1152,
            "intermediate_size": 6912,
            "num_hidden_layers": 26,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "sliding_window": 512,
        },
        "Q4_0",
        "",
    ),
    # 4 of its 24 layers, in the types of llama.cpp's own file.
    "gpt-oss-20b": (
        {
            "model_type": "gpt_oss",
            "vocab_size": 40000,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "moe_intermediate_size": 2880,
            "num_hidden_layers": 4,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1.5e5,
        },
        "Q8_0",
        "MXFP4",
    ),
}


def file_of(shape: str) -> Path:
    config, block_type, experts_type = SHAPES[shape]
    if not (path := CACHE / shape / f"{experts_type or block_type}.gguf").exists():
        gguf_of_blocks(config | {"max_position_embeddings": 8192}, block_type, path, experts_type=experts_type)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--prefill", type=int, default=512, help="tokens")
    parser.add_argument("--steps", type=int, default=32, help="of decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    works = [Work(1, arguments.prefill, 0), Work(1, 8, arguments.steps)]
    columns = ["Shape", *(column for work in works for name in work.rows if name for column in (name, "llama.cpp"))]
    print(f"{processor_name()}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for shape in arguments.shapes:
        cells = speeds(file_of(shape), works, arguments.rounds, arguments.threads)
        print(f"| {shape} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
