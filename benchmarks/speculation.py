"""Decode speed with speculation against without it, on a real model, in alternating rounds.

python benchmarks/speculation.py [--quantization int8] [--draft MODEL]
"""

import argparse
import itertools
import statistics
import time

from models import SMOL

from headrace import LLM, SamplingParams

TURN_TOKENS = 8
PASSAGE = (
    "A water wheel turns the fall of a river into the motion of a shaft. The channel that brings water to the wheel "
    "is called the headrace, and the one that carries it away is the tailrace. Wheels that are fed from above recover "
    "about twice as much of the water's energy as those that are pushed from below, but they need a steeper valley "
    "and a longer channel. Mills ground grain, sawed timber and drove the first cotton machines, until steam began to "
    "take their place."
)
MISSPELT = PASSAGE.replace("channel", "chanel").replace("carries", "carrys").replace("steeper", "steaper")
TASKS = {
    "copy a passage": f"Repeat this passage exactly.\n\n{PASSAGE}",
    "edit a passage": f"Correct the spelling in this passage.\n\n{MISSPELT}",
    "free prose": "Write a short story about a miller who loses her way in the fog.",
}


def speed_up(llms: tuple[LLM, LLM], task: str) -> float:
    """After the first token. The two take turns every few tokens, so that the machine's noise hits both alike."""
    params = SamplingParams(temperature=0, max_tokens=100)
    streams = [llm.stream_chat([{"role": "user", "content": task}], params) for llm in llms]
    outputs, seconds = [[next(stream)] for stream in streams], [0.0, 0.0]
    while not all(deltas[-1].finished() for deltas in outputs):
        for index, stream in enumerate(streams):
            started = time.perf_counter()
            outputs[index] += itertools.islice(stream, TURN_TOKENS)
            seconds[index] += time.perf_counter() - started
    assert outputs[0] == outputs[1]
    return seconds[0] / seconds[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--quantization")
    parser.add_argument("--draft", help="a draft model, in place of n-grams")
    parser.add_argument("--tokens", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    method = {"model": arguments.draft, "quantization": "int8"} if arguments.draft else {"method": "ngram"}
    plain, speculating = (
        LLM(arguments.model, quantization=arguments.quantization, speculative_config=config)
        for config in (None, method | {"num_speculative_tokens": arguments.tokens})
    )
    for name, task in TASKS.items():
        before = speculating.stats()
        ratios = [speed_up((plain, speculating), task) for _ in range(arguments.rounds)]
        drafted, accepted = (
            speculating.stats()[key] - before[key] for key in ("num_draft_tokens", "num_accepted_draft_tokens")
        )
        counts = f"{accepted // len(ratios)} of {drafted // len(ratios)} drafts accepted"
        print(f"{name}: {statistics.median(ratios):.2f}×, {counts}", flush=True)


if __name__ == "__main__":
    main()
