"""The block in which a model reasons before it answers. A dialect supplies its markers."""

from dataclasses import dataclass
from typing import Literal

from headrace.text.grammar import Grammars, lark, literal, text_without
from headrace.text.scanner import Scan, Scanner, Sink

# open: the prompt ends inside a block. possible: the model may begin one.
Thinking = Literal["none", "possible", "open"]

_MAX_TAIL_CHARACTERS = 32  # of what a template writes from the opening of a block to the end of the prompt


@dataclass(frozen=True, kw_only=True)
class ThoughtBlock:
    opening: str
    closing: str
    mention: str  # a template or a grammar that holds this text knows of the block
    turn_ends: tuple[str, ...]  # what follows the last of these in a prompt is not a user's text
    is_asked_for: bool = False  # whether the model thinks only when its prompt has the mention, whatever its template
    other_openings: tuple[str, ...] = ()  # that models write too
    other_closings: tuple[str, ...] = ()
    blanks: str = "\n"  # that stand beside the markers, and belong to neither the thought nor the answer
    answer_opening: str = ""  # which may follow the block, and is not part of the answer
    answer_closings: tuple[str, ...] = ()  # which are not part of the answer if they end it
    skipping: str = ""  # ends a prompt so that the answer comes at once, where the template has no way to say that

    @property
    def openings(self) -> tuple[str, ...]:
        return self.opening, *self.other_openings

    @property
    def closings(self) -> tuple[str, ...]:
        return self.closing, *self.other_closings

    def is_named_in(self, grammar: str) -> bool:
        """Whether this grammar describes the whole reply, and not just the answer."""
        return self.mention in grammar

    def state_after(self, prompt: str, template: str) -> Thinking:
        turn = prompt[max(map(prompt.rfind, self.turn_ends)) + 1 :]
        if len(turn) == len(prompt):  # no known end of a turn, so only the very end is surely not a user's text
            turn = prompt.rstrip()[-max(len(self.opening), len(self.closing)) :]
        if self.closing in turn:
            return "none"
        if self.opening in turn:
            return "open"
        return "possible" if self.mention in (prompt if self.is_asked_for else template) else "none"

    def tail_of(self, prompt: str) -> str:
        """The block that a template has put at the end of `prompt`, open or empty. Later prompts leave it out."""
        start = prompt.rfind(self.opening, -_MAX_TAIL_CHARACTERS)
        return prompt[start:] if start >= 0 else ""

    def as_answer(self, text: Grammars) -> Grammars:
        """`text`, with whatever must stand before an answer that could have had a thought."""
        return text

    def grammar_before(self, answer: Grammars, *, opened: bool, barred: tuple[str, ...] = ()) -> Grammars:
        """A block without the markers `barred`, which is optional unless the prompt has `opened` it; then `answer`."""
        rest = f"thought /[{literal(self.blanks)[1:-1]}]{{0,2}}/" if self.blanks else "thought"
        block = rest if opened else f"({literal(self.opening)} {rest})?"
        thought = f"thought[lazy]: ({text_without(*barred, *self.other_closings)}) {literal(self.closing)}"
        return [lark("reply", f"start: {block} @{answer[0]['name']}", thought), *answer]

    def read_before_answer(self, scanner: Scanner, thinking: Thinking, sink: Sink) -> Scan[None]:
        """Passes on the thought with its markers and the blanks after it, if the reply has one."""
        scanner.record()
        has_thought = thinking == "open" or (yield from scanner.accept_after_blanks(*self.openings))
        sink(scanner.recorded())
        if has_thought:
            sink((yield from scanner.until(self.closings, sink)) or "")
            sink((yield from scanner.skip(self.blanks)))


class ThoughtSplitter:
    """Tells the text of a reply's thought, with its markers and the line breaks after it, from that of the answer."""

    def __init__(self, thoughts: ThoughtBlock, thinking: Thinking) -> None:
        self._scanner = Scanner()
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read(thoughts, thinking)

    def split(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """What is now known to be more of each."""
        self._scanner.feed(text, last=last)
        next(self._steps, None)
        parts = "".join(self._thought), "".join(self._answer)
        self._thought.clear()
        self._answer.clear()
        return parts

    def _read(self, thoughts: ThoughtBlock, thinking: Thinking) -> Scan[None]:
        yield from thoughts.read_before_answer(self._scanner, thinking, self._thought.append)
        yield from self._scanner.until((), self._answer.append)
