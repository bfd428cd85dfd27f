"""Drift of each weight format, ours and llama.cpp's: the RMS change of the true token's logprob against float32.

python benchmarks/drift.py TEXT [TEXT ...] [--model MODEL] [--quantized FOLDER ...] [--tokens 4096]

With --decoded, a GGUF file is compared with its own values in float32, which leaves only what the engine adds.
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
    parser.add_argument("--pure", action="store_true", help="mix no other types into the files")
    parser.add_argument("--decoded", action="store_true", help="add rows against each file's own values")
    parser.add_argument("--quantizations", nargs="*", default=["int8", "int4"])
    parser.add_argument("--quantized", nargs="*", default=[], help="folders from `headrace quantize`")
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()

    with LLM(arguments.model, dtype="float32") as llm:
        texts = [
            llm.get_tokenizer().encode(path.read_text("utf-8-sig"))[: arguments.tokens] for path in arguments.texts
        ]
        exact, num_threads = [score(llm, tokens) for tokens in texts], llm.stats()["num_threads"]

    def report(name: str, scores: list[np.ndarray], num_bytes: int, exact: list[np.ndarray] = exact) -> None:
        drifts = (np.sqrt(np.mean((ours - theirs) ** 2)) for ours, theirs in zip(scores, exact, strict=True))
        print(f"| {name} | {num_bytes / 1e6:.0f} | {' | '.join(f'{drift:.3f}' for drift in drifts)} |", flush=True)

    def ours(model: str | Path, **options: str) -> tuple[list[np.ndarray], int]:
        with LLM(model, **options) as llm:
            return [score(llm, tokens) for tokens in texts], llm.stats()["weight_bytes"]

    print(f"| Weights | MB | {' | '.join(path.name for path in arguments.texts)} |\n|---|---|{'---|' * len(texts)}")
    for kind in arguments.types:
        path = gguf_copy(download(arguments.model), kind, CACHE / Path(arguments.model).name, pure=arguments.pure)
        peer = LlamaPeer(path, num_threads=num_threads, num_streams=1, stream_tokens=arguments.tokens, flash=False)
        results = {"llama.cpp": ([np.array(peer.score(tokens)) for tokens in texts], path.stat().st_size)}
        peer.close()
        results["Headrace"] = ours(path)
        for engine, result in results.items():
            report(f"{kind} in {engine}", *result)
        if arguments.decoded:
            decoded, _ = ours(path, dtype="float32")
            for engine, result in results.items():
                report(f"{kind} in {engine}, against its own values", *result, decoded)
    for quantization in arguments.quantizations:
        report(quantization, *ours(arguments.model, quantization=quantization))
    for folder in arguments.quantized:
        report(folder, *ours(folder, quantization="int8"))  # for the head, as in the GGUF files


if __name__ == "__main__":
    main()
