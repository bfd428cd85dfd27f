"""The package's logger. It writes to standard error until the application configures logging itself."""

import contextlib
import logging
import os
import sys

logger = logging.getLogger("headrace")


class _Fallback(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logger.handlers == [self]:
            with contextlib.suppress(OSError, ValueError):  # a closed standard error must not stop the work
                print(f"headrace: {self.format(record)}", file=sys.stderr, flush=True)


logger.addHandler(_Fallback())
_level = logging.getLevelName(os.environ.get("HEADRACE_LOG_LEVEL", "INFO").upper())
logger.setLevel(_level if isinstance(_level, int) else logging.INFO)
