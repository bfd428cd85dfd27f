"""Progress bars, on standard error."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(
    description: str, total: float, *, enabled: bool = True, delay: float = 0
) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, note="")`. It draws from the caller's thread, so it takes no core from the kernels.

    Work that ends within `delay` seconds shows no bar, and does not wait for the library that draws it.
    """
    with ExitStack() as stack:
        bar: Any = None
        done, due = 0.0, time.monotonic() + (delay if enabled else math.inf)

        def advance(amount: float, note: str = "") -> None:
            nonlocal bar, done, due
            done += amount
            if is_due := time.monotonic() >= due:
                bar, due = bar or stack.enter_context(_new_bar(description, total)), time.monotonic() + _REDRAW_SECONDS
            if bar:
                bar.update(bar.task_ids[0], completed=done, note=note, refresh=is_due)

        advance(0)
        yield advance


def _new_bar(description: str, total: float) -> Any:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(description, total=total, note="")
    return bar
