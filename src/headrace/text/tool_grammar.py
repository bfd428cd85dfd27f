"""What all dialects share in writing a grammar that makes a reply call the offered functions."""

import json
from abc import ABC, abstractmethod

from headrace.text.grammar import ANY_TEXT, Grammars, check_size, json_grammar, lark, literal
from headrace.text.tools import Function, Schema, Toolbox


class CallWriter(ABC):
    """Writes one grammar. Each call in it is spelled as the chat templates spell those of the history."""

    def __init__(self) -> None:
        self.terminals: list[str] = []
        self._schemas: Grammars = []
        self._num_bytes = 0

    def grammar(self, toolbox: Toolbox, answer: Grammars | None) -> Grammars:
        """Unless a call is required, the reply may be text, or with `answer` whatever that allows."""
        call = "call: " + " | ".join(f"({self.call(function)})" for function in toolbox.functions.values())
        rules, free_reply = self.reply_rules(parallel=toolbox.parallel)
        start = "calls" if toolbox.required else f"calls | @{answer[0]['name']}" if answer else free_reply
        return [lark("tools", f"start: {start}", call, *rules, *self.terminals), *self._schemas, *(answer or [])]

    @abstractmethod
    def call(self, function: Function) -> str:
        """The alternative of the rule `call` for this function, with arguments that fit its schema."""

    @abstractmethod
    def reply_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        """Rules that define `calls`, a reply of calls alone; and an expression for a reply that may be text instead."""

    def arguments(self, function: Function) -> str:
        nothing = {"additionalProperties": False}
        return self.json_value({"type": "object", **(function.parameters or nothing)}, function)

    def json_value(self, schema: Schema, function: Function) -> str:
        self.counted(json.dumps(schema))
        self._schemas.append(json_grammar(f"schema_{len(self._schemas)}", schema, lenient=not function.strict))
        return f"@{self._schemas[-1]['name']}"

    def counted(self, text: str) -> str:
        """A schema is written out at each reference to it, so the whole is checked as it grows."""
        self._num_bytes += len(text)
        check_size(self._num_bytes)
        return text


def marked_reply_rules(opening: str, *, parallel: bool) -> tuple[list[str], str]:
    """`CallWriter.reply_rules` for calls that each follow a marker, on a line of their own."""
    first, later = literal(opening), literal("\n" + opening)
    calls = f"calls: {first} call" + (f" ({later} call)*" if parallel else "")
    rules = [calls, f"TEXT: {ANY_TEXT}", f"opening[lazy]: TEXT {first}"]
    return rules, f"(opening call){'*' if parallel else '?'} TEXT"
