"""A completion as the chat APIs show it: blocks of reasoning, content and tool calls."""

import os
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.core.outputs import CompletionOutput, RequestOutput
from headrace.text.reply_parser import Fragment, ReplyParser


def new_id(prefix: str) -> str:
    return prefix + os.urandom(16).hex()


@dataclass
class Block:
    """A stretch of reasoning or content, or one tool call, whose text is its arguments."""

    kind: Literal["reasoning", "content", "call"]
    index: int  # among the choice's blocks
    name: str = ""
    call_id: str = ""
    call_index: int = 0  # among the choice's calls
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Edit(NamedTuple):
    block: Block
    is_new: bool
    text: str


class Choice:
    """One completion. Without a parser it has no blocks."""

    def __init__(self, result: RequestOutput, output: CompletionOutput, parser: ReplyParser | None) -> None:
        self.index = output.index  # among all the completions of its call, once an output processor has it
        self.result = result
        self.output = output
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.num_reasoning_tokens = 0
        self._parser = parser

    @property
    def finish_reason(self) -> str | None:
        return "tool_calls" if self.calls and self.output.finish_reason == "stop" else self.output.finish_reason

    @property
    def is_in_call(self) -> bool:
        return self._parser is not None and self._parser.is_in_call

    @property
    def is_done(self) -> bool:
        return self._parser is not None and self._parser.is_done

    def is_cut_in(self, block: Block) -> bool:
        return self.finish_reason == "length" and block is self.blocks[-1]

    def text_of(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def parse(self, delta: CompletionOutput) -> list[Edit]:
        if self._parser is None:
            return []
        is_cut = delta.finish_reason not in (None, "stop")
        edits = list(map(self._edit, self._parser.feed(delta.text, last=delta.finished(), is_cut=is_cut)))
        if self.blocks and self.blocks[-1].kind == "reasoning":
            self.num_reasoning_tokens = len(self.output.token_ids)
        return edits

    def _edit(self, fragment: Fragment) -> Edit:
        kind, text = fragment
        if kind == "call":
            length = self._parser and self._parser.call_id_length
            call_id = new_id("")[:length] if length else new_id("call_")[:29]
            self.calls.append(Block("call", len(self.blocks), text, call_id, len(self.calls)))
            self.blocks.append(self.calls[-1])
            return Edit(self.calls[-1], True, "")
        is_new = False
        if kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind):
            self.blocks.append(Block(kind, len(self.blocks)))
            is_new = True
        self.blocks[-1].pieces.append(text)
        return Edit(self.blocks[-1], is_new, text)
