"""Transcription at int8 against faster-whisper's batched pipeline, on the same weights, with both word error rates.

    python benchmarks/speech.py --peer PYTHON [--minutes 10]

PYTHON is of an environment that has faster-whisper and transformers. espeak-ng reads seeded sentences aloud. Both
sides decode greedily and without timestamps, are told the language, and get the same samples and threads. The peer's
default batches what its voice detector finds, and that is part of its time. Loading is not timed.
"""

import argparse
import io
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RATE = 16000
TARGET = 1.3
WHO = """the old teacher, my younger brother, our family doctor, a tired student, the new manager, her best friend,
the police officer, a famous writer, his grandmother, the bus driver, an honest farmer, the little girl"""
DID = """found, bought, carried, painted, described, remembered, borrowed, delivered, photographed, repaired,
examined, forgot"""
WHAT = """a yellow bicycle, the kitchen table, several heavy boxes, an expensive camera, the broken window,
a beautiful picture, the morning newspaper, some fresh vegetables, an important letter, the wooden bridge"""
WHERE = """near the railway station, behind the public library, in the middle of the village, outside the hospital,
at the top of the mountain, on the way to the airport, across the river, inside the national museum"""
WHEN = """before breakfast, during the summer holiday, while everyone was sleeping, after the long meeting,
early on Monday morning, when the rain had stopped, at the end of the winter, because nobody else wanted to"""


def speech(minutes):
    """Whole sentences with short pauses, and their text."""
    import soundfile
    import soxr

    choices, pieces, sentences = random.Random(0), [], []
    while sum(map(len, pieces)) < minutes * 60 * RATE:
        parts = (choices.choice(re.split(r",\s", listed)) for listed in (WHO, DID, WHAT, WHERE, WHEN))
        sentences.append(" ".join(parts) + ".")
        spoken = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "160", "--stdout", sentences[-1]])
        samples, rate = soundfile.read(io.BytesIO(spoken), dtype="float32")
        pieces += [soxr.resample(samples, rate, RATE), np.zeros(choices.randrange(RATE // 2), np.float32)]
    return np.concatenate(pieces), " ".join(sentences)


def word_error_rate(reference, heard):
    expected, words = (re.findall(r"[\w']+", text.lower()) for text in (reference, heard))
    distances = list(range(len(words) + 1))
    for count, wanted in enumerate(expected, 1):
        above, distances = distances, [count]
        for index, word in enumerate(words):
            distances.append(min(above[index] + (word != wanted), above[index + 1] + 1, distances[-1] + 1))
    return distances[-1] / len(expected)


def load_ours(model, threads):
    from headrace import LLM, TranscriptionParams

    llm, params = (
        LLM(model, quantization="int8", num_threads=threads),
        TranscriptionParams(language="en", timestamps=False),
    )
    return lambda samples: llm.transcribe((samples, RATE), params, use_tqdm=False)[0].text


def load_peer(model, threads):
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    pipeline = BatchedInferencePipeline(WhisperModel(model, "cpu", compute_type="int8", cpu_threads=threads))

    def transcribe(samples):
        segments, _ = pipeline.transcribe(samples, language="en", beam_size=1, batch_size=8, without_timestamps=True)
        return "".join(segment.text for segment in segments)

    return transcribe


def work(side, model, threads, path):
    """In a process of its own, so that no cache serves a later run. The warm-up is on other samples."""
    transcribe, samples = {"Headrace": load_ours, "faster-whisper": load_peer}[side](model, int(threads)), np.load(path)
    transcribe(samples[: 3 * RATE])
    started = time.perf_counter()
    text = transcribe(samples)
    print(json.dumps({"seconds": time.perf_counter() - started, "text": text}))


def converted(model, peer):
    from headrace.weights.files import ModelFiles

    folder = Path.home() / ".cache" / "headrace-benchmarks" / f"{model.replace('/', '--')}-ct2-int8"
    if not folder.exists():
        files, copied = ModelFiles(model), ("tokenizer.json", "preprocessor_config.json")
        for name in (*copied, "tokenizer_config.json", "generation_config.json", "model.safetensors"):
            files.require(name)
        converter = [Path(peer).with_name("ct2-transformers-converter"), "--model", files.require("config.json").parent]
        subprocess.run(
            [*converter, "--output_dir", folder, "--quantization", "int8", "--copy_files", *copied], check=True
        )
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", required=True, help="a Python that has faster-whisper")
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    sides = {
        "Headrace": (sys.executable, options.model),
        "faster-whisper": (options.peer, converted(options.model, options.peer)),
    }
    (samples, reference), runs = speech(options.minutes), {side: [] for side in sides}
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, samples)
        for _ in range(options.rounds):
            for side, (python, model) in sides.items():
                command = [python, __file__, "work", side, model, str(options.threads), file.name]
                runs[side].append(json.loads(subprocess.check_output(command)))
    duration = len(samples) / RATE
    print(f"{duration:.0f} s of speech, {len(reference.split())} words, {options.model}, {options.threads} threads")
    seconds = {side: statistics.median(run["seconds"] for run in own) for side, own in runs.items()}
    for side, own in runs.items():
        errors = word_error_rate(reference, own[0]["text"])
        print(f"{side:15} {seconds[side]:6.1f} s  {duration / seconds[side]:5.1f}x real time  {errors:.2%} word errors")
    print(f"Headrace is {seconds['faster-whisper'] / seconds['Headrace']:.2f}x as fast. The target is {TARGET}x.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["work"]:
        work(*sys.argv[2:])
    else:
        main()
