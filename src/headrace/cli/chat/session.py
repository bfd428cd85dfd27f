"""A chat's loop. Standard output gets the replies, and standard error all else."""

import io
import sys
from collections.abc import Callable
from contextlib import closing
from typing import cast

from headrace.cli.chat import slash_commands
from headrace.cli.chat.client import ChatClient, Message
from headrace.cli.chat.conversation import Conversation, is_overflow
from headrace.cli.chat.images import read_image
from headrace.cli.generation import report_cut
from headrace.cli.terminal_text import printable, tell, write
from headrace.core.errors import HeadraceError, RequestError
from headrace.core.sampling_params import SamplingParams
from headrace.core.text_files import open_text, text_lines

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"


class Session:
    def __init__(self, client: ChatClient, system: str | None, params: SamplingParams) -> None:
        self._client, self._params = client, params
        self._conversation = Conversation(system)
        self._images: list[Message] = []  # for the next message
        self._has_ended = False

    def run_typed(self, read: Callable[[], str]) -> None:
        tell(f"Talking with {self._client.name}. /help lists the commands, and Ctrl-D ends the chat.")
        while not self._has_ended:
            try:
                text = read()
                if meant := slash_commands.meant_by(text):
                    tell(f"There is no command {text.split()[0]}. Did you mean {meant}?")
                elif text:
                    self._take(text)
            except KeyboardInterrupt:
                tell("Ctrl-D or /exit ends the chat.")
            except EOFError:
                return
            except HeadraceError as error:
                tell(f"error: {error}")

    def run_piped(self) -> None:
        """Each line is a message."""
        try:
            for _, line in text_lines(open_text(cast(io.BufferedReader, sys.stdin.buffer))):
                try:
                    self._take(line.strip())
                except HeadraceError as error:
                    if error.code == "server_unreachable":
                        raise
                    tell(f"error: {error}")
                if self._has_ended:
                    return
        except UnicodeDecodeError:
            raise RequestError("Standard input is not Unicode text. Save it as UTF-8.") from None

    def _take(self, text: str) -> None:
        match slash_commands.parse(text):
            case "/help", _:
                print(slash_commands.help_text(), file=sys.stderr)
            case "/exit", _:
                self._has_ended = True
            case "/clear", _:
                self._conversation.turns.clear()
                self._images.clear()
                tell("The conversation is forgotten.")
            case "/system", "":
                tell(self._conversation.system or "No system message is set. /system TEXT sets one.")
            case "/system", argument:
                self._conversation.system = None if argument in ('""', "''") else argument
                tell(f"The system message is {'set' if self._conversation.system else 'removed'}.")
            case "/image", argument:
                self._attach(argument)
            case _:
                self._ask(text)

    def _attach(self, argument: str) -> None:
        image, text = read_image(argument)
        self._client.measure([{"role": "user", "content": [*self._images, image]}])  # which explains a bad one now
        self._images.append(image)
        if text:
            self._ask(text)
        else:
            tell("The image will go with your next message.")

    def _ask(self, text: str) -> None:
        """A message that gets no reply changes nothing."""
        conversation, turns = self._conversation, self._conversation.turns
        content = [*self._images, {"type": "text", "text": text}] if self._images else text
        question = {"role": "user", "content": content}
        num_dropped = conversation.num_to_drop(question, self._client, self._params.max_tokens)
        while True:
            try:
                reply = self._show_reply(conversation.messages(question, num_dropped), num_dropped)
                break
            except HeadraceError as error:
                if not is_overflow(error) or num_dropped == len(turns):
                    if self._images:  # they may be the cause, and would spoil every later message
                        self._images.clear()
                        tell("The message was not sent, and its images are no longer attached.")
                    raise
                num_dropped += (len(turns) - num_dropped + 1) // 2  # the server could not measure it
        if reply is not None:
            conversation.turns = [*turns[num_dropped:], (question, {"role": "assistant", "content": reply})]
            self._images.clear()

    def _show_reply(self, messages: list[Message], num_dropped: int) -> str | None:
        """As much as came before Ctrl-C. None if that was nothing."""
        pieces: list[str] = []
        cut_after_tokens, is_stopped, is_thinking = None, False, False
        try:
            with closing(self._client.reply(messages)) as deltas:
                for text, reasoning, cut_after_tokens in deltas:  # noqa: B007
                    if num_dropped and not pieces:
                        oldest = f"{num_dropped} oldest turns are" if num_dropped > 1 else "oldest turn is"
                        tell(f"The context is full, so the {oldest} dropped.")
                    pieces.append(text)
                    if reasoning and sys.stdout.isatty():
                        is_thinking = True
                        print(_DIM + printable(reasoning) + _PLAIN, end="", flush=True)
                    if text:
                        write("\n\n" * is_thinking + text)
                        is_thinking = False
        except KeyboardInterrupt:
            is_stopped = True
        finally:
            write("\n" * bool(pieces or is_stopped))
        if is_stopped:
            tell("The reply is stopped.")
        elif cut_after_tokens is not None:
            report_cut("The reply", cut_after_tokens, self._params)
        elif not any(pieces):
            tell("The model's reply is empty.")
        return None if is_stopped and not any(pieces) else "".join(pieces)
