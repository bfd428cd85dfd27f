"""Alternates Headrace and llama.cpp on Qwen2.5-0.5B's shape, and prints the median ratio of each row.

    python benchmarks/compare.py [--weights Q4_0 Q8_0 F16] [--long] [--rounds 5]

llama.cpp runs each row with and without flash attention, and its better figure counts.
"""

import argparse
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from llama_peer import LlamaPeer
from models import CACHE, QWEN_SHAPE, gguf_copy, random_checkpoint

from headrace import LLM, SamplingParams

OPTIONS = {"Q4_0": {"quantization": "int4"}, "Q8_0": {"quantization": "int8"}, "F16": {"dtype": "float16"}}


@dataclass(frozen=True)
class Work:
    num_streams: int
    prompt_tokens: int
    num_steps: int
    prefill_row: str | None
    decode_row: str | None

    def rates(self, prefill_seconds: float, decode_seconds: float) -> dict[str, float]:
        rates = {}
        if self.prefill_row:
            rates[self.prefill_row] = self.num_streams * self.prompt_tokens / prefill_seconds
        if self.decode_row:
            rates[self.decode_row] = self.num_streams * self.num_steps / decode_seconds
        return rates


SHORT = [
    Work(1, 512, 0, "prefill 512", None),
    Work(1, 8, 96, None, "decode, 1 stream"),
    Work(16, 8, 32, None, "decode, 16 streams"),
]
LONG = Work(1, 4096, 64, "prefill 4096", "decode after 4096")


def run_headrace(llm: LLM, prompts: list[list[int]], num_steps: int) -> tuple[float, float]:
    """The seconds to the first tokens, and from there to the last."""

    def params(max_tokens: int) -> SamplingParams:
        return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)

    def seconds(max_tokens: int) -> float:
        started = time.perf_counter()
        llm.generate(prompts, params(max_tokens), use_tqdm=False)
        return time.perf_counter() - started

    if len(prompts[0]) >= LONG.prompt_tokens:  # the noise of two long prefills would drown their difference
        started = time.perf_counter()
        times = [time.perf_counter() for _ in llm.stream(prompts[0], params(1 + num_steps))]
        return times[0] - started, times[-1] - times[0]
    prefill = seconds(1)
    return prefill, seconds(1 + num_steps) - prefill if num_steps else 0.0


def compare(llm: LLM, peer_file: Path, work: Work, *, num_threads: int, num_rounds: int) -> list[str]:
    rng = random.Random(0)
    prompts = [rng.choices(range(QWEN_SHAPE["vocab_size"]), k=work.prompt_tokens) for _ in range(work.num_streams)]
    sizes = {"num_streams": work.num_streams, "stream_tokens": work.prompt_tokens + 256}
    peers = [LlamaPeer(peer_file, num_threads=num_threads, flash=flash, **sizes) for flash in (False, True)]
    warm_up = [prompt[:64] for prompt in prompts]
    run_headrace(llm, warm_up, 1)
    for peer in peers:
        peer.run(warm_up, 1)
    ours, theirs = [], []
    for _ in range(num_rounds):
        theirs.append([work.rates(*peer.run(prompts, work.num_steps)) for peer in peers])
        time.sleep(0.3)  # until llama.cpp's threads have stopped spinning
        ours.append(work.rates(*run_headrace(llm, prompts, work.num_steps)))
    for peer in peers:
        peer.close()

    lines = []
    for row in ours[0]:
        our_rates = [rates[row] for rates in ours]
        their_rates = max(([rates[row] for rates in runs] for runs in zip(*theirs, strict=True)), key=statistics.median)
        ratios = sorted(a / b for a, b in zip(our_rates, their_rates, strict=True))
        lines.append(
            f"{row} | {statistics.median(their_rates):.0f} | {statistics.median(our_rates):.0f} | "
            f"{statistics.median(ratios):.2f}× | {ratios[0]:.2f} to {ratios[-1]:.2f}"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", nargs="+", choices=OPTIONS, default=list(OPTIONS))
    parser.add_argument("--long", action="store_true", help="add the 4096-token rows, which take minutes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    checkpoint = random_checkpoint(CACHE / "qwen-shape")
    print("| Weights | Work | llama.cpp | Headrace | Ratio | Range |\n|---|---|---|---|---|---|")
    for weights in arguments.weights:
        peer_file = gguf_copy(checkpoint, weights, CACHE / "qwen-shape-gguf")
        with LLM(checkpoint, enable_prefix_caching=False, num_threads=arguments.threads, **OPTIONS[weights]) as llm:
            for work in [*SHORT, LONG] if arguments.long else SHORT:
                for line in compare(
                    llm, peer_file, work, num_threads=llm.stats()["num_threads"], num_rounds=arguments.rounds
                ):
                    print(f"| {weights} | {line} |", flush=True)


if __name__ == "__main__":
    main()
