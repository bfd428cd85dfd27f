"""`headrace bench --profile`: where a step's time goes, beside what this machine could do."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from headrace.backends.cpu import _native
from headrace.backends.cpu.backend import CpuBackend
from headrace.core.errors import OptionError
from headrace.core.options import MAX_TOKENS
from headrace.core.request import Request
from headrace.engine.core import EngineCore
from headrace.tools.peaks import Peaks


def profile(engine: EngineCore, peaks: Peaks, requests: list[Request], num_steps: int) -> dict[str, dict[str, float]]:
    """By kind of op, for the mean step: of the prompts, or of `num_steps` after all are read."""
    backend, scheduler = cpu_backend_of(engine), engine.scheduler
    for request in requests:
        engine.add(replace(request, max_tokens=MAX_TOKENS) if num_steps else request)
    while num_steps and any(len(one.token_ids) == one.num_prompt_tokens for one in scheduler.sequences.values()):
        engine.step()
    backend.take_profile(enabled=True)
    started, count = time.perf_counter(), 0
    while scheduler.sequences and (count < num_steps or not num_steps):
        engine.step()
        count += 1
    total, works = time.perf_counter() - started, backend.take_profile(enabled=False)
    for request in requests:
        engine.abort(request.id)

    def row(seconds: float, *parts: _native.Work) -> dict[str, float]:
        return {
            "milliseconds": 1e3 * seconds / max(1, count),
            "share": seconds / total,
            "barriers": sum(work.num_barriers for work in parts) / max(1, count),
            "bytes_per_second": sum(work.bytes for work in parts) / seconds,
            "products_per_second": sum(sum(work.products) for work in parts) / seconds,
            "share_of_limit": sum(map(peaks.least_seconds, parts)) / seconds,
        }

    rows = {name: row(work.seconds, work) for name, work in sorted(works.items(), key=lambda item: -item[1].seconds)}
    outside = total - sum(work.seconds for work in works.values())
    return rows | {"Python": row(outside), "all": row(total, *works.values())}


def table(title: str, rows: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    yield f"\n{title:<26}{'ms/step':>9}{'share':>8}{'barriers':>10}{'GB/s':>8}{'G mul/s':>9}{'of limit':>10}"
    for name, row in rows.items():
        line = f"  {name:<24}{row['milliseconds']:>9.2f}{row['share']:>8.1%}{row['barriers']:>10.0f}"
        if limit := row["share_of_limit"]:
            line += f"{row['bytes_per_second'] / 1e9:>8.1f}{row['products_per_second'] / 1e9:>9.1f}{limit:>10.0%}"
        yield line


def cpu_backend_of(engine: EngineCore) -> CpuBackend:
    if not isinstance(engine.backend, CpuBackend):
        raise OptionError(
            "--profile needs the cpu back end in one process. Leave --backend and the parallel sizes out."
        )
    return engine.backend
