"""`headrace bench`."""

import json
import random
import statistics
import time
from typing import Annotated, Any

import typer

from headrace.cli.flags import OptionalModelArgument, engine_flags
from headrace.core.errors import OptionError
from headrace.core.progress import progress_bar
from headrace.core.sampling_params import SamplingParams
from headrace.engine.llm import LLM

_DECODE_PROMPT_TOKENS = 16


def _remote(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, rich_help_panel="With --url", **settings)


@engine_flags
def bench(
    model: OptionalModelArgument = None,
    input_len: Annotated[int, typer.Option(min=1, help="Tokens in a prompt.")] = 512,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens that each stream decodes.")] = 64,
    streams: Annotated[list[int], typer.Option(min=1, help="Streams decoding at once. May be repeated.")] = [1, 16],  # noqa: B006
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each row, of which the median is shown.")] = 3,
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
        _bench_model(model, engine, input_len, output_len, streams, repeats=repeats, as_json=as_json)
    else:
        raise OptionError("There is nothing to measure. Name a model, or a server with --url.")


def _bench_model(
    model: str,
    engine: dict[str, Any],
    input_len: int,
    output_len: int,
    streams: list[int],
    *,
    repeats: int,
    as_json: bool,
) -> None:
    """On random tokens, without the prefix cache."""
    with LLM(model, **engine | {"enable_prefix_caching": False}) as llm:
        stats = llm.stats()
        needed = max(input_len + 1, _DECODE_PROMPT_TOKENS + output_len + 1)
        if needed > (limit := min(stats["max_model_len"], stats["kv_cache_tokens"])):
            raise OptionError(
                f"The runs need {needed} tokens of context, but there are {limit}. Lower --input-len or --output-len."
            )
        rows = {f"prefill {input_len}": 0} | {f"decode, {n} stream{'s' * (n > 1)}": n for n in streams}
        rates: dict[str, list[float]] = {name: [] for name in rows}
        _time(llm, stats["vocab_size"], 1, input_len, 1)  # commits the working memory
        with progress_bar("Measuring", repeats * len(rows)) as advance:
            for _ in range(repeats):
                for name, num_streams in rows.items():
                    rates[name].append(_rate(llm, stats["vocab_size"], num_streams, input_len, output_len))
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


def _rate(llm: LLM, vocab_size: int, num_streams: int, input_len: int, output_len: int) -> float:
    """Prefill for 0 streams. Decode is a whole run less one that stops at its first token."""
    if not num_streams:
        return input_len / _time(llm, vocab_size, 1, input_len, 1)
    first = _time(llm, vocab_size, num_streams, _DECODE_PROMPT_TOKENS, 1)
    whole = _time(llm, vocab_size, num_streams, _DECODE_PROMPT_TOKENS, 1 + output_len)
    return num_streams * output_len / (whole - first if whole > first else whole)


def _time(llm: LLM, vocab_size: int, num_prompts: int, prompt_tokens: int, max_tokens: int) -> float:
    prompts = [random.Random(index).choices(range(vocab_size), k=prompt_tokens) for index in range(num_prompts)]
    params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=max_tokens, ignore_eos=True)
    started = time.perf_counter()
    llm.generate(prompts, params, use_tqdm=False)
    return time.perf_counter() - started
