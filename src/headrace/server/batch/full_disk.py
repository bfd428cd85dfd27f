"""What `run-batch` says when it cannot write."""

import tempfile
from pathlib import Path

from headrace.core.errors import HeadraceError


def no_room(folder: Path, error: OSError) -> HeadraceError:
    return HeadraceError(
        f"Cannot write in {folder}: {error.strerror}. Make room, and the same command goes on from the rows that are "
        "finished."
    )


def no_temporary_room(error: OSError) -> HeadraceError:
    """If no folder is usable at all, `error` lists those that were tried."""
    return HeadraceError(
        f"Cannot write in {tempfile.tempdir or 'any temporary folder'}: {error.strerror}. Make room, or set TMPDIR."
    )
