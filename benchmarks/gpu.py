"""Qwen2.5-7B's shape on a GPU, against transformers and, if it is installed, vLLM. It downloads nothing.

python benchmarks/gpu.py [--quantization int4]

Each engine runs in a process of its own, on random weights in bfloat16. The peaks are measured here, with torch.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import util
from pathlib import Path

import torch

from headrace.models.registry import build_program, language_fields
from headrace.program.program import multiply_adds

CONFIG = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
NUM_ROUNDS, MAX_LENGTH = 5, 4096

Generate = Callable[[list[list[int]], int], object]  # prompts, and the tokens to add to each


def load(engine: str, folder: str, arguments: argparse.Namespace) -> tuple[Generate, int]:
    """Also the bytes of its weights, if it tells."""
    if engine == "transformers":
        import transformers

        with torch.device(arguments.device):
            config = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        return lambda prompts, count: model.generate(
            torch.tensor(prompts, device=arguments.device),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=0,
        ).tolist(), 0
    library = __import__(engine)
    options = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "max_model_len": MAX_LENGTH,
        "max_num_batched_tokens": MAX_LENGTH,
    }
    own = {"backend": "torch", "device": arguments.device, "quantization": arguments.quantization}
    llm = library.LLM(
        folder, enable_prefix_caching=False, **options, **own if engine == "headrace" else {"skip_tokenizer_init": True}
    )

    def generate(prompts: list[list[int]], count: int) -> object:
        params = library.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    return generate, llm.stats()["weight_bytes"] if engine == "headrace" else 0


def seconds(run: Callable[[], object]) -> float:
    """The median, after a run that compiles whatever it needs."""
    times = []
    for _ in range(1 + NUM_ROUNDS):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure(engine: str, folder: str, arguments: argparse.Namespace) -> dict[str, float]:
    generate, weight_bytes = load(engine, folder, arguments)

    def timed(num_streams: int, length: int, count: int) -> float:
        prompts = [random.Random(seed).choices(range(1, 1000), k=length) for seed in range(num_streams)]
        return seconds(lambda: generate(prompts, count))

    rates = {"prefill": arguments.prefill / timed(1, arguments.prefill, 1), "weight_bytes": weight_bytes}
    for count in (1, 32):
        rates[f"decode, {count}"] = (
            count * arguments.steps / (timed(count, 16, 1 + arguments.steps) - timed(count, 16, 1))
        )
    return rates


def peaks(device: str, size: int) -> tuple[float, float]:
    """Bytes read, and multiply-adds done, in a second."""
    square, long = (
        torch.randn(size, size, device=device, dtype=torch.bfloat16),
        torch.ones(8 * size * size, device=device),
    )
    reading = seconds(lambda: [long.sum() for _ in range(10)][-1].item())
    return 10 * long.nbytes / reading, 10 * size**3 / seconds(
        lambda: [(square @ square)[0, 0].clone() for _ in range(10)][-1].item()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quantization", choices=["int8", "int4"], help="Headrace's; the others keep bfloat16")
    parser.add_argument("--prefill", type=int, default=2048, help="tokens")
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--config", type=json.loads, default={}, help="fields to change, as JSON")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(f"\n{json.dumps(measure(*arguments.measure, arguments))}")
        return
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("error: torch finds no CUDA GPU. Install a CUDA build of it, and check the driver.")

    config, results = CONFIG | arguments.config, {}
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        for engine in filter(util.find_spec, ("headrace", "transformers", "vllm")):
            command = [sys.executable, *sys.argv, "--measure", engine, folder]
            lines = subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, text=True, check=True
            ).stdout.splitlines()
            results[engine] = json.loads(next(line for line in reversed(lines) if line.startswith('{"prefill"')))

    bandwidth, products = peaks(arguments.device, 2 * config["hidden_size"])
    program, ours = build_program(language_fields(config, "the benchmark"))[0], results["headrace"]
    # A step reads one row of the embedding, and only a prompt's last token meets the head.
    table_bytes = math.prod(program.ops[0].weights[0].shape) * (34 / 32 if arguments.quantization else 2)
    shares = {
        "prefill": f"{ours['prefill'] * multiply_adds(program.ops[:-1]) / products:.0%} of the matmul peak",
        "decode, 1": f"{ours['decode, 1'] * (ours['weight_bytes'] - table_bytes) / bandwidth:.0%} of the bandwidth",
        "decode, 32": "",
    }
    print(f"Peaks: {bandwidth / 1e9:.0f} GB/s, {2 * products / 1e12:.1f} TFLOP/s. Tokens a second:\n")
    print(f"| Work | {' | '.join(results)} | Headrace's share |\n{'|---' * (len(results) + 2)}|")
    for work, share in shares.items():
        print(f"| {work} | {' | '.join(f'{rates[work]:.0f}' for rates in results.values())} | {share} |")


if __name__ == "__main__":
    main()
