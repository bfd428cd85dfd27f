"""Runs the command in a pseudo-terminal, which is its controlling one, so that Ctrl-C is a real signal."""

import contextlib
import os
import select
import subprocess
import sys
import termios

from support.commands import command_line

_MARKS_PASTES, _ASKS_FOR_CURSOR = "\x1b[?2004h", b"\x1b[6n"
_TAKE_TERMINAL = (
    "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
)


class Terminal:
    def __init__(self, *arguments, env=None):
        self._ours, theirs = os.openpty()
        settings = termios.tcgetattr(theirs)
        settings[1] &= ~termios.OPOST  # so that a line ends as the program ended it
        termios.tcsetattr(theirs, termios.TCSANOW, settings)
        self.process = subprocess.Popen(
            [sys.executable, "-S", "-c", _TAKE_TERMINAL, *command_line(*arguments)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"} | (env or {}),
            start_new_session=True,
        )
        os.close(theirs)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def until(self, text):
        """All that the program has written since the last call, up to the end of `text`. The deadline ends a hang."""
        while (at := self._unread.find(text.encode())) < 0:
            data = b""
            if select.select([self._ours], [], [], 120)[0]:
                with contextlib.suppress(OSError):  # the program has ended
                    data = os.read(self._ours, 1 << 16)
            assert data, f"{text!r} never came after {self._unread.decode(errors='replace')!r}"
            self.press("\x1b[1;1R" * data.count(_ASKS_FOR_CURSOR))
            self._unread += data
        end = at + len(text.encode())
        seen, self._unread = self._unread[:end].decode(), self._unread[end:]
        assert "Traceback" not in seen, seen
        return seen

    def until_prompt(self):
        return self.until(_MARKS_PASTES)

    def enter(self, keys):
        """What is shown up to the next prompt."""
        self.press(keys + "\r")
        return self.until_prompt()
