"""A call as tags, with values in plain text: <tool_call><function=f><parameter=p>...</parameter></function>..."""

from typing import Any

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.text.call_forms import FUNCTION_END, FUNCTION_TAG, PARAMETER_END, PARAMETER_TAG
from headrace.text.decimal_schema import without_decimal_pattern
from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.hermes import MarkedParser
from headrace.text.dialects.think import THINK
from headrace.text.dialects.tool_call import CLOSING, OPENING
from headrace.text.enforced_schema import asks_for_more_keys
from headrace.text.exclusive_schema import exclusive_schema
from headrace.text.grammar import ANY_TEXT, literal, text_without
from headrace.text.patterns import FORMATS, FORMATS_OF_ANY_TEXT, for_whole_text
from headrace.text.tool_grammar import CallWriter, marked_text_rules, takes_nothing
from headrace.text.tools import NUMBER_KEYWORDS, Function, Schema, branches_of, is_local_reference

_END = literal(f"\n{PARAMETER_END}\n")
# llguidance runs out of room if a count of 200 is joined with the condition that a text has no closing tag.
_MAX_JOINED_COUNT = 64
_ANNOTATIONS = frozenset(["title", "description", "default", "examples"])
# The texts that the parser reads as each of these types, where a value may be that or a string.
_READ_AS = {
    "null": r"/\s*(null|None)\s*/",
    "boolean": r"/\s*(true|false|True|False)\s*/",
    "number": r"/\s*-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*/",
    "array": rf"/\s*\[/ {ANY_TEXT}",
    "object": rf"/\s*\{{/ {ANY_TEXT}",
}
_READ_AS["integer"] = _READ_AS["number"]
_WRITTEN_AS = {
    "null": "/null|None/",
    "boolean": "/true|false|True|False/",
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/",
}


class _Parser(MarkedParser):
    openings = (OPENING, FUNCTION_TAG)


