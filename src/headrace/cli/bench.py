"""`headrace bench`."""

import json
from typing import Annotated, Any

import typer

from headrace.cli.flags import OptionalModelArgument, engine_flags
from headrace.core.errors import OptionError


def _remote(description: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=description, rich_help_panel="With --url", **settings)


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
    chat: Annotated[bool, _remote("Use /v1/chat/completions, not /v1/completions.", "--chat")] = False,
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
        from headrace.cli.bench_local import Work, profile_model, time_model

        rows = {f"prefill {input_len}": Work(1, input_len, 0)}
        rows |= {f"decode, {n} stream{'s' * (n > 1)}": Work(n, context_len, output_len) for n in streams}
        # Random tokens soon repeat, so drafts would flatter the figures.
        drafts = engine.get("speculative_config") or {"method": "none"}
        options = engine | {"enable_prefix_caching": False, "speculative_config": drafts}
        if profile:
            profile_model(model, options, rows, as_json=as_json)
        else:
            time_model(model, options, rows, repeats=repeats, as_json=as_json)
    else:
        raise OptionError("There is nothing to measure. Name a model, or a server with --url.")
