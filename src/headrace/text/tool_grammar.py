"""Grammars that make a reply call the offered functions, with arguments that fit their schemas."""

import json
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.text.grammar import ANY_TEXT, Grammars, check_size, json_grammar, lark, literal
from headrace.text.tools import Function, Schema, Toolbox, branches_of, is_local_reference

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}


def tool_grammar(toolbox: Toolbox, answer: Grammars | None = None) -> Grammars:
    """Unless a call is required, the reply may be text, or with `answer` whatever that allows."""
    writer = _Writer()
    call = {"json": writer.json_call, "tags": writer.tag_call, "llama": writer.llama_call}[toolbox.form]
    rules = ["call: " + " | ".join(f"({call(function)})" for function in toolbox.functions.values())]
    repeat = "*" if toolbox.parallel else "?"
    if toolbox.form == "llama":
        rules.append("calls: call" + (' ("; " call)*' if toolbox.parallel else ""))
        free = r"calls | /[^{\s](?s:.*)/"
    else:
        rules.append('calls: "<tool_call>" call' + (r' ("\n<tool_call>" call)*' if toolbox.parallel else ""))
        rules += [f"TEXT: {ANY_TEXT}", 'opening[lazy]: TEXT "<tool_call>"']
        free = f"(opening call){repeat} TEXT"
    start = "calls" if toolbox.required else f"calls | @{answer[0]['name']}" if answer else free
    return [lark("tools", f"start: {start}", *rules, *writer.terminals), *writer.schemas, *(answer or [])]


class _Writer:
    """Each call is written as the templates write those of the history. It follows any opening <tool_call>."""

    def __init__(self) -> None:
        self.schemas: Grammars = []
        self.terminals: list[str] = []
        self._num_bytes = 0

    def json_call(self, function: Function) -> str:
        head = literal(f'\n{{"name": {literal(function.name)}, "arguments": ')
        return f"{head} {self._arguments(function)} " + literal("}\n</tool_call>")

    def llama_call(self, function: Function) -> str:
        return literal(f'{{"name": {literal(function.name)}, "parameters": ') + f' {self._arguments(function)} "}}"'

    def tag_call(self, function: Function) -> str:
        forms = " | ".join(f"({self._tags(function, *form)})" for form in function.forms())
        return literal(f"\n<function={function.name}>\n") + f" ({forms})"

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
                value = f"{self._json(moved, function)} {closing}"
            parts.append(
                "(" + self._counted(literal(f"<parameter={name}>\n")) + f" {value})" + ("" if name in required else "?")
            )
        return " ".join([*parts, literal("</function>\n</tool_call>")])

    def _arguments(self, function: Function) -> str:
        nothing = {"additionalProperties": False}
        return self._json({"type": "object", **(function.parameters or nothing)}, function)

    def _json(self, schema: Schema, function: Function) -> str:
        self._counted(json.dumps(schema))
        self.schemas.append(json_grammar(f"schema_{len(self.schemas)}", schema, lenient=not function.strict))
        return f"@{self.schemas[-1]['name']}"

    def _raw_string(self, function: Function, schema: Schema, depth: int = 0) -> str:
        """The tag form has strings unquoted, so JSON's grammar cannot check them."""
        from llguidance import regex_to_lark

        values: Any = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list) and values:
            return self._counted(" | ".join(literal(str(value)) for value in values))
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
        self._counted(" & ".join(conditions))
        for keywords, operator in ((("allOf",), " & "), (("anyOf", "oneOf"), " | ")):
            if depth < 2 and (branches := branches_of(schema, *keywords)):
                texts = (f"({self._raw_string(function, function.resolve(branch), depth + 1)})" for branch in branches)
                conditions.append(f"({operator.join(texts)})")
        return " & ".join(conditions)

    def _counted(self, text: str) -> str:
        """A schema is written out at each reference to it, so the whole is checked as it grows."""
        self._num_bytes += len(text)
        check_size(self._num_bytes)
        return text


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
