"""Times labels against a constrained choice, and an evaluation with lm-eval against an earlier version.

python benchmarks/scoring.py labels
python benchmarks/scoring.py lm-eval --lm-eval PYTHON --baseline PYTHON

Each PYTHON is that of an environment: one with `lm-eval[api]`, and one with the earlier version of Headrace. It fails
unless labels cost at most 1.3 times the choices, or the evaluation is 2.5 times as quick with identical scores.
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
from pathlib import Path

from local_server import local_server

from headrace import LLM, SamplingParams

MAX_COST, MIN_SPEED_UP = 1.3, 2.5
NUM_ROWS, NUM_CHECKED_ROWS = 100, 5
LABELS = ["billing", "shipping", "returns", "technical support", "other"]
THINGS = ["kettle", "lamp", "router", "jacket", "printer", "bicycle", "monitor", "blender", "tent", "camera"]
COMPLAINTS = [
    "I was charged twice for the {thing} in order {number}, and I would like one of the payments back.",
    "The {thing} from order {number} was due last week, but the tracking page has not changed since then.",
    "The {thing} in order {number} is not what I expected. How do I send it back, and who pays for that?",
    "My new {thing}, order {number}, shows an error when I turn it on, and the manual does not list it.",
    "Does your shop in the city sell the {thing} too? I have bought one before, in order {number}.",
]
PLACES = ["kitchen", "garden shed", "attic", "hall", "cellar", "back of the car", "office", "spare room"]
NAMES = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Farid", "Grace", "Hiro"]


def conversations() -> list[list[dict[str, str]]]:
    rng = random.Random(0)
    system = {"role": "system", "content": f"Answer each message with its department: {', '.join(LABELS)}."}
    texts = (
        rng.choice(COMPLAINTS).format(thing=rng.choice(THINGS), number=rng.randrange(10**5)) for _ in range(NUM_ROWS)
    )
    return [[system, {"role": "user", "content": f"{rng.choice(NAMES)} writes: {text}"}] for text in texts]


def by_prompt_logprobs(llm: LLM, conversation: list[dict[str, str]]) -> list[float]:
    tokenizer = llm.get_tokenizer()
    prompt = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    texts = [prompt + label + tokenizer.eos_token for label in LABELS]
    results = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False)
    totals = [math.fsum(next(iter(step.values())).logprob for step in one.prompt_logprobs[1:]) for one in results]
    weights = [math.exp(total - max(totals)) for total in totals]
    return [weight / sum(weights) for weight in weights]


def time_labels(arguments: argparse.Namespace) -> bool:
    rows, choice = conversations(), SamplingParams(temperature=0, structured_outputs={"choice": LABELS})
    with LLM(arguments.model, quantization=arguments.quantization) as llm:

        def seconds(run: Callable[[], object]) -> float:
            llm.reset_prefix_cache()
            started = time.perf_counter()
            run()
            return time.perf_counter() - started

        llm.chat(rows[:2], choice, use_tqdm=False)
        results = llm.classify(rows[:NUM_CHECKED_ROWS], labels=LABELS, use_tqdm=False)
        error = max(
            abs(ours - theirs)
            for row, result in zip(rows, results, strict=False)
            for ours, theirs in zip(result.outputs.probs, by_prompt_logprobs(llm, row), strict=True)
        )
        pairs = [
            (
                seconds(lambda: llm.classify(rows, labels=LABELS, use_tqdm=False)),
                seconds(lambda: llm.chat(rows, choice, use_tqdm=False)),
            )
            for _ in range(arguments.rounds)
        ]
    cost = statistics.median(labels / choices for labels, choices in pairs)
    print("Seconds for labels and for choices:", ", ".join(f"{a:.2f} and {b:.2f}" for a, b in pairs))
    print(f"Labels cost {cost:.2f} times as much, and are within {error:.1e} of what prompt logprobs give.")
    return cost <= MAX_COST and error < 1e-9


def write_questions(path: Path, count: int, rng: random.Random) -> None:
    with path.open("w") as file:
        for _ in range(count):
            name, things, places = rng.choice(NAMES), rng.sample(THINGS, 2), rng.sample(PLACES, 4)
            answer = rng.randrange(4)
            question = (
                f"{name} left the {things[0]} in the {places[answer]}, and then took the {things[1]} to the "
                f"{places[answer - 1]}. Where is the {things[0]} now?"
            )
            choices = [f"In the {place}" for place in places]
            print(json.dumps({"question": question, "choices": choices, "answer": answer}), file=file)


def time_evaluation(arguments: argparse.Namespace) -> bool:
    """Each question draws five examples of its own, so only its four endings have a context in common."""
    model, flags = arguments.model, ("--quantization", arguments.quantization)
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server(model, *flags) as ours,
        local_server(model, *flags, python=arguments.baseline) as baseline,
    ):
        rng = random.Random(0)
        write_questions(Path(folder, "train.jsonl"), 200, rng)
        write_questions(Path(folder, "test.jsonl"), arguments.questions, rng)
        peer = [arguments.lm_eval, Path(__file__).with_name("lm_eval_peer.py"), model, folder, arguments.concurrent]
        settings = {"HF_DATASETS_CACHE": folder, "HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
        printed = subprocess.check_output([*map(str, peer), ours.url, baseline.url], env=os.environ | settings)
    new, old = json.loads(printed.splitlines()[-1])
    speed_up, is_equal = old["seconds"] / new["seconds"], old["scores"] == new["scores"]
    print(
        f"{new['seconds']:.1f} s against {old['seconds']:.1f} s, {speed_up:.2f} times as quick. "
        f"The scores of {len(new['scores'])} questions {'are identical' if is_equal else 'DIFFER'}."
    )
    return is_equal and speed_up >= MIN_SPEED_UP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="int8")
    commands = parser.add_subparsers(required=True)
    labels = commands.add_parser("labels")
    labels.add_argument("--rounds", type=int, default=3)
    labels.set_defaults(run=time_labels)
    evaluation = commands.add_parser("lm-eval")
    evaluation.add_argument("--lm-eval", required=True)
    evaluation.add_argument("--baseline", required=True)
    evaluation.add_argument("--questions", type=int, default=30)
    evaluation.add_argument("--concurrent", type=int, default=1, help="lm-eval's num_concurrent")
    evaluation.set_defaults(run=time_evaluation)
    arguments = parser.parse_args()
    sys.exit(0 if arguments.run(arguments) else 1)


if __name__ == "__main__":
    main()
