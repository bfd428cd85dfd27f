"""Writes a file that appears whole or not at all."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from headrace.core.access import copy_access


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """The new file is at no time more readable than the old."""
    unfinished = path.with_name(f".headrace-{secrets.token_hex(8)}")
    is_new = not path.exists()
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if is_new else 0o600), "wb") as file:
            if not is_new:
                copy_access(path, unfinished)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
