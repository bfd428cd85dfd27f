"""`headrace bench` on a model in this process."""

import json
import random
import statistics
import time
from dataclasses import asdict
from typing import Any, NamedTuple

from headrace.api.llm import LLM
from headrace.cli.profile import cpu_backend_of, profile, table
from headrace.core.errors import OptionError
from headrace.core.options import EngineOptions
from headrace.core.progress import progress_bar
from headrace.core.request import Request
from headrace.core.sampling_params import SamplingParams
from headrace.engine.build import load_engine
from headrace.loading.model import Model
from headrace.tools.peaks import Peaks


class Work(NamedTuple):
    """On random tokens."""

    num_streams: int
    prompt_tokens: int
    num_steps: int  # after the first token; 0 to measure the prompt

    def prompts(self, vocab_size: int) -> list[list[int]]:
        return [
            random.Random(index).choices(range(vocab_size), k=self.prompt_tokens) for index in range(self.num_streams)
        ]


def _check_context(stats: dict[str, Any], rows: dict[str, Work]) -> None:
    needed = max(work.prompt_tokens + work.num_steps + 1 for work in rows.values())
    if needed > (limit := stats["max_sequence_len"]):
        raise OptionError(
            f"The runs need {needed} tokens of context, but there are {limit}. "
            "Lower --input-len, --context-len or --output-len."
        )


def profile_model(model: str, options: dict[str, Any], rows: dict[str, Work], *, as_json: bool) -> None:
    described = Model(EngineOptions.from_keywords({"model": model, **options}))
    described.task.require("generate")
    engine = load_engine(described)
    _check_context(stats := engine.stats(), rows)
    peaks, profiles = Peaks.of(cpu_backend_of(engine)), {}
    for name, work in [("", Work(1, min(one.prompt_tokens for one in rows.values()), 2)), *rows.items()]:
        prompts = enumerate(work.prompts(stats["vocab_size"]))
        requests = [Request(id=id, prompt_token_ids=prompt, max_tokens=1) for id, prompt in prompts]
        profiles[name] = profile(engine, peaks, requests, work.num_steps)
    del profiles[""]  # which has only warmed up
    if as_json:
        print(json.dumps({"model": model, "isa": stats["isa"], "peaks": asdict(peaks), "profiles": profiles}))
    else:
        print(peaks, *(line for name, ops in profiles.items() for line in table(name, ops)), sep="\n")


def time_model(model: str, options: dict[str, Any], rows: dict[str, Work], *, repeats: int, as_json: bool) -> None:
    with LLM(model, **options) as llm:
        _check_context(stats := llm.stats(), rows)
        rates: dict[str, list[float]] = {name: [] for name in rows}
        _rate(llm, next(iter(rows.values())))  # commits the working memory
        with progress_bar("Measuring", repeats * len(rows)) as advance:
            for _ in range(repeats):
                for name, work in rows.items():
                    rates[name].append(_rate(llm, work))
                    advance(1)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    if as_json:
        print(
            json.dumps(
                {"model": model, "isa": stats["isa"], "num_threads": stats["num_threads"], "tokens_per_second": medians}
            )
        )
        return
    print(f"{'':<24}{'tokens/s':>10}  range")
    for name, values in rates.items():
        print(f"{name:<24}{medians[name]:>10.1f}  {min(values):.1f} to {max(values):.1f}")


def _rate(llm: LLM, work: Work) -> float:
    """Decode is a whole run less one that stops at its first token."""
    prompts = work.prompts(llm.stats()["vocab_size"])

    def seconds(max_tokens: int) -> float:
        params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=max_tokens, ignore_eos=True)
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - started

    first = seconds(1)
    if not work.num_steps:
        return work.prompt_tokens / first
    whole = seconds(1 + work.num_steps)
    return work.num_streams * work.num_steps / (whole - first if whole > first else whole)
