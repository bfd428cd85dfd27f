"""A call as tags, with values in plain text: <tool_call><function=f><parameter=p>...</parameter></function>..."""

import json
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.hermes import CLOSING, OPENING
from headrace.text.dialects.think import THINK
from headrace.text.exclusive_schema import exclusive_schema
from headrace.text.grammar import literal
from headrace.text.reply_parser import ReplyParser, parse_json
from headrace.text.scanner import Scan
from headrace.text.thoughts import Thinking, ThoughtBlock
from headrace.text.tool_grammar import CallWriter, marked_reply_rules
from headrace.text.tools import Function, Schema, Toolbox, branches_of, is_local_reference, json_type

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates write them
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}


class _Parser(ReplyParser):
    def __init__(self, thoughts: ThoughtBlock, thinking: Thinking, toolbox: Toolbox | None) -> None:
        super().__init__(thoughts, thinking, toolbox)
        self._parameter_types = toolbox.parameter_types if toolbox else {}  # now, while a refusal is still possible

    def read_calls(self, toolbox: Toolbox) -> Scan[None]:
        yield from self.read_marked_calls(OPENING, CLOSING, lambda: self._tag_call(toolbox))

    def _tag_name(self, opening: str) -> Scan[str | None]:
        pieces: list[str] = []
        yield from self.scanner.skip()
        if (yield from self.scanner.accept(opening)) and (
            yield from self.scanner.until((">", "\n"), pieces.append)
        ) == ">":
            return "".join(pieces).strip()
        return None

    def _tag_call(self, toolbox: Toolbox) -> Scan[None]:
        if not (name := (yield from self._tag_name("<function="))):
            return
        self.begin_call(name, toolbox)
        self.emit("arguments", "{")
        separator, closed = "", True
        while (key := (yield from self._tag_name("<parameter="))) is not None:
            self.emit("arguments", f"{separator}{_dump(key)}: ")
            separator = ", "
            closed = yield from self._tag_value(self._parameter_types.get(name, {}).get(key, set()))
        if closed and (yield from self.scanner.peek()):
            self.emit("arguments", "}")
        yield from self.scanner.accept("</function>")

    def _tag_value(self, types: set[str]) -> Scan[bool]:
        scanner, ends = self.scanner, ("\n</parameter>", "</parameter>")
        yield from scanner.accept("\n")
        if types == {"string"}:
            self.emit("arguments", '"')
            closed = yield from scanner.until(ends, lambda text: self.emit("arguments", _dump(text)[1:-1]))
            self.emit("arguments", '"' if closed else "")
            return bool(closed)
        pieces: list[str] = []
        closed = yield from scanner.until(ends, pieces.append)
        self.emit("arguments", _typed_json("".join(pieces), types))
        return bool(closed)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _typed_json(text: str, types: set[str]) -> str:
    """A parameter's text as JSON of one of `types`, or else as a string."""
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    value = parse_json(source)
    if value is None and source != "null":
        return _dump(text)
    kinds = {"integer", "number"} if json_type(value) in ("integer", "number") else {json_type(value)}
    return _dump(text) if "string" in types and not kinds & types else _dump(value)


class _Writer(CallWriter):
    def call(self, function: Function) -> str:
        if function.strict:
            self._check_strict(function)
        forms = " | ".join(f"({self._tags(function, *form)})" for form in function.forms())
        return literal(f"\n<function={function.name}>\n") + f" ({forms})"

    def reply_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        return marked_reply_rules(OPENING, parallel=parallel)

    def _check_strict(self, function: Function) -> None:
        """Here the parameters are not one JSON value, so nothing else would look at the keywords that join them."""
        if exclusive_schema(function.parameters).get("oneOf") != function.parameters.get("oneOf"):
            raise RequestError(
                f"The strict tool {show(function.name)} has a oneOf whose branches overlap, which cannot be enforced "
                "in this model's form of call. Use anyOf, or leave strict out."
            )
        self.arguments(function)  # no rule refers to this schema, but llguidance refuses what it could not enforce

    def _tags(self, function: Function, properties: dict[str, Schema], required: list[str]) -> str:
        parts = []
        for name in dict.fromkeys([*properties, *required]):
            schema, closing = properties.get(name, {}), literal("\n</parameter>\n")
            if function.types_of(schema) == {"string"}:  # as the reply parser decides
                value = f"STRING_{len(self.terminals)}"
                self.terminals.append(f"{value}: ({self._raw_string(function, schema)}) {closing}")
            else:
                moved = _moved(schema)
                if moved != schema:
                    moved["$defs"] = {"root": _moved(function.parameters)}
                value = f"{self.json_value(moved, function)} {closing}"
            parts.append(
                "(" + self.counted(literal(f"<parameter={name}>\n")) + f" {value})" + ("" if name in required else "?")
            )
        return " ".join([*parts, literal("</function>\n" + CLOSING)])

    def _raw_string(self, function: Function, schema: Schema, depth: int = 0) -> str:
        """Strings are not quoted here, so JSON's grammar cannot check them."""
        from llguidance import regex_to_lark

        values: Any = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list) and values:
            return self.counted(" | ".join(literal(str(value)) for value in values))
        conditions = [r"~/(?s:.*)<\/parameter>(?s:.*)/"]
        low, high = (bound if type(bound := schema.get(key)) is int else None for key in ("minLength", "maxLength"))
        if low or high is not None:
            conditions.append(f"/(?s:.{{{low or 0},{'' if high is None else high}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            before, after = ("" if fixed else "(?s:.*)" for fixed in (pattern.startswith("^"), pattern.endswith("$")))
            conditions.append(
                f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/"
            )
        if (known := _FORMATS.get(str(schema.get("format")))) is not None:
            conditions.append(f"/{known}/")
        elif function.strict and schema.get("format"):
            raise RequestError(
                f"The strict tool {show(function.name)} has the format {show(schema['format'])}, which cannot be "
                "enforced in this model's form of call. Use a pattern, or leave strict out."
            )
        self.counted(" & ".join(conditions))
        for keywords, operator in ((("allOf",), " & "), (("anyOf", "oneOf"), " | ")):
            if depth < 2 and (branches := branches_of(schema, *keywords)):
                texts = (f"({self._raw_string(function, function.resolve(branch), depth + 1)})" for branch in branches)
                conditions.append(f"({operator.join(texts)})")
        return " & ".join(conditions)


def _moved(schema: Any) -> Any:
    """A copy whose local references point into $defs/root."""
    if isinstance(schema, list):
        return list(map(_moved, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: f"#/$defs/root{value[1:]}" if key == "$ref" and is_local_reference(value) else _moved(value)
        for key, value in schema.items()
    }


DIALECT = Dialect(
    matches=lambda template: OPENING in template and "<function=" in template,
    thoughts=THINK,
    call_markers=(OPENING, CLOSING),
    parser=_Parser,
    writer=_Writer,
)
