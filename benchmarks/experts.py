"""How fast one-stream decode reads the active weights of Qwen3-30B-A3B's layers, against dense layers of that size.

    python benchmarks/experts.py

Both have dummy int4 weights and a small vocabulary, so that the head does not hide the layers.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from headrace import LLM, SamplingParams

NUM_LAYERS, NUM_STEPS, NUM_ROUNDS = 6, 64, 9
SHAPE = {
    "model_type": "qwen3_moe",
    "vocab_size": 4096,
    "hidden_size": 2048,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "intermediate_size": 8 * 768,  # the dense layers read what eight experts do
    "norm_topk_prob": True,
    "tie_word_embeddings": True,
}


def step_seconds(llm: LLM, seed: int) -> float:
    started = time.perf_counter()
    llm.generate([seed], SamplingParams(seed=seed, max_tokens=NUM_STEPS, ignore_eos=True), use_tqdm=False)
    return (time.perf_counter() - started) / NUM_STEPS


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(SHAPE))
        options = {
            "load_format": "dummy",
            "quantization": "int4",
            "enable_prefix_caching": False,
            "speculative_config": {"method": "none"},
        }
        sparse = LLM(folder, **options)
        dense = LLM(folder, hf_overrides={"mlp_only_layers": list(range(NUM_LAYERS))}, **options)
    pairs = [(step_seconds(dense, seed), step_seconds(sparse, seed)) for seed in range(NUM_ROUNDS)]
    dense_rate, sparse_rate = (
        dense.stats()["weight_bytes"] / statistics.median(times) / 1e9 for times in zip(*pairs, strict=True)
    )
    shares = sorted(a / b for a, b in pairs)
    print(f"dense {dense_rate:.1f} GB/s, experts {sparse_rate:.1f} GB/s")
    print(f"share {statistics.median(shares):.0%}, from {shares[0]:.0%} to {shares[-1]:.0%}")


if __name__ == "__main__":
    main()
