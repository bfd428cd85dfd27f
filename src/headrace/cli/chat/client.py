"""What a chat needs of the model that answers."""

from collections.abc import Generator
from typing import Any, NamedTuple, Protocol

Message = dict[str, Any]


class Size(NamedTuple):
    num_tokens: int
    context_length: int


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""  # where a server has told it from the text
    cut_after_tokens: int | None = None  # in the last one, if a limit has ended the reply


class ChatClient(Protocol):
    """Both methods may raise an error with the code `context_length_exceeded`."""

    name: str

    def measure(self, messages: list[Message]) -> Size | None:
        """None if the server cannot tell."""

    def reply(self, messages: list[Message]) -> Generator[Delta, None, None]:
        """Closing it stops the model."""
