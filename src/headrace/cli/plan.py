"""`headrace plan`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from headrace.cli.flags import ModelArgument, engine_flags
from headrace.core.checks import Checker
from headrace.core.errors import OptionError
from headrace.core.options import EngineOptions
from headrace.core.resources import format_bytes

if TYPE_CHECKING:
    from headrace.tools.split_plan import RankPlan

_TITLES = (
    "Rank",
    "Layers",
    "Query heads",
    "KV heads",
    "Experts",
    "Weights",
    "Cache",
    "Cache tokens",
    "Cache/token",
    "Receives/token",
)


@engine_flags
def plan(
    model: ModelArgument,
    memory_gb: Annotated[
        float | None, typer.Option(help="Each rank's memory. Default: they share this machine's.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with each run as its first and its end.")
    ] = False,
    *,
    engine: dict[str, Any],
) -> None:
    """Show what each rank of a split would hold and exchange, without reading the weights."""
    from headrace.loading.model import Model
    from headrace.tools.split_plan import plan_split

    if memory_gb is not None:
        Checker(OptionError).number("--memory-gb", memory_gb, 0.001, 1e6)
    described = Model(EngineOptions.from_keywords({"model": model, **engine, "skip_memory_check": True}))
    planned = plan_split(described, None if memory_gb is None else int(memory_gb * 1e9))
    if as_json:
        print(json.dumps(asdict(planned), default=lambda run: [run.start, run.stop]))
        return
    rows = [_TITLES, *((str(index), *_cells(rank)) for index, rank in enumerate(planned.ranks))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.rjust, row, widths)))
    print(f"\nAll ranks together receive {sum(rank.bytes_per_token for rank in planned.ranks) / 1e3:,.1f} kB a token.")
    if (count := planned.num_replicas) > 1:
        num_bytes = count * sum(rank.weight_bytes + rank.kv_cache_bytes for rank in planned.ranks)
        print(f"That is one replica. All {count} hold {format_bytes(num_bytes)} of weights and cache.")
    for hint in planned.hints:
        print(f"Hint: {hint}")


def _cells(rank: "RankPlan") -> list[str]:
    runs = rank.layers, rank.query_heads, rank.kv_heads, rank.experts
    return [
        *(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) if run else "-" for run in runs),
        format_bytes(rank.weight_bytes),
        format_bytes(rank.kv_cache_bytes),
        f"{rank.kv_cache_tokens:,}",
        *(f"{size / 1e3:,.1f} kB" for size in (rank.kv_cache_bytes_per_token, rank.bytes_per_token)),
    ]
