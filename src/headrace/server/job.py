"""The one internal form of a request, into which every API translates, and its progress."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from headrace.core.outputs import CompletionOutput, RequestOutput
from headrace.core.request import Update
from headrace.frontend.outputs import Generation
from headrace.server.errors import ApiError
from headrace.text.reply_parser import Fragment, ReplyParser


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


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

    def __init__(self, index: int, result: RequestOutput, output: CompletionOutput, parser: ReplyParser | None) -> None:
        self.index = index
        self.result = result
        self.output = output
        self.blocks: list[Block] = []
        self.calls: list[Block] = []
        self.num_reasoning_tokens = 0
        self._parser = parser

    @property
    def finish_reason(self) -> str | None:
        return "tool_calls" if self.calls and self.output.finish_reason == "stop" else self.output.finish_reason

    def text_of(self, kind: str) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def parse(self, delta: CompletionOutput) -> list[Edit]:
        if self._parser is None:
            return []
        edits = list(map(self._edit, self._parser.feed(delta.text, last=delta.finished())))
        if self.blocks and self.blocks[-1].kind == "reasoning":
            self.num_reasoning_tokens = len(self.output.token_ids)
        return edits

    def _edit(self, fragment: Fragment) -> Edit:
        kind, text = fragment
        if kind == "call":
            self.calls.append(Block("call", len(self.blocks), text, new_id("call_")[:29], len(self.calls)))
            self.blocks.append(self.calls[-1])
            return Edit(self.calls[-1], True, "")
        is_new = False
        if kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind):
            self.blocks.append(Block(kind, len(self.blocks)))
            is_new = True
        self.blocks[-1].pieces.append(text)
        return Edit(self.blocks[-1], is_new, text)


class Progress(NamedTuple):
    """What one step added to one choice."""

    choice: Choice
    delta: CompletionOutput
    edits: list[Edit]
    scores_prompt: bool  # and so can take seconds to show


class Job:
    """Choices are numbered by prompt, and within a prompt by sample."""

    def __init__(self, generations: list[Generation], new_parser: Callable[[], ReplyParser] | None = None) -> None:
        self.generations = generations
        self.arrived = time.monotonic()
        self.created = int(time.time())
        self.choices: list[Choice] = []
        self.num_prompt_tokens = sum(len(generation.result.prompt_token_ids) for generation in generations)
        self.num_output_tokens = 0
        self._owners: dict[int, tuple[Generation, Choice]] = {}
        for generation in generations:
            for request, output in zip(generation.requests, generation.result.outputs, strict=True):
                self.choices.append(Choice(len(self.choices), generation.result, output, new_parser and new_parser()))
                self._owners[request.id] = (generation, self.choices[-1])

    @property
    def num_cached_tokens(self) -> int:
        return sum(generation.result.num_cached_tokens for generation in self.generations)

    def apply(self, update: Update) -> Progress | None:
        generation, choice = self._owners[update.request_id]
        if (delta := generation.apply(update)) is None:
            return None
        if generation.error:
            raise ApiError(500 if update.is_models_fault else 400, generation.error, code="generation_failed")
        self.num_output_tokens += len(delta.token_ids)
        return Progress(choice, delta, choice.parse(delta), update.prompt_scores is not None)
