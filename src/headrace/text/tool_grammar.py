"""What all dialects share in writing a grammar that makes a reply call the offered functions."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from headrace.text.enforced_schema import Trials, asks_for_more_keys
from headrace.text.exclusive_schema import exclusive_schema
from headrace.text.grammar import ANY_TEXT, Grammars, check_size, json_grammar, lark, literal
from headrace.text.tools import Function, Schema, Toolbox

_JOINING_KEYWORDS = frozenset(["$ref", "allOf", "anyOf", "oneOf"])


class CallWriter(ABC):
    """Writes one grammar. Each call in it is spelled as the chat templates spell those of the history."""

    opening: ClassVar[str] = ""  # what comes before the rule `call`
    separators: ClassVar[tuple[str, ...]]  # what comes before it in a later call
    closing: ClassVar[str] = ""  # what follows the last call

    def __init__(self) -> None:
        self.definitions: list[str] = []  # of the rules and terminals that the calls use
        self._terminal_names: dict[str, str] = {}
        self._rule_numbers = itertools.count()
        self.trials = Trials()
        self._schemas: Grammars = []
        self._num_bytes = 0

    def grammar(self, toolbox: Toolbox, answer: Grammars | None) -> Grammars:
        """Unless a call is required, the reply may be text, or with `answer` whatever that allows."""
        call = self.call_rule(toolbox)
        later = f" (SEPARATOR {self.after_opening})*" if toolbox.parallel else ""
        rules = [
            f"calls: {literal(self.opening) if self.opening else ''} marked_calls",
            f"marked_calls: {self.first_call}{later} {literal(self.closing) if self.closing else ''}",
            "SEPARATOR: " + " | ".join(map(literal, self.separators)),
        ]
        if toolbox.required and toolbox.parallel:
            # If only a call or the end could follow, a model that wants to go on in words would call without end. So
            # it may write anything, and the reply parser ends the reply there.
            start = "calls OTHER?"
            rules.append(f"OTHER: /(?s:.+)/ & ~(SEPARATOR {ANY_TEXT})")
        elif toolbox.required or answer:
            start = f"calls | @{answer[0]['name']}" if answer and not toolbox.required else "calls"
        else:
            text_rules, start = self.text_rules(parallel=toolbox.parallel)
            rules += text_rules
        return self.whole(start, [call, *rules], answer)

    def whole(self, start: str, rules: list[str], answer: Grammars | None) -> Grammars:
        return [lark("tools", f"start: {start}", *rules, *self.definitions), *self._schemas, *(answer or [])]

    def call_rule(self, toolbox: Toolbox) -> str:
        return "call: " + " | ".join(f"({self.call(function)})" for function in toolbox.functions.values())

    @property
    def first_call(self) -> str:
        """An expression for the rest of the first call."""
        return self.after_opening

    @property
    def after_opening(self) -> str:
        """An expression for the rest of a call."""
        return "call"

    @abstractmethod
    def call(self, function: Function) -> str:
        """The alternative of the rule `call` for this function, with arguments that fit its schema."""

    def text_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        """The rules and the expression for a reply that may be text. `calls` is a reply of calls alone.

        Here nothing follows the calls: a parser could take it for one more, which no grammar would have checked.
        """
        return [f"TEXT: {ANY_TEXT}", f"opening[lazy]: TEXT {literal(self.opening)}"], "opening marked_calls | TEXT"

    def arguments(self, function: Function) -> str:
        return self.json_value(arguments_schema(function), function)

    def terminal(self, expression: str) -> str:
        """Its name."""
        if expression not in self._terminal_names:
            self._terminal_names[expression] = name = f"TERMINAL_{len(self._terminal_names)}"
            self.definitions.append(f"{name}: {expression}")
        return self._terminal_names[expression]

    def new_rule_name(self) -> str:
        return f"rule_{next(self._rule_numbers)}"

    def rule(self, expression: str) -> str:
        """Its name."""
        self.definitions.append(f"{(name := self.new_rule_name())}: {self.counted(expression)}")
        return name

    def json_value(self, schema: Schema, function: Function) -> str:
        self.counted(json.dumps(schema))
        name, exclusive = f"schema_{len(self._schemas)}", exclusive_schema(schema) if function.strict else schema
        self._schemas.append(json_grammar(name, exclusive, strict=function.strict, trials=self.trials))
        return f"@{name}"

    def counted(self, text: str) -> str:
        """A schema is written out at each reference to it, so the whole is checked as it grows."""
        self._num_bytes += len(text)
        check_size(self._num_bytes)
        return text


def arguments_schema(function: Function) -> Schema:
    nothing = {"additionalProperties": False} if takes_nothing(function.parameters) else {}
    return {"type": "object", **function.parameters, **nothing}


def takes_nothing(parameters: Schema) -> bool:
    """A function without parameters is declared with no schema, or with an empty list of properties."""
    is_empty = parameters.get("properties") == {} and not parameters.get("required")
    return not parameters or (
        is_empty and _JOINING_KEYWORDS.isdisjoint(parameters) and not asks_for_more_keys(parameters)
    )


def marked_text_rules(rests: Mapping[str, str], *, parallel: bool) -> tuple[list[str], str]:
    """`CallWriter.text_rules` for calls that each follow a marker. `rests` has what follows each marker."""
    rules = [f"opening_{index}[lazy]: TEXT {literal(marker)}" for index, marker in enumerate(rests)]
    calls = " | ".join(f"opening_{index} {rest}" for index, rest in enumerate(rests.values()))
    return [f"TEXT: {ANY_TEXT}", *rules], f"({calls}){'*' if parallel else '?'} TEXT"
