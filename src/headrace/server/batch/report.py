"""What `run-batch` tells of its progress: a bar on a terminal, lines in a log, and a summary at the end."""

import asyncio
import datetime
import sys
import time

from headrace.core.log import logger
from headrace.core.progress import progress_bar
from headrace.server.batch.tally import Tally

_REDRAW_SECONDS = 0.2
_FIRST_LOG_SECONDS, _LOG_SECONDS = 1.0, 30.0  # the time between lines doubles from the one to the other
_MAX_LISTED = 20


class Report:
    """The rate counts only this run's rows, and not those that `tally` has already from the journal."""

    def __init__(self, tally: Tally, num_lines: int, unit: str) -> None:
        self._tally = tally
        self._num_lines = num_lines
        self._unit = unit.lower()
        self._num_kept = tally.num_rows
        self._began = time.monotonic()

    async def follow(self) -> None:
        """Until it is cancelled."""
        if sys.stderr.isatty():
            await self._draw()
        seconds = _FIRST_LOG_SECONDS
        try:
            while True:
                self._log_progress()
                await asyncio.sleep(seconds)
                seconds = min(2 * seconds, _LOG_SECONDS)
        finally:
            self._log_progress()

    def summarise(self, output_name: str, first_error: str | None) -> None:
        tally = self._tally
        logger.info("Wrote %d rows to %s, of which %d are errors.", tally.num_rows, output_name, len(tally.failed))
        logger.info(
            "They have %d prompt tokens, of which %d (%.0f%%) were cache hits, and %d output tokens. The run took %s.",
            *(tally.num_prompt_tokens, tally.num_cached_tokens),
            100 * tally.num_cached_tokens / max(1, tally.num_prompt_tokens),
            *(tally.num_output_tokens, _clock(time.monotonic() - self._began)),
        )
        if tally.failed:
            logger.warning("%d failed: %s. %s", len(tally.failed), self._listed(tally.failed), first_error)
        if tally.cut:
            logger.warning(
                "%d were cut by the limit on tokens or by the context: %s. See --max-tokens.",
                *(len(tally.cut), self._listed(tally.cut)),
            )

    async def _draw(self) -> None:
        with progress_bar("Running", self._num_lines) as advance:
            num_shown = 0
            try:
                while True:
                    advance(self._tally.num_rows - num_shown, self._counts())
                    num_shown = self._tally.num_rows
                    await asyncio.sleep(_REDRAW_SECONDS)
            finally:
                advance(self._tally.num_rows - num_shown, self._counts())

    def _log_progress(self) -> None:
        num_left, rate = self._num_lines - self._tally.num_rows, self._rate()
        logger.info("Running: %s%s.", self._counts(), f", {_clock(num_left / rate)} left" if rate else "")

    def _counts(self) -> str:
        rate, num_failed = self._rate(), len(self._tally.failed)
        failed = f" ({num_failed} failed)" if num_failed else ""
        speed = f", {rate:.{0 if rate >= 100 else 2 if rate >= 0.1 else 4}f} rows/s" if rate else ""
        return f"{self._tally.num_rows} of {self._num_lines} rows{failed}{speed}"

    def _rate(self) -> float:
        return (self._tally.num_rows - self._num_kept) / max(time.monotonic() - self._began, 1e-3)

    def _listed(self, numbers: list[int]) -> str:
        rest = f" and {len(numbers) - _MAX_LISTED} more" if len(numbers) > _MAX_LISTED else ""
        return f"{self._unit}{'s' * (len(numbers) > 1)} {', '.join(map(str, sorted(numbers)[:_MAX_LISTED]))}{rest}"


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
