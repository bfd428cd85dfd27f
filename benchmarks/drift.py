"""Drift of each weight format, ours and llama.cpp's: the RMS change of the true token's logprob against float32.

python benchmarks/drift.py TEXT_FILE [--tokens 4096]
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from llama_peer import LlamaPeer
from models import CACHE, gguf_copy

from headrace import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def score(llm: LLM, tokens: list[int]) -> np.ndarray:
    (result,) = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    return np.array([entry[token].logprob for token, entry in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()

    with LLM(MODEL, dtype="float32") as llm:
        tokens = llm.get_tokenizer().encode(arguments.text.read_text(encoding="utf-8-sig"))[: arguments.tokens]
        exact, num_threads = score(llm, tokens), llm.stats()["num_threads"]

    def report(name: str, logprobs: np.ndarray) -> None:
        drift = np.sqrt(np.mean((logprobs - exact) ** 2))
        print(f"| {name} | {drift:.3f} | {np.exp(-logprobs.mean()):.2f} |", flush=True)

    print("| Weights | Drift | Perplexity |\n|---|---|---|")
    report("float32", exact)
    checkpoint = Path(hf_hub_download(MODEL, "config.json")).parent
    for ours, theirs in (("int8", "Q8_0"), ("int4", "Q4_0")):
        with LLM(MODEL, quantization=ours) as llm:
            report(f"Headrace {ours}", score(llm, tokens))
        peer_file = gguf_copy(checkpoint, theirs, CACHE / "smollm2-gguf")
        peer = LlamaPeer(peer_file, num_threads=num_threads, num_streams=1, stream_tokens=len(tokens), flash=False)
        report(f"llama.cpp {theirs}", np.array(peer.score(tokens)))
        peer.close()


if __name__ == "__main__":
    main()
