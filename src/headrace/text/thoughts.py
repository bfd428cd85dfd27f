"""The block in which a model reasons before it answers. A dialect supplies its markers."""

from dataclasses import dataclass
from typing import Literal

from headrace.text.grammar import Grammars, lark, literal, text_without
from headrace.text.scanner import Scan, Scanner

# open: the prompt ends inside a block. possible: the model may begin one.
Thinking = Literal["none", "possible", "open"]

_MAX_TAIL_CHARACTERS = 32  # of what a template writes from the opening of a block to the end of the prompt


@dataclass(frozen=True, kw_only=True)
class ThoughtBlock:
    opening: str
    closing: str
    mention: str  # a template or a grammar that holds this text knows of the block
    turn_ends: tuple[str, ...]  # what follows the last of these in a prompt is not a user's text

    def state_after(self, prompt: str, template: str) -> Thinking:
        turn = prompt[max(map(prompt.rfind, self.turn_ends)) + 1 :]
        if len(turn) == len(prompt):  # no known end of a turn, so only the very end is surely not a user's text
            turn = prompt.rstrip()[-max(len(self.opening), len(self.closing)) :]
        if self.closing in turn:
            return "none"
        if self.opening in turn:
            return "open"
        return "possible" if self.mention in template else "none"

    def tail_of(self, prompt: str) -> str:
        """The block that a template has put at the end of `prompt`, open or empty. Later prompts leave it out."""
        start = prompt.rfind(self.opening, -_MAX_TAIL_CHARACTERS)
        return prompt[start:] if start >= 0 else ""

    def grammar_before(self, answer: Grammars, *, opened: bool, barred: tuple[str, ...] = ()) -> Grammars:
        """A block without the markers `barred`, which is optional unless the prompt has `opened` it; then `answer`."""
        rest = r"thought /\n{0,2}/"
        block = rest if opened else f"({literal(self.opening)} {rest})?"
        thought = f"thought[lazy]: ({text_without(*barred)}) {literal(self.closing)}"
        return [lark("reply", f"start: {block} @{answer[0]['name']}", thought), *answer]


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
        scanner = self._scanner
        scanner.record()
        has_thought = thinking == "open" or (yield from scanner.accept_after_blanks(thoughts.opening))
        self._thought.append(scanner.recorded())
        if has_thought:
            closing = yield from scanner.until((thoughts.closing,), self._thought.append)
            self._thought.append(closing or "")
            self._thought.append((yield from scanner.skip("\n")))
        yield from scanner.until((), self._answer.append)