class _Writer(CallWriter):
    opening = OPENING
    separators = _Parser.separators

    @property
    def after_opening(self) -> str:
        return literal("\n" + FUNCTION_TAG) + " call"

    def call(self, function: Function) -> str:
        if function.strict:
            self._check_strict(function)
        forms = " | ".join(f"({self._tags(function, *form)})" for form in function.forms())
        return literal(f"{function.name}>\n") + f" ({forms})"

    def text_rules(self, *, parallel: bool) -> tuple[list[str], str]:
        return marked_text_rules({OPENING: self.after_opening, FUNCTION_TAG: "call"}, parallel=parallel)

    def _check_strict(self, function: Function) -> None:
        """Here the parameters are not one JSON value, so nothing else would look at the keywords that join them."""
        if exclusive_schema(function.parameters).get("oneOf") != function.parameters.get("oneOf"):
            raise RequestError(
                f"The strict tool {show(function.name)} has a oneOf whose branches overlap, which cannot be enforced "
                "in this model's form of call. Use anyOf, or leave strict out."
            )
        self.arguments(function)  # no rule refers to this schema, but llguidance refuses what it could not enforce

    def _tags(self, function: Function, properties: dict[str, Schema], required: list[str]) -> str:
        parts, names = [], list(dict.fromkeys([*properties, *required]))
        for name in names:
            tag = self.counted(literal(f"{PARAMETER_TAG}{name}>\n"))
            parts.append(f"({tag} {self._value(function, properties.get(name, {}))})" + "?" * (name not in required))
        parameters = function.resolve(function.parameters)
        others = parameters.get("additionalProperties", True)
        declares_none = not names and not takes_nothing(parameters)
        # The parser knows no type for other keys, so it could read a strict function's values as the wrong one.
        is_open = others is not False and (others in (True, {}) or not function.strict)
        if is_open and (declares_none or asks_for_more_keys(parameters)) and "patternProperties" not in parameters:
            name = " & ".join([r"/[\w.-]{1,64}/", *(f"~{literal(name)}" for name in names)])
            tag = self.terminal(f"{literal(PARAMETER_TAG)} ({name}) " + literal(">\n"))
            parts.append(f"({tag} {self._value(function, function.resolve(others))})*")
        return " ".join([*parts, literal(f"{FUNCTION_END}\n{CLOSING}")])

    def _value(self, function: Function, schema: Schema) -> str:
        """With its closing tag. The lexer never goes back, so all that may begin like a string is one terminal."""
        if schema.keys() <= _ANNOTATIONS:
            return self.terminal(f"({text_without(PARAMETER_END)}) {_END}")
        schema = without_decimal_pattern(schema)
        if counted := self._long_counted_string(schema):
            return counted
        types = function.types_of(schema)
        if "string" not in types:
            return f"{self._json_value(function, schema)} {_END}"
        others = sorted((types - {"string"}) & _READ_AS.keys())
        as_json = [kind for kind in others if kind not in _WRITTEN_AS or not self._is_free(function, schema, kind)]
        barred = [_READ_AS[kind] for kind in others]
        barred += [f"/[-0-9]/ {ANY_TEXT}" for kind in as_json if kind in ("integer", "number")]
        string = " & ".join([f"({self._raw_string(function, schema)})", *(f"~({texts})" for texts in barred)])
        texts = [f"({string})", *(_WRITTEN_AS[kind] for kind in others if kind not in as_json)]
        value = self.terminal(f"({' | '.join(texts)}) {_END}")
        if as_json := [kind for kind in as_json if kind not in ("null", "boolean")]:
            return f"({value} | {self._json_value(function, {'allOf': [schema, {'type': as_json}]})} {_END})"
        return value

    def _long_counted_string(self, schema: Schema) -> str | None:
        """It ends lazily, at the first closing tag, which cannot begin within its least length."""
        low, high = schema.get("minLength", 0), schema.get("maxLength")
        is_plain = schema.get("type") == "string" and schema.keys() - _ANNOTATIONS <= {"type", "minLength", "maxLength"}
        if not (is_plain and type(low) is int and type(high) is int and high > _MAX_JOINED_COUNT and 0 <= low <= high):
            return None
        name, first = self.new_rule_name(), rf"[^<]{{{low - 1}}}[^<\n]" if low else ""
        self.definitions.append(rf"{name}[lazy]: /(?s:{first}.{{0,{high - low}}}\n?)/ {literal(PARAMETER_END)}")
        return rf'{name} "\n"'

    def _is_free(self, function: Function, schema: Schema, kind: str) -> bool:
        """Whether `schema` allows every value of this type, which is not a list or an object."""
        branches = [function.resolve(branch) for branch in branches_of(schema, "anyOf", "oneOf")] or [schema]
        for branch in (branch for branch in branches if kind in function.types_of(branch)):
            values = [branch["const"]] if "const" in branch else branch.get("enum")
            is_listed = isinstance(values, list) and not (kind == "null" and None in values)
            is_bounded = kind in ("integer", "number") and any(key in NUMBER_KEYWORDS for key in (*schema, *branch))
            if not (is_listed or is_bounded or "allOf" in branch):
                return True
        return False

    def _json_value(self, function: Function, schema: Schema) -> str:
        moved = _moved(schema)
        if moved != schema:
            moved["$defs"] = {"root": _moved(function.parameters)}
        return self.json_value(moved, function)

    def _raw_string(self, function: Function, schema: Schema, depth: int = 0) -> str:
        """Strings are not quoted here, so JSON's grammar cannot check them."""
        from llguidance import regex_to_lark

        values: Any = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list) and (strings := [value for value in values if isinstance(value, str)]):
            return self.counted(" | ".join(map(literal, strings)))
        conditions = [text_without(PARAMETER_END)]
        low, high = (bound if type(bound := schema.get(key)) is int else None for key in ("minLength", "maxLength"))
        if low or high is not None:
            conditions.append(f"/(?s:.{{{low or 0},{'' if high is None else high}}})/")
        pattern, form = schema.get("pattern"), schema.get("format")
        if pattern is not None and not function.strict:
            pattern = self.trials.relaxed_pattern(pattern)
        patterns = [one for one in (pattern, FORMATS.get(str(form))) if isinstance(one, str)]
        conditions += [f"/{regex_to_lark(for_whole_text(one), 'dw')}/" for one in patterns]
        if function.strict and form and form not in (*FORMATS, *FORMATS_OF_ANY_TEXT):
            raise RequestError(
                f"The strict tool {show(function.name)} has the format {show(form)}, which cannot be "
                "enforced in this model's form of call. Use a pattern, or leave strict out."
            )
        self.counted(" & ".join(conditions))
        for keywords, operator in ((("allOf",), " & "), (("anyOf", "oneOf"), " | ")):
            branches = [function.resolve(branch) for branch in branches_of(schema, *keywords)] if depth < 2 else []
            if branches := [branch for branch in branches if "string" in (function.types_of(branch) or {"string"})]:
                texts = (f"({self._raw_string(function, branch, depth + 1)})" for branch in branches)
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
    matches=lambda template: OPENING in template and FUNCTION_TAG in template,
    thoughts=THINK,
    call_markers=(OPENING, CLOSING),
    parser=_Parser,
    writer=_Writer,
)
