"""A folder that appears whole or not at all, and that no more people can read than its source."""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from headrace.core.access import copy_access
from headrace.core.errors import OptionError
from headrace.weights.stored import StoredFile


@contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """Yields a hidden sibling to write in. A killed run leaves only that, and the next run clears it."""
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        if os.path.lexists(folder) and (not folder.is_dir() or os.path.ismount(folder) or any(folder.iterdir())):
            raise OptionError(f"{name} already exists, and nothing is ever overwritten. Name a new folder.")
        partial = folder.with_name(f".{folder.name}.partial")
        partial.mkdir(mode=0o700, parents=True, exist_ok=True)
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
        if folder.exists():  # an empty one, which someone may have closed for this purpose
            copy_access(folder, partial / "files")
        yield partial / "files"
        (partial / "files").rename(folder)
    except OSError as error:
        raise OptionError(f"Cannot write {name}: {error.strerror}. Make room, or name another folder.") from None
    finally:
        shutil.rmtree(partial / "files", ignore_errors=True)
        with suppress(OSError):  # anything else in it is not ours
            partial.rmdir()
        os.close(lock)


def limit_access(folder: Path, sources: Sequence[StoredFile]) -> None:
    """Closes `folder` and its files to the group or to others, if any source file or its folder is closed to them."""
    group, closed = folder.stat().st_gid, 0
    for source in sources:
        for path, permission in ((source.real_path, stat.S_IROTH), (source.path.parent, stat.S_IXOTH)):
            state = path.stat()
            is_open_to_others = state.st_mode & permission
            is_open_to_group = state.st_mode & permission << 3 if state.st_gid == group else is_open_to_others
            closed |= (0 if is_open_to_others else stat.S_IRWXO) | (0 if is_open_to_group else stat.S_IRWXG)
    for path in (*folder.rglob("*"), folder) if closed else ():
        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~closed)
