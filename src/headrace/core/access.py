"""Who may read a file."""

import contextlib
import os
import shutil
import stat
from pathlib import Path


def copy_access(old: Path, new: Path) -> None:
    """Gives `new`, which is to replace `old`, its owner, group, mode and access list, or less where that is refused."""
    state = old.stat()
    for owner, group in ((-1, state.st_gid), (state.st_uid, -1)):  # only root may give a file away
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    with contextlib.suppress(OSError):  # some file systems have no modes
        shutil.copystat(old, new)
        if new.stat().st_gid != state.st_gid:
            new.chmod(stat.S_IMODE(state.st_mode) & ~stat.S_IRWXG)
