"""Decode speed with speculation against without it, on a real model, in alternating rounds.

python benchmarks/speculation.py [--quantization int8] [--draft MODEL]
"""

import argparse
import statistics
import time

from models import SMOL

from headrace import LLM, SamplingParams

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


def decode(llm: LLM, task: str) -> tuple[float, list[int]]:
    """The seconds after the first token, and the tokens."""
    deltas = llm.stream_chat([{"role": "user", "content": task}], SamplingParams(temperature=0, max_tokens=100))
    tokens, started = list(next(deltas).token_ids), time.perf_counter()
    tokens += [token for delta in deltas for token in delta.token_ids]
    return time.perf_counter() - started, tokens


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
        rounds = [(decode(plain, task), decode(speculating, task)) for _ in range(arguments.rounds)]
        assert all(without[1] == with_it[1] for without, with_it in rounds)
        drafted, accepted = (
            speculating.stats()[key] - before[key] for key in ("num_draft_tokens", "num_accepted_draft_tokens")
        )
        speed_up = statistics.median(without[0] / with_it[0] for without, with_it in rounds)
        print(
            f"{name}: {speed_up:.2f}×, {accepted // len(rounds)} of {drafted // len(rounds)} drafts accepted",
            flush=True,
        )


if __name__ == "__main__":
    main()
