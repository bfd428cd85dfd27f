"""A folder that appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.core.errors import OptionError


@contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """Yields a hidden sibling to write in. A killed run leaves only that, and the next run clears it."""
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or os.path.ismount(folder) or any(folder.iterdir())):
            raise OptionError(f"{name} already exists, and nothing is ever overwritten. Name a new folder.")
        partial = folder.with_name(f".{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        lock = os.open(partial, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError as error:
        raise OptionError(f"Cannot write beside {name}: {error.strerror}. Name another folder.") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise OptionError(f"Another run is writing {name}. Wait for it, or name another folder.") from None
    try:
        shutil.rmtree(partial / "files", ignore_errors=True)
        (partial / "files").mkdir()
        yield partial / "files"
        (partial / "files").rename(folder)
    except OSError as error:
        raise OptionError(f"Cannot write {name}: {error.strerror}. Make room, or name another folder.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(lock)
