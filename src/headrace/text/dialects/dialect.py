"""The record that a dialect's file declares as DIALECT."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.text.grammar import Grammars
from headrace.text.reply_parser import ReplyParser
from headrace.text.thoughts import Thinking, ThoughtBlock
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import Toolbox


@dataclass(frozen=True, kw_only=True)
class Dialect:
    matches: Callable[[str], bool]  # whether a chat template's source is in this dialect
    thoughts: ThoughtBlock
    call_markers: tuple[str, ...]
    parser: type[ReplyParser]
    writer: type[CallWriter]

    @property
    def markers(self) -> tuple[str, ...]:
        """Replies are parsed by these, so they are text even where a tokenizer calls them special."""
        return self.thoughts.opening, self.thoughts.closing, *self.call_markers

    def new_parser(self, thinking: Thinking, toolbox: Toolbox | None) -> ReplyParser:
        return self.parser(self.thoughts, thinking, toolbox)

    def call_grammar(self, toolbox: Toolbox, answer: Grammars | None = None) -> Grammars:
        return self.writer().grammar(toolbox, answer)
