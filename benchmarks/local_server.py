"""`headrace serve` as a child process, on a free loopback port."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class LocalServer:
    url: str
    processes: list[psutil.Process]  # the server's own, and then its engine's
    log: Path


@contextmanager
def local_server(
    model: str, *flags: object, max_files: int | None = None, python: str = sys.executable
) -> Iterator[LocalServer]:
    command = [python, "-m", "headrace", "serve", model, "--port", 0, "--disable-uvicorn-access-log", *flags]
    if max_files:
        command = ["sh", "-c", f'ulimit -n {max_files} && exec "$@"', "sh", *command]
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process,
    ):
        try:
            log = Path(file.name)
            while not (announced := re.search(r"at (http://[\d.:]+),", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            own = psutil.Process(process.pid)
            yield LocalServer(announced[1], [own, *own.children(recursive=True)], log)
        finally:
            process.kill()
