"""Private copies of adapters. One is read whenever it gets a slot, and a trainer may have rewritten it by then."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from headrace.core.adapters import AdapterRef
from headrace.weights.adapters.folder import AdapterFiles
from headrace.weights.stored import changed

_PREFIX = "headrace-adapters-"


class AdapterCopies:
    """They lie in one temporary folder, for one thread at a time."""

    def copy(self, ref: AdapterRef) -> AdapterRef:
        """The copy lasts as long as the object that is returned."""
        original = AdapterFiles.find(os.fsdecode(ref.folder))
        folder = self.new_folder()
        try:
            for file in (original.config, original.weights):
                shutil.copyfile(file.real_path, folder / file.path.name)
            files = AdapterFiles.find(str(folder))
            if files.digest() != ref.digest:
                raise changed(original.weights.path.parent)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        copied = replace(ref, folder=os.fsencode(folder), version=files.version())
        weakref.finalize(copied, shutil.rmtree, folder, ignore_errors=True)
        return copied

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    @cached_property
    def _folder(self) -> str:
        """Its lock tells other servers, and systemd's cleaner of old files, that it is in use."""
        for other in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                if any(other.iterdir()):  # an empty one may be about to get its lock
                    _remove(other, _lock(other))  # a killed server has left it
        folder = tempfile.mkdtemp(prefix=_PREFIX)
        weakref.finalize(self, _remove, Path(folder), _lock(Path(folder)))
        return folder


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)
