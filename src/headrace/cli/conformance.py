"""`headrace conformance`."""

import traceback
from typing import Annotated

import typer

from headrace.core.errors import HeadraceError, ModelError
from headrace.core.options import EngineOptions


def conformance(
    backend: Annotated[str, typer.Argument(help="cpu, torch, or a plug-in's name.")],
    device: Annotated[str, typer.Option(help="Default: the plug-in's own.")] = "auto",
    dtype: Annotated[str, typer.Option(help="float32 is checked closely, and auto or a 16-bit type roughly.")] = "auto",
) -> None:
    """Check a back end against the reference, on tiny random models of every kind."""
    from headrace.backends.choice import choose_backend
    from headrace.tools.conformance import CASES, check

    options = EngineOptions(model="conformance", backend=backend, device=device, dtype=dtype)
    choose_backend(options).limits(0)
    failed = []
    for name, case in CASES.items():
        try:
            error, limit = check(case, options)
            verdict = f"{'passed' if error <= limit else 'FAILED'}, with an error of {error:.1e} (limit {limit:g})"
        except ModelError as refusal:
            verdict = f"declined: {refusal}"
        except Exception:  # a plug-in's, whose author wants to see the other cases too
            verdict = f"FAILED:\n{traceback.format_exc()}"
        print(f"{name:<19}{verdict}", flush=True)
        failed += [name] * verdict.startswith("FAILED")
    if failed:
        raise HeadraceError(f"{len(failed)} of {len(CASES)} cases have failed: {', '.join(failed)}.")
