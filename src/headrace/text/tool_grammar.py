"""Grammars that make a reply call the offered functions, with arguments that fit their schemas."""

from typing import Any

from headrace.text.grammar import ANY_TEXT, Grammars, json_grammar, lark, literal
from headrace.text.tools import Function, Schema, Toolbox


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

    def json_call(self, function: Function) -> str:
        head = literal(f'\n{{"name": {literal(function.name)}, "arguments": ')
        return f"{head} {self._arguments(function)} " + literal("}\n</tool_call>")

    def llama_call(self, function: Function) -> str:
        return literal(f'{{"name": {literal(function.name)}, "parameters": ') + f' {self._arguments(function)} "}}"'

    def tag_call(self, function: Function) -> str:
        required = function.resolve(function.parameters).get("required")
        required = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
        parts = [literal(f"\n<function={function.name}>\n")]
        properties = function.properties
        properties.update({name: {} for name in required if name not in properties})
        for name, schema in properties.items():
            opening, closing = literal(f"<parameter={name}>\n"), literal("\n</parameter>\n")
            if function.types_of(schema) == {"string"} and not {"anyOf", "oneOf"} & schema.keys():
                value = f"STRING_{len(self.terminals)}"
                self.terminals.append(f"{value}: ({_raw_string(schema)}) {closing}")
            else:
                definitions = {
                    key: function.parameters[key] for key in ("$defs", "definitions") if key in function.parameters
                }
                value = f"{self._json({**definitions, **schema}, function)} {closing}"
            parts.append(f"({opening} {value})" + ("" if name in required else "?"))
        return " ".join([*parts, literal("</function>\n</tool_call>")])

    def _arguments(self, function: Function) -> str:
        nothing = {"additionalProperties": False}
        return self._json({"type": "object", **(function.parameters or nothing)}, function)

    def _json(self, schema: Schema, function: Function) -> str:
        self.schemas.append(json_grammar(f"schema_{len(self.schemas)}", schema, lenient=not function.strict))
        return f"@{self.schemas[-1]['name']}"


def _raw_string(schema: Schema) -> str:
    """The tag form has strings unquoted, so JSON's grammar cannot check them."""
    from llguidance import regex_to_lark

    values: Any = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        return " | ".join(literal(str(value)) for value in values)
    conditions = [r"~/(?s:.*)<\/parameter>(?s:.*)/"]
    low, high = (bound if type(bound := schema.get(key)) is int else None for key in ("minLength", "maxLength"))
    if low or high is not None:
        conditions.append(f"/(?s:.{{{low or 0},{'' if high is None else high}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern.startswith("^"), pattern.endswith("$")))
        conditions.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
    return " & ".join(conditions)
