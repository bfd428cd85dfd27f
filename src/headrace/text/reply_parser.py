"""Splits a reply into reasoning, content and tool calls as it arrives. An unstreamed reply goes the same way."""

from typing import ClassVar, Literal, NamedTuple

from headrace.text.loose_json import parse_json
from headrace.text.scanner import BLANKS, Scan, Scanner, num_undecided
from headrace.text.thoughts import Thinking, ThoughtBlock
from headrace.text.tools import Toolbox

Kind = Literal["reasoning", "content", "call", "arguments"]


class Fragment(NamedTuple):
    """A "call" holds a function's whole name, and the "arguments" after it join to its JSON object."""

    kind: Kind
    text: str


class ReplyParser:
    """What all dialects' parsers share. What looks like a call and turns out not to be is content, so no text is lost.

    A dialect implements `read_calls` and `call_follows`. One whose replies are not a thought and then an answer
    overrides `read_reply` instead.
    """

    openings: ClassVar[tuple[str, ...]] = ()  # that begin a call anywhere, and that the dialect's grammar watches for
    may_always_think: ClassVar[bool] = False  # whether a reply may begin with a thought that no prompt has asked for
    call_id_length: ClassVar[int | None] = None  # if the templates want one

    def __init__(self, thoughts: ThoughtBlock, thinking: Thinking, toolbox: Toolbox | None) -> None:
        self.scanner = Scanner()
        self.is_in_call = False  # where stop strings do not apply
        self.is_done = False  # nothing that the model could still write would be shown
        self._fragments: list[tuple[Kind, list[str]]] = []
        self._blanks: list[str] = []  # whitespace that is dropped if a call follows it
        self._thought_blanks = thoughts.blanks
        self._has_called = False
        self._is_parallel = toolbox is None or toolbox.parallel
        self._muted = False
        self._answer_closings: tuple[str, ...] = () if thoughts.answer_opening else thoughts.answer_closings
        self._held_closing = ""  # the end of the content, while it may be one of those
        self._steps = self.read_reply(thoughts, thinking, toolbox)

    def feed(self, text: str, *, last: bool = False, is_cut: bool = False) -> list[Fragment]:
        """`is_cut` says that a limit ended the reply, and not the model."""
        self.scanner.feed(text, last=last)
        self.scanner.is_cut = is_cut
        next(self._steps, None)
        if last:
            self._end_content()
        fragments, self._fragments = self._fragments, []
        return [Fragment(kind, "".join(pieces)) for kind, pieces in fragments]

    def read_reply(self, thoughts: ThoughtBlock, thinking: Thinking, toolbox: Toolbox | None) -> Scan[None]:
        scanner = self.scanner
        may_think = thinking == "possible" or self.may_always_think
        if thinking == "open" or (may_think and (yield from scanner.accept_after_blanks(*thoughts.openings))):
            yield from self._read_thought(thoughts, toolbox)
        may_be_wrapped = thinking != "none" and thoughts.answer_opening
        if may_be_wrapped and (yield from scanner.accept_after_blanks(thoughts.answer_opening)):
            self._answer_closings = thoughts.answer_closings
            yield from scanner.skip(thoughts.blanks)
        if toolbox:
            yield from self.read_calls(toolbox)
        self.emit("content", "".join(self._blanks))
        yield from scanner.until((), lambda text: self.emit("content", text))

    def read_calls(self, toolbox: Toolbox) -> Scan[None]:
        """Reads the answer for as long as a call may come. What it leaves is content."""
        raise NotImplementedError

    def call_follows(self, opening: str) -> Scan[bool]:
        """Whether what comes after this one of `openings` could be a call. It reads nothing."""
        raise NotImplementedError

    def emit(self, kind: Kind, text: str) -> None:
        if kind == "content" and self._answer_closings:
            text = self._without_closing(text)
        if kind == "call":
            self._end_content()
            self._muted = self._has_called and not self._is_parallel
            self._has_called = True
            self._blanks.clear()
        if not (self._muted and kind in ("call", "arguments")):
            self._append(kind, text)

    def _without_closing(self, text: str) -> str:
        text, closings = self._held_closing + text, self._answer_closings
        body = text.rstrip(BLANKS)
        starts = [len(body) - len(closing) for closing in closings if body.endswith(closing)]
        cut = min([len(text) - num_undecided(text, closings), *starts])
        self._held_closing = text[cut:]
        return text[:cut]

    def _end_content(self) -> None:
        held, self._held_closing = self._held_closing, ""
        if held.rstrip(BLANKS) not in self._answer_closings:
            self._append("content", held)

    def _append(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind == "call" or not self._fragments or self._fragments[-1][0] != kind:
            self._fragments.append((kind, []))
        self._fragments[-1][1].append(text)

    def emit_content(self, text: str) -> None:
        self._emit_trimmed("content", text, BLANKS)

    def _emit_reasoning(self, text: str) -> None:
        self._emit_trimmed("reasoning", text, self._thought_blanks)

    def _emit_trimmed(self, kind: Kind, text: str, blanks: str) -> None:
        if kept := text.rstrip(blanks):
            self.emit(kind, "".join(self._blanks) + kept)
            self._blanks.clear()
        self._blanks.append(text[len(kept) :])

    def _read_thought(self, thoughts: ThoughtBlock, toolbox: Toolbox | None) -> Scan[None]:
        scanner = self.scanner
        yield from scanner.skip(thoughts.blanks)
        markers = (*thoughts.closings, *(self.openings if toolbox else ()))
        while (found := (yield from scanner.until(markers, self._emit_reasoning))) in self.openings:
            if toolbox and (yield from self.call_follows(found)):
                yield from self._read_rest_of_thought(found, thoughts, toolbox)
                break
            self._emit_reasoning(found)
        self._blanks.clear()
        yield from scanner.skip(thoughts.blanks)

    def _read_rest_of_thought(self, opening: str, thoughts: ThoughtBlock, toolbox: Toolbox) -> Scan[None]:
        """Models forget to close a thought before they call. A call in it is only a draft if an answer comes after."""
        scanner, pieces = self.scanner, [opening]
        is_closed = yield from scanner.until(thoughts.closings, pieces.append)
        blanks = yield from scanner.skip()
        has_answer = yield from scanner.peek()
        scanner.unread(blanks)
        text, fragments = "".join(pieces), []
        if not has_answer and not scanner.is_cut:
            fragments = type(self)(thoughts, "none", toolbox).feed(text, last=True)
        if not has_whole_calls(fragments, toolbox) or (is_closed and fragments[-1].kind == "content"):
            self._emit_reasoning(text)
            return
        if fragments[0].kind == "content":
            self._emit_reasoning(fragments.pop(0).text)
        for fragment in fragments:
            self.emit(*fragment)
        yield from scanner.skip()


def has_whole_calls(fragments: list[Fragment], toolbox: Toolbox) -> bool:
    names = [text for kind, text in fragments if kind == "call"]
    objects = [text for kind, text in fragments if kind == "arguments" and isinstance(parse_json(text), dict)]
    return bool(names) and len(names) == len(objects) and all(name in toolbox.functions for name in names)
