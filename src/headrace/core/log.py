"""The package's logger. It writes to standard error until the application configures logging itself."""

import contextlib
import logging
import os
import sys
import time

logger = logging.getLogger("headrace")

_QUIET_SECONDS = 600
_quiet_until: dict[str, float] = {}


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            with contextlib.suppress(OSError, ValueError):  # a closed standard error must not stop the work
                print(f"headrace: {self.format(record)}", file=sys.stderr, flush=True)


def log_rarely(message: str, *arguments: object) -> None:
    """A warning that clients can cause at will. Each such message is written at most once in ten minutes."""
    now = time.monotonic()
    if now >= _quiet_until.get(message, 0):
        _quiet_until[message] = now + _QUIET_SECONDS
        logger.warning(message, *arguments)


logger.addHandler(_Fallback())
_level = logging.getLevelName(os.environ.get("HEADRACE_LOG_LEVEL", "INFO").upper())
logger.setLevel(_level if isinstance(_level, int) else logging.INFO)
