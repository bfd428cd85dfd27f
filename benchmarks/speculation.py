"""Decode speed with the default drafts against without any, on a real model. It checks that the bits are the same.

python benchmarks/speculation.py [--quantization int8] [--draft MODEL]
"""

import argparse
import statistics
import time

from models import SMOL

from headrace import EngineArgs, LLMEngine, SamplingParams

MAX_TOKENS, TURN_TOKENS = 100, 8
PASSAGE = (
    "A water wheel turns the fall of a river into the motion of a shaft. The channel that brings water to the wheel "
    "is called the headrace, and the one that carries it away is the tailrace. Wheels that are fed from above recover "
    "about twice as much of the water's energy as those that are pushed from below, but they need a steeper valley "
    "and a longer channel. Mills ground grain, sawed timber and drove the first cotton machines, until steam began to "
    "take their place."
)
MISSPELT = PASSAGE.replace("channel", "chanel").replace("carries", "carrys").replace("steeper", "steaper")
STORY = "Write a short story about a {} who loses her way in the fog."
TRADES = "miller pilot baker judge nurse sailor weaver poet smith queen thief doctor farmer painter spy shepherd"
TASKS = {
    "copy a passage": [f"Repeat this passage exactly.\n\n{PASSAGE}"],
    "edit a passage": [f"Correct the spelling in this passage.\n\n{MISSPELT}"],
    "free prose": [STORY.format("miller")],
    "16 streams of prose": [STORY.format(trade) for trade in TRADES.split()],
}
SAMPLING = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.7, "top_p": 0.9, "logprobs": 1}}


class Run:
    def __init__(self, engine: LLMEngine, questions: list[str], params: SamplingParams) -> None:
        self._engine = engine
        self.outputs: dict[str, object] = {}
        self.seconds = 0.0
        self._lengths = dict.fromkeys(questions, 0)
        engine.reset_prefix_cache()  # or the last round's answer would be this one's draft
        for question in questions:
            chat = [{"role": "user", "content": question}]
            prompt = engine.get_tokenizer().apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            engine.add_request(question, prompt, params)

    def advance(self, num_tokens: int) -> None:
        """Until each stream has so many, or has ended."""
        started = time.perf_counter()
        while self._lengths and min(self._lengths.values()) < num_tokens:
            for result in self._engine.step():
                (output,) = result.outputs
                self._lengths[result.request_id] = len(output.token_ids)
                if result.finished:
                    self.outputs[result.request_id] = output.token_ids, output.logprobs
                    del self._lengths[result.request_id]
        self.seconds += time.perf_counter() - started


def speed_up(engines: list[LLMEngine], questions: list[str], params: SamplingParams) -> float:
    """After the first tokens. The two take turns every few tokens, so that the machine's noise hits both alike."""
    runs = [Run(engine, questions, params) for engine in engines]
    for run in runs:
        run.advance(1)
        run.seconds = 0
    for turn in range(1, MAX_TOKENS // TURN_TOKENS + 2):
        for run in runs if turn % 2 else reversed(runs):
            run.advance(turn * TURN_TOKENS)
    plain, drafting = runs
    assert plain.outputs == drafting.outputs
    return plain.seconds / drafting.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--quantization")
    parser.add_argument("--draft", help="a draft model, in place of the default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    config = arguments.draft and {"model": arguments.draft, "quantization": "int8", "num_speculative_tokens": 7}
    # Without a bound on their time, both engines read the prompts in the same steps, which are not timed.
    common = {"model": arguments.model, "quantization": arguments.quantization, "max_step_seconds": 0}
    engines = [LLMEngine(EngineArgs(**common, speculative_config=one)) for one in ({"method": "none"}, config)]
    for engine in engines:  # which makes the head's screen
        Run(engine, ["Count to ten."], SamplingParams(temperature=0, max_tokens=4)).advance(4)
    for name, questions in TASKS.items():
        for kind, settings in SAMPLING.items():
            before = engines[1].stats()
            ratios = [
                speed_up(engines, questions, SamplingParams(max_tokens=MAX_TOKENS, seed=seed, **settings))
                for seed in range(arguments.rounds)
            ]
            drafted, accepted = (
                (engines[1].stats()[key] - before[key]) // len(ratios)
                for key in ("num_draft_tokens", "num_accepted_draft_tokens")
            )
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            counts = f"{accepted} of {drafted} drafts accepted"
            print(f"{name}, {kind}: {statistics.median(ratios):.2f}× ({spread}), {counts}", flush=True)


if __name__ == "__main__":
    main()
