"""Progress bars, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(description: str, total: float, *, enabled: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, note="")`. It draws from the caller's thread, so it takes no core from the kernels."""
    if not enabled:
        yield lambda amount, note="": None
        return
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
    task = bar.add_task(description, total=total, note="")
    drawn = 0.0

    def advance(amount: float, note: str = "") -> None:
        nonlocal drawn
        due = time.monotonic() - drawn >= _REDRAW_SECONDS
        bar.update(task, advance=amount, note=note, refresh=due)
        if due:
            drawn = time.monotonic()

    with bar:
        yield advance
