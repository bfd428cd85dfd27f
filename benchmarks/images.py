"""The time from a photo's JPEG file to the first token with SmolVLM-256M, against transformers and llama.cpp.

python benchmarks/images.py float32|bfloat16|int8 [--edge 1024] [--photo 1600 1200] [--rounds 2] [--llama-cpp SOURCE]

All get the same tiles: five for an edge of 1024, which is Headrace's default. Times include decoding and resizing, and
no cache is hit. llama.cpp needs llama-cpp-python with libmtmd, and its source for the converter. It runs with flash
attention, which is faster. It needs an edge over 512, or else it encodes two tiles where the others encode one.
"""

import argparse
import base64
import io
import logging
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from headrace import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the image."
PROMPT = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
GGUF_TYPES = {"float32": "f32", "bfloat16": "bf16", "int8": "q8_0"}
CACHE = Path.home() / ".cache" / "headrace-benchmarks"
NUM_THREADS = len(os.sched_getaffinity(0))

Run = Callable[[bytes], int]  # it returns the count of the prompt's tokens


def photo(seed: int, size: tuple[int, int]) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (30, 40, 3), np.uint8)
    image = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def headrace_run(folder: str, precision: str, edge: int) -> Run:
    llm = LLM(folder, quantization="int8") if precision == "int8" else LLM(folder, dtype=precision)

    def run(file: bytes) -> int:
        options = {"size": {"longest_edge": edge}}
        prompt = {"prompt": PROMPT, "multi_modal_data": {"image": file}, "mm_processor_kwargs": options}
        (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        return len(result.prompt_token_ids)

    return run


def transformers_run(folder: str, precision: str, edge: int) -> Run:
    """Its int8 is torch's dynamic quantisation, with one scale for all of a layer's inputs."""
    torch, transformers = import_module("torch"), import_module("transformers")
    torch.set_num_threads(NUM_THREADS)
    processor = transformers.AutoProcessor.from_pretrained(folder, size={"longest_edge": edge})
    dtype = "float32" if precision == "int8" else precision
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    if precision == "int8":
        torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)

    def run(file: bytes) -> int:
        inputs = processor(text=PROMPT, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        model.generate(**inputs.to(dtype=getattr(torch, dtype)), max_new_tokens=1, do_sample=False)
        return int(inputs.input_ids.shape[1])

    return run


def converted(folder: str, precision: str, edge: int, source: Path) -> tuple[Path, Path]:
    """The model's file and its mmproj file, which holds the edge."""
    kind, target = GGUF_TYPES[precision], CACHE / "SmolVLM-256M"
    model, mmproj = target / f"model-{kind}.gguf", target / f"mmproj-{kind}.gguf"
    target.mkdir(parents=True, exist_ok=True)
    for path, flags in ((model, []), (mmproj, ["--mmproj"])):
        if not path.exists():
            command = [source / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", path, *flags]
            subprocess.run([sys.executable, *command], check=True, capture_output=True)
    field = import_module("gguf").GGUFReader(mmproj, "r+").fields["clip.vision.preproc_image_size"]
    field.parts[field.data[0]][0] = edge
    return model, mmproj


def llama_run(model: Path, mmproj: Path) -> Run:
    import_module("llama_cpp.mtmd_cpp").mtmd_helper_log_set(import_module("llama_peer").SILENCE, None)
    handler = import_module("llama_cpp.llama_chat_format").MTMDChatHandler(str(mmproj), verbose=False, use_gpu=False)
    threads = {"n_threads": NUM_THREADS, "n_threads_batch": NUM_THREADS}
    llama = import_module("llama_cpp").Llama(
        str(model), chat_handler=handler, n_ctx=2048, flash_attn=True, verbose=False, **threads
    )

    def run(file: bytes) -> int:
        image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
        return int(llama.create_chat_completion(messages, max_tokens=1, temperature=0)["usage"]["prompt_tokens"])

    return run


def compare(runs: dict[str, Run], size: tuple[int, int], num_rounds: int) -> None:
    """The first round loads the towers, and is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    num_tokens = {}
    for seed in range(num_rounds + 1):
        file = photo(seed, size)
        for name, run in runs.items():
            time.sleep(0.05)  # for the last engine's threads to stop spinning
            started = time.perf_counter()
            num_tokens[name] = run(file)
            seconds[name].append(time.perf_counter() - started)
    for name, (_, *times) in seconds.items():
        ratio = min(times) / min(seconds["Headrace"][1:])
        print(f"{name}: {min(times):.2f} s for {num_tokens[name]} tokens, {ratio:.2f} times Headrace's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=GGUF_TYPES)
    parser.add_argument("--edge", type=int, default=1024)
    parser.add_argument("--photo", type=int, nargs=2, default=(1600, 1200), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--llama-cpp", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    setting = folder, arguments.precision, arguments.edge
    runs = {"Headrace": headrace_run(*setting), "transformers": transformers_run(*setting)}
    if arguments.llama_cpp:
        runs["llama.cpp"] = llama_run(*converted(*setting, arguments.llama_cpp))
    compare(runs, tuple(arguments.photo), arguments.rounds)


if __name__ == "__main__":
    main()
