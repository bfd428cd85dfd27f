"""Throughput of 16 streaming clients as a share of `LLM.generate`'s, in alternating runs on one machine.

python benchmarks/serving.py MODEL [int4|int8]
"""

import random
import statistics
import sys
import time

from local_server import local_server

from headrace import LLM, SamplingParams
from headrace.cli.bench_url import Target, measure

NUM_STREAMS, INPUT_LEN, OUTPUT_LEN, NUM_ROUNDS = 16, 16, 96, 7


def offline_rate(llm: LLM) -> float:
    prompts = [random.choices(range(1000), k=INPUT_LEN) for _ in range(NUM_STREAMS)]
    started = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=OUTPUT_LEN, ignore_eos=True), use_tqdm=False)
    return NUM_STREAMS * OUTPUT_LEN / (time.perf_counter() - started)


def main() -> None:
    model, quantization = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else None
    llm = LLM(model, quantization=quantization, speculative_config={"method": "none"})
    sizes = {"num_prompts": NUM_STREAMS, "concurrency": NUM_STREAMS, "input_len": INPUT_LEN, "output_len": OUTPUT_LEN}
    with local_server(model, "--speculative-config.method=none", *["-q", quantization] * bool(quantization)) as server:
        target = Target(server.url, None, None, chat=False)
        pairs = [(offline_rate(llm), measure(target, **sizes)["output_tokens_per_second"]) for _ in range(NUM_ROUNDS)]
    offline, served = map(statistics.median, zip(*pairs, strict=True))
    shares = sorted(served / offline for offline, served in pairs)
    print(f"offline {offline:.0f} tokens/s, served {served:.0f}")
    print(f"share {statistics.median(shares):.0%}, from {shares[0]:.0%} to {shares[-1]:.0%}")


if __name__ == "__main__":
    main()
