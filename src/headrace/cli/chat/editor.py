"""Reads a chat's messages from a terminal, with prompt_toolkit."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from headrace.cli.chat import slash_commands
from headrace.cli.terminal_text import tell

_HISTORY_HEADER = b"# Headrace's chat history, format 1. Each line of a message follows a plus sign.\n"


class LineEditor:
    def __init__(self, *, keeps_history: bool) -> None:
        commands = dict.fromkeys(slash_commands.COMMANDS) | {"/image": PathCompleter(expanduser=True)}
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_key_bindings(),
            history=_open_history() if keeps_history else InMemoryHistory(),
            completer=NestedCompleter.from_nested_dict(commands),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),  # standard output may be a file, for the replies alone
        )

    def read(self) -> str:
        """It raises EOFError for Ctrl-D, and KeyboardInterrupt for Ctrl-C."""
        text = self._session.prompt().rstrip()
        return text.lstrip("\n") if "\n" in text else text.lstrip()  # the first line of pasted code keeps its indent


def _key_bindings() -> KeyBindings:
    """A terminal marks a paste only while it is asked to, and some never do. An unmarked one is a burst of keys."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    @keys.add("c-j", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer, waiting = event.current_buffer, event.key_processor.input_queue
        waiting.extend(event.app.input.read_keys())
        if event.key_sequence[0].key == Keys.Enter and waiting and waiting[0].key == Keys.ControlJ:
            waiting.popleft()
        following = "".join(press.data for press in waiting if press.key != Keys.CPRResponse)
        next_line = (*following.splitlines(), "")[0]
        is_text = next_line.expandtabs().isprintable() and not any(map(slash_commands.parse, (buffer.text, next_line)))
        if following and is_text:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def begin_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=~is_searching)
    def complete(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.complete_state:
            buffer.complete_next()
        elif buffer.text.startswith("/") and "\n" not in buffer.text:
            buffer.start_completion(select_first=True)
        else:
            buffer.insert_text("\t")

    return keys


class _History(FileHistory):
    """A full disk, or a file that has gone, does not end the chat."""

    def load_history_strings(self) -> Iterator[str]:
        with contextlib.suppress(OSError):
            yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError, UnicodeError):
            _make_private(Path(os.fsdecode(self.filename)))
            super().store_string(string)


def _open_history() -> History:
    folder = os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
    try:
        _make_private(path := Path(folder, "headrace", "chat_history"))
    except OSError as error:
        tell(f"What you type is not kept for later chats, since {error.filename} cannot be written: {error.strerror}.")
        return InMemoryHistory()
    return _History(path)


def _make_private(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(b"" if file.tell() else _HISTORY_HEADER)
