"""`headrace doctor`."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.core.errors import HeadraceError
from headrace.core.resources import format_bytes

if TYPE_CHECKING:
    from headrace.tools.doctor.machine import Machine
    from headrace.tools.doctor.speed import Speeds

_SECONDS = 30  # after which no measurement is begun, so that the command ends within a minute


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON that names no user, host or path.")] = False,
) -> None:
    """Describe this machine, time the kernels on it, and check that it gives the pinned bits."""
    deadline = time.monotonic() + _SECONDS
    from headrace.tools.doctor import bits, speed
    from headrace.tools.doctor.machine import Machine

    def show(lines: Iterator[str]) -> None:
        if not as_json:
            print(*lines, sep="\n", flush=True)

    machine = Machine.describe()
    show(_machine_lines(machine))
    differing = {isa: bits.differing_cases(isa, machine.threads.prefill) for isa in machine.usable_isas}
    show(_bits_lines(differing))
    speeds = speed.measure(machine.isa, machine.threads, deadline)
    show(_speed_lines(speeds))
    if as_json:
        pinned = {isa: {"same": not cases, "differing_cases": cases} for isa, cases in differing.items()}
        print(json.dumps({"machine": asdict(machine), "pinned_bits": pinned, "speed": asdict(speeds)}, indent=2))
    if wrong := [isa for isa, cases in differing.items() if cases]:
        right = [isa for isa in differing if isa not in wrong]
        remedy = f"Set HEADRACE_ISA={right[0]}, and report" if right and machine.isa in wrong else "Report"
        raise HeadraceError(
            f"The {', '.join(wrong)} kernels do not give the pinned bits. "
            f"{remedy} this with the output of `headrace doctor --json`."
        )


def _machine_lines(machine: "Machine") -> Iterator[str]:
    facts = {
        "Headrace": f"{machine.headrace}, on Python {machine.python} and {machine.system}",
        "Processor": machine.processor,
        "Kernels": f"{machine.isa} (usable: {', '.join(machine.usable_isas)})",
        "Cores": f"{machine.num_cores} (efficiency cores: {machine.num_efficiency_cores}, NUMA nodes: "
        f"{machine.num_numa_nodes}, last-level caches: {machine.num_last_level_caches})",
        "Threads": f"{machine.threads.prefill} for prefill, {machine.threads.decode} for decode",
        "Load": f"{machine.load_average} over the last minute; other work lowers the speeds below",
        "Memory": f"{format_bytes(machine.available_memory_bytes)} available of "
        f"{format_bytes(machine.memory_bytes)} (huge pages: {machine.huge_pages})",
    }
    return (f"{name:<13}{fact}" for name, fact in facts.items())


def _bits_lines(differing: dict[str, list[str]]) -> Iterator[str]:
    for index, (isa, cases) in enumerate(differing.items()):
        verdict = f"DIFFERENT in: {'; '.join(cases)}" if cases else "the same"
        yield f"{'' if index else 'Pinned bits':<13}{isa}: {verdict}"


def _speed_lines(speeds: "Speeds") -> Iterator[str]:
    yield f"\n{speeds.peaks}"
    yield f"\n{'Kernel':<20}{'rows':>6}{'GB/s':>8}{'G mul/s':>9}{'of limit':>10}"
    for row in speeds.kernels:
        rates = f"{row.bytes_per_second / 1e9:>8.1f}{row.products_per_second / 1e9:>9.1f}"
        yield f"{row.kernel:<20}{row.rows:>6}{rates}{row.share_of_limit:>10.0%}"
    yield f"\n{'Threads, at 4 bits':<20}{'prefill, G mul/s':>18}{'decode, GB/s':>15}"
    for one in speeds.by_threads:
        rates = f"{one.prefill_products_per_second / 1e9:>18.1f}{one.decode_bytes_per_second / 1e9:>15.1f}"
        yield f"{one.num_threads:<20}{rates}"
    if not speeds.is_complete:
        yield "\nThe time ran out, so the other rows were left out."
