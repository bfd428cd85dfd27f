"""The block in which a model reasons before it answers. A dialect supplies its markers."""

from dataclasses import dataclass
from typing import Literal

from headrace.text.grammar import ANY_TEXT, Grammars, lark, literal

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

    def grammar_before(self, answer: Grammars, *, opened: bool) -> Grammars:
        """A block, which is optional unless the prompt has `opened` it, and then `answer`."""
        rest = r"thought /\n{0,2}/"
        block = rest if opened else f"({literal(self.opening)} {rest})?"
        rules = [f"start: {block} @{answer[0]['name']}", f"thought[lazy]: {ANY_TEXT} {literal(self.closing)}"]
        return [lark("reply", *rules), *answer]
