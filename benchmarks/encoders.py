"""Embeds and reranks 2,000 texts of mixed length with MiniLM, against sentence-transformers and ONNX Runtime.

pip install sentence-transformers onnxruntime onnx onnx-ir
python benchmarks/encoders.py embed|rerank [--texts 2000] [--rounds 2]

Each engine first tries all its precisions and batch sizes on a sample. The fastest setting whose results have a cosine
of 0.999 to float32's then runs all the texts, in turn with the others. Times include tokenising and pooling.
"""

import argparse
import logging
import os
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from headrace import LLM

MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
MAX_TOKENS = {"embed": 256, "rerank": 512}
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
ONNX_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
QUERY = "How does a function return several values?"
MIN_COSINE = 0.999
NUM_SAMPLE_TEXTS = 96
BATCH_SIZES = (4, 16, 32)  # the peers sort texts by length, so small batches have the least padding

Results = NDArray[np.float32]
Run = Callable[[list[str]], Results]
Settings = Iterator[tuple[str, Run]]


def make_texts(count: int) -> list[str]:
    """Runs of Python's manual, from a few words to more than the embedder reads."""
    words = [word for text in topics.values() for word in text.split() if word.strip(".,").isalpha()]
    rng = random.Random(0)
    lengths = [max(3, min(250, round(rng.lognormvariate(3.6, 0.8)))) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def headrace_settings(task: str) -> Settings:
    def run(llm: LLM, texts: list[str]) -> Results:
        if task == "embed":
            embedded = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
            return np.array([one.outputs.embedding for one in embedded], np.float32)
        scored = llm.score(QUERY, texts, truncate_prompt_tokens=-1, use_tqdm=False)
        return np.array([one.outputs.score for one in scored], np.float32)

    for quantization in (None, "int8"):
        yield quantization or "float32", partial(run, LLM(MODELS[task], quantization=quantization))


def load_original(task: str, **model_kwargs: Any) -> Any:
    library = import_module("sentence_transformers")
    kind = library.SentenceTransformer if task == "embed" else library.CrossEncoder
    return kind(MODELS[task], device="cpu", model_kwargs=model_kwargs)


def run_original(task: str, model: Any, batch_size: int, texts: list[str]) -> Results:
    if task == "embed":
        return np.asarray(model.encode(texts, batch_size=batch_size), np.float32)
    return np.asarray(model.predict([(QUERY, text) for text in texts], batch_size=batch_size), np.float32)


def sentence_transformers_settings(task: str) -> Settings:
    torch = import_module("torch")
    models = {dtype: load_original(task, dtype=dtype) for dtype in ("float32", "bfloat16")}
    models["int8"] = torch.ao.quantization.quantize_dynamic(load_original(task), {torch.nn.Linear}, inplace=True)
    for name, model in models.items():
        for batch_size in BATCH_SIZES:
            yield f"{name}, batches of {batch_size}", partial(run_original, task, model, batch_size)


def onnx_files(task: str, folder: Path) -> dict[str, str]:
    """The published graphs, and what ONNX Runtime's own tools make of them. The reranker is exported here."""
    if task == "embed":
        files = {"float32": hf_hub_download(ONNX_MODEL, "onnx/model.onnx")}
        files["published int8"] = hf_hub_download(ONNX_MODEL, "onnx/model_quantized.onnx")
    else:
        torch, files = import_module("torch"), {"float32": str(folder / "exported.onnx")}
        classifier = import_module("transformers").AutoModelForSequenceClassification
        torch.onnx.export(
            classifier.from_pretrained(MODELS[task], attn_implementation="eager"),
            tuple(torch.tensor([[1, 1, 1], [1, 1, 0]]) for _ in ONNX_INPUTS),
            files["float32"],
            input_names=list(ONNX_INPUTS),
            dynamic_axes={name: {0: "texts", 1: "tokens"} for name in ONNX_INPUTS},
            dynamo=False,
        )
    files |= {name: str(folder / f"{name}.onnx") for name in ("fused float32", "fused int8")}
    fused = import_module("onnxruntime.transformers.optimizer").optimize_model(files["float32"], "bert", 12, 384)
    fused.save_model_to_file(files["fused float32"])
    import_module("onnxruntime.quantization").quantize_dynamic(
        files["fused float32"], files["fused int8"], per_channel=True, extra_options={"DefaultTensorType": 1}
    )
    blocks = import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    for size in (32, 128):
        config = blocks.DefaultWeightOnlyQuantConfig(block_size=size, is_symmetric=True, accuracy_level=4, bits=8)
        quantizer = blocks.MatMulNBitsQuantizer(files["float32"], bits=8, algo_config=config)
        quantizer.process()
        files[f"int8 in blocks of {size}"] = path = str(folder / f"blocks of {size}.onnx")
        quantizer.model.save_model_to_file(path)
    return files


def onnx_settings(task: str, folder: Path) -> Settings:
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODELS[task], "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_TOKENS[task])

    def run(session: Any, batch_size: int, texts: list[str]) -> Results:
        encodings = tokenizer.encode_batch_fast(texts if task == "embed" else [(QUERY, text) for text in texts])
        order, results = np.argsort([len(one) for one in encodings]), []
        for first in range(0, len(order), batch_size):
            batch = [encodings[index] for index in order[first : first + batch_size]]
            for one in batch:
                one.pad(len(batch[-1]))
            inputs = {name: np.array([getattr(one, part) for one in batch]) for name, part in ONNX_INPUTS.items()}
            output = session.run(None, inputs)[0]
            if task == "embed":
                sums = (inputs["attention_mask"][:, None].astype(np.float32) @ output)[:, 0]
                output = sums / np.linalg.norm(sums, axis=1, keepdims=True)
            results.append(output if task == "embed" else output[:, 0])
        return np.asarray(np.concatenate(results)[np.argsort(order)])

    options = runtime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    for name, path in onnx_files(task, folder).items():
        session = runtime.InferenceSession(path, options)
        for batch_size in (1, *BATCH_SIZES[:2]):
            yield f"{name}, batches of {batch_size}", partial(run, session, batch_size)


def cosine(results: Results, exact: Results) -> float:
    """The least of any text's embedding, or that of all the scores about their mean."""
    if exact.ndim == 1:
        return float(np.corrcoef(results, exact)[0, 1])
    lengths = np.linalg.norm(results, axis=1) * np.linalg.norm(exact, axis=1)
    return float(((results * exact).sum(axis=1) / lengths).min())


def timed(run: Run, texts: list[str]) -> tuple[float, Results]:
    time.sleep(0.05)  # for the last engine's threads to stop spinning
    started = time.perf_counter()
    results = run(texts)
    return time.perf_counter() - started, results


def best_of(engine: str, settings: Settings, sample: list[str], exact: Results) -> tuple[str, Run]:
    accurate = []
    for name, run in settings:
        run(sample[:8])
        seconds, results = timed(run, sample)
        print(f"  {engine}, {name}: {len(sample) / seconds:.0f} texts/s, cosine {cosine(results, exact):.5f}")
        if cosine(results, exact) >= MIN_COSINE:
            accurate.append((seconds, f"{engine} ({name})", run))
    return min(accurate, key=lambda entry: entry[0])[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=MODELS)
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    task, texts = arguments.task, make_texts(arguments.texts)
    exact = run_original(task, load_original(task, dtype="float32"), 16, texts)
    # Neighbours in length, so that the sample's batches have as little padding as those of all the texts.
    by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    chosen = [
        index for tenths in (2, 6, 8) for index in by_length[len(texts) * tenths // 10 :][: NUM_SAMPLE_TEXTS // 3]
    ]
    with tempfile.TemporaryDirectory() as folder:
        engines = {
            "Headrace": headrace_settings(task),
            "sentence-transformers": sentence_transformers_settings(task),
            "ONNX Runtime": onnx_settings(task, Path(folder)),
        }
        sample = [texts[index] for index in chosen]
        runs = dict(best_of(engine, settings, sample, exact[chosen]) for engine, settings in engines.items())
    rounds = [{name: timed(run, texts) for name, run in runs.items()} for _ in range(arguments.rounds)]
    seconds = {name: min(one[name][0] for one in rounds) for name in runs}
    ours = next(iter(seconds.values()))
    for name, (_, results) in rounds[0].items():
        print(
            f"{name}: {len(texts) / seconds[name]:.0f} texts/s, cosine {cosine(results, exact):.5f}, "
            f"{seconds[name] / ours:.2f} times Headrace's time"
        )


if __name__ == "__main__":
    main()
