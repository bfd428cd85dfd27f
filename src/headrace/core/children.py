"""Starts a function of this package in another process, and frames what the two say to each other."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

LENGTH_BYTES = 8


def reserve_standard_streams() -> None:
    """Where one is closed, a descriptor for a child could get its number, and be replaced there."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(descriptor)


def start_child(
    module: str, argument: str, descriptors: Sequence[int], environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Calls the module's `main(argument)`. The user's script is not imported again, so it needs no guard.

    The child has a session of its own, so that Ctrl-C or a signal to the group leaves it to finish what is running.
    The current folder stays off its path: a checkpoint's code could lie there.
    """
    bootstrap = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import main; main(sys.argv[1])"
    return subprocess.Popen(
        [sys.executable, "-c", bootstrap, argument, *filter(None, sys.path)],
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **(environment or {})},
        start_new_session=True,
    )


def how_it_ended(status: int) -> str:
    return f"by signal {-status}" if status < 0 else f"with status {status}"


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(LENGTH_BYTES, "little") + message
