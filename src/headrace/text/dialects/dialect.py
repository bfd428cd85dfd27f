"""The record that a dialect's file declares as DIALECT."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from headrace.text.grammar import Grammars
from headrace.text.reply_parser import ReplyParser
from headrace.text.thoughts import Thinking, ThoughtBlock
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import Toolbox

ChatData = dict[str, Any]  # all that a template is given, checked: "messages", "tools" and any other variables


@dataclass(frozen=True, kw_only=True)
class Dialect:
    matches: Callable[[str], bool]  # whether a chat template's source is in this dialect
    thoughts: ThoughtBlock
    other_thoughts: tuple[ThoughtBlock, ...] = ()  # one that the template mentions takes the place of `thoughts`
    call_markers: tuple[str, ...]  # and any others that may be tokens
    parser: type[ReplyParser]
    writer: type[CallWriter]

    # From a template and data in the form of OpenAI's API, the data as that template wants it.
    adapt: Callable[[str, ChatData], ChatData] = lambda template, data: data
    places_tools: bool = False  # whether `adapt` sees to it that the tools are shown
    places_calls: bool = False  # and the past calls
    marks_turns: bool = False  # whether its markers can begin a turn, and so must stay text in a past reply too
    efforts: tuple[str, ...] = ()  # the levels of reasoning effort, if the templates take any word for one

    @property
    def markers(self) -> tuple[str, ...]:
        """Replies are parsed by these, so they are text even where a tokenizer calls them special."""
        return self.thoughts.opening, self.thoughts.closing, *self.call_markers

    def for_template(self, template: str) -> "Dialect":
        mentioned = [thoughts for thoughts in self.other_thoughts if thoughts.mention in template]
        return replace(self, thoughts=mentioned[0]) if mentioned else self

    def new_parser(self, thinking: Thinking, toolbox: Toolbox | None) -> ReplyParser:
        return self.parser(self.thoughts, thinking, toolbox)

    def call_grammar(self, toolbox: Toolbox, answer: Grammars | None = None) -> Grammars:
        return self.writer().grammar(toolbox, answer)
