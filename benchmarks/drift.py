"""Drift of each weight format, ours and llama.cpp's: the RMS change of the true token's logprob against float32.

python benchmarks/drift.py TEXT [TEXT ...] [--model MODEL] [--quantized FOLDER ...] [--tokens 4096]
"""

import argparse
from pathlib import Path

import numpy as np
from llama_peer import LlamaPeer
from models import CACHE, SMOL, download, gguf_copy

from headrace import LLM, SamplingParams


def score(llm: LLM, tokens: list[int]) -> np.ndarray:
    (result,) = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    return np.array([entry[token].logprob for token, entry in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--types", nargs="*", default=["Q8_0", "Q4_K_M", "Q4_0"], help="of GGUF file")
    parser.add_argument("--quantized", nargs="*", default=[], help="folders from `headrace quantize`")
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()

    with LLM(arguments.model, dtype="float32") as llm:
        texts = [
            llm.get_tokenizer().encode(path.read_text("utf-8-sig"))[: arguments.tokens] for path in arguments.texts
        ]
        exact, num_threads = [score(llm, tokens) for tokens in texts], llm.stats()["num_threads"]

    def report(name: str, scores: list[np.ndarray], num_bytes: int) -> None:
        drifts = (np.sqrt(np.mean((ours - theirs) ** 2)) for ours, theirs in zip(scores, exact, strict=True))
        print(f"| {name} | {num_bytes / 1e6:.0f} | {' | '.join(f'{drift:.3f}' for drift in drifts)} |", flush=True)

    def report_ours(name: str, model: str | Path, **options: str) -> None:
        with LLM(model, **options) as llm:
            report(name, [score(llm, tokens) for tokens in texts], llm.stats()["weight_bytes"])

    print(f"| Weights | MB | {' | '.join(path.name for path in arguments.texts)} |\n|---|---|{'---|' * len(texts)}")
    for kind in arguments.types:
        path = gguf_copy(download(arguments.model), kind, CACHE / Path(arguments.model).name)
        peer = LlamaPeer(path, num_threads=num_threads, num_streams=1, stream_tokens=arguments.tokens, flash=False)
        report(f"{kind} in llama.cpp", [np.array(peer.score(tokens)) for tokens in texts], path.stat().st_size)
        peer.close()
        report_ours(f"{kind} in Headrace", path)
    for quantization in ("int8", "int4"):
        report_ours(quantization, arguments.model, quantization=quantization)
    for folder in arguments.quantized:
        report_ours(folder, folder, quantization="int8")  # for the head, as in the GGUF files


if __name__ == "__main__":
    main()
