"""`headrace bench`."""

import json
import random
import statistics
import time
from dataclasses import asdict
from typing import Annotated, Any, NamedTuple

import typer

from headrace.cli.flags import OptionalModelArgument, engine_flags
from headrace.core.errors import OptionError
from headrace.core.options import EngineOptions
from headrace.core.progress import progress_bar
from headrace.core.request import Request
from headrace.core.sampling_params import SamplingParams
from headrace.engine.llm import LLM
from headrace.engine.loading import load_engine
from headrace.engine.model import Model


class _Work(NamedTuple):
    """On random tokens."""

    num_streams: int
    prompt_tokens: int
    num_steps: int  # after the first token; 0 to measure the prompt

    def prompts(self, vocab_size: int) -> list[list[int]]:
        return [
            random.Random(index).choices(range(vocab_size), k=self.prompt_tokens) for index in range(self.num_streams)
        ]


def _remote(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="With --url", **settings)


@engine_flags
def bench(
    model: OptionalModelArgument = None,
    input_len: Annotated[int, typer.Option(min=1, help="Tokens in a prompt.")] = 512,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens that each stream decodes.")] = 64,
    streams: Annotated[list[int], typer.Option(min=1, help="Streams decoding at once. May be repeated.")] = [1, 16],  # noqa: B006
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each row, of which the median is shown.")] = 3,
    context_len: Annotated[int, typer.Option(min=1, help="Tokens in the prompt of a stream that decodes.")] = 16,
    profile: Annotated[bool, typer.Option("--profile", help="Show the time by op, and this machine's limits.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")] = False,
    url: Annotated[str | None, _remote("Load this OpenAI-compatible server, in place of a local model.")] = None,
    num_prompts: Annotated[int, _remote("Requests in all.", min=1)] = 32,
    max_concurrency: Annotated[int, _remote("Requests at once.", min=1, max=4096)] = 16,
    api_key: Annotated[str | None, _remote("The server's key.", envvar="HEADRACE_API_KEY")] = None,
    chat: Annotated[bool, _remote("Use /v1/chat/completions, not /v1/completions.")] = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Measure a model's prefill and decode speed, or a server's throughput and latencies."""
    if url and profile:
        raise OptionError("--profile measures a local model. Leave --url out.")
    if url:
        from headrace.cli.bench_url import Target, format_report, measure

        sizes = {
            "num_prompts": num_prompts,
            "concurrency": max_concurrency,
            "input_len": input_len,
            "output_len": output_len,
        }
        report = measure(Target(url, model, api_key, chat=chat), **sizes)
        print(json.dumps(report) if as_json else format_report(report))
    elif model:
        rows = {f"prefill {input_len}": _Work(1, input_len, 0)}
        rows |= {f"decode, {n} stream{'s' * (n > 1)}": _Work(n, context_len, output_len) for n in streams}
        options = engine | {"enable_prefix_caching": False}
        if profile:
            _profile_model(model, options, rows, as_json=as_json)
        else:
            _bench_model(model, options, rows, repeats=repeats, as_json=as_json)
    else:
        raise OptionError("There is nothing to measure. Name a model, or a server with --url.")


def _check_context(stats: dict[str, Any], rows: dict[str, _Work]) -> None:
    needed = max(work.prompt_tokens + work.num_steps + 1 for work in rows.values())
    if needed > (limit := min(stats["max_model_len"], stats["kv_cache_tokens"])):
        raise OptionError(
            f"The runs need {needed} tokens of context, but there are {limit}. "
            "Lower --input-len, --context-len or --output-len."
        )


def _profile_model(model: str, options: dict[str, Any], rows: dict[str, _Work], *, as_json: bool) -> None:
    from headrace.cli.profile import Peaks, profile, table

    described = Model(EngineOptions.from_keywords({"model": model, **options}))
    described.task.require("generate")
    engine = load_engine(described)
    _check_context(stats := engine.stats(), rows)
    peaks, profiles = Peaks.of(engine), {}
    for name, work in [("", _Work(1, min(one.prompt_tokens for one in rows.values()), 2)), *rows.items()]:
        prompts = enumerate(work.prompts(stats["vocab_size"]))
        requests = [Request(id=id, prompt_token_ids=prompt, max_tokens=1) for id, prompt in prompts]
        profiles[name] = profile(engine, peaks, requests, work.num_steps)
    del profiles[""]  # which has only warmed up
    if as_json:
        print(json.dumps({"model": model, "isa": stats["isa"], "peaks": asdict(peaks), "profiles": profiles}))
    else:
        print(peaks, *(line for name, ops in profiles.items() for line in table(name, ops)), sep="\n")


def _bench_model(model: str, options: dict[str, Any], rows: dict[str, _Work], *, repeats: int, as_json: bool) -> None:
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


def _rate(llm: LLM, work: _Work) -> float:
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
