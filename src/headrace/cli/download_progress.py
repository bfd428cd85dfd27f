"""Shows a pull's progress on standard error: as a bar on a terminal, and as a line for each tenth in a log."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

from headrace.cli.terminal_text import printable, tell
from headrace.core.progress import progress_bar
from headrace.core.resources import format_bytes
from headrace.weights.download import Progress, Watcher

_MIN_BYTES = 10**7  # smaller files pass unseen


@contextmanager
def showing_downloads() -> Iterator[Watcher]:
    with ExitStack() as bar:
        shows: dict[str, Watcher] = {}  # by file

        def on_progress(progress: Progress) -> None:
            if progress.total < _MIN_BYTES:
                return
            if progress.filename not in shows:
                bar.close()
                if progress.completed:
                    tell(f"Resuming {progress.filename} at {_amount(progress)}.")
                shows[progress.filename] = _bar(progress, bar) if sys.stderr.isatty() else _lines(progress)
            shows[progress.filename](progress)
            if progress.completed == progress.total:
                bar.close()

        yield on_progress


def _bar(first: Progress, stack: ExitStack) -> Watcher:
    advance = stack.enter_context(progress_bar(printable(first.filename), first.total))
    started, latest = monotonic(), 0

    def show(progress: Progress) -> None:
        nonlocal latest
        speed = max(0, progress.completed - first.completed) / max(monotonic() - started, 1e-3)
        advance(progress.completed - latest, f"{_amount(progress)}, {format_bytes(speed)}/s")
        latest = progress.completed

    return show


def _lines(first: Progress) -> Watcher:
    latest = 10 * first.completed // first.total

    def show(progress: Progress) -> None:
        nonlocal latest
        if (tenths := 10 * progress.completed // progress.total) != latest:
            tell(f"{progress.filename}: {10 * tenths}%, {_amount(progress)}")
        latest = tenths

    return show


def _amount(progress: Progress) -> str:
    return f"{format_bytes(progress.completed)} of {format_bytes(progress.total)}"
