"""Translates one of Ollama's templates, which are in Go's template language, into a chat template in Jinja.

The result runs in the same sandbox as any other. Every name and text in it is a quoted string.
"""

import itertools
import json
import re
from collections import ChainMap
from typing import NamedTuple

from headrace.core.checks import show

_STRING = r'"(?:[^"\\\n]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|:=|[=,|(]|\)(?:\.\w+)*|[^\s\"`:=,|()]+|\S")
_BLANKS = " \t\r\n"
_MAX_CHARACTERS = 1 << 16

# The keys that OpenAI's messages have for Ollama's fields, where they are more than the name in lower case.
_KEYS = {"ToolCalls": "tool_calls", "ToolCallID": "tool_call_id", "ToolName": "name", "Thinking": "reasoning_content"}
_ROOT = "v"  # a namespace, since a loop's own variables end with each round
_ROOT_FIELDS = {
    **{name: f"v.{name.lower()}" for name in ("Messages", "System", "Prompt", "Response")},
    "Suffix": "(suffix or '')",
    "Tools": "(tools or [])",
    "Think": "(enable_thinking is not false)",
    "IsThinkSet": "(enable_thinking is boolean)",
    "ThinkLevel": "(reasoning_effort or '')",
}
_JOINERS = {"and": " and ", "or": " or ", "ne": " != ", "lt": " < ", "le": " <= ", "gt": " > ", "ge": " >= "}
_FORMS = {
    ("not", 1): "not {}",
    ("len", 1): "{} | length",
    ("json", 1): "{} | tojson(separators=(',', ':'))",
    ("slice", 2): "{}[{}:]",
    ("slice", 3): "{}[{}:{}]",
    ("currentDate", 0): "strftime_now('%Y-%m-%d')",
    ("currentDate", 1): "strftime_now('%Y-%m-%d')",
}

# Ollama joins the neighbours that have one role, and gathers the system messages.
_OPENING = """
{%- set v = namespace(messages=[], system='', prompt='', response='') %}
{%- macro shown(value) %}
    {{- value if value is string else value | tojson(separators=(',', ':')) }}
{%- endmacro %}
{%- for message in messages %}
    {%- if v.messages and v.messages[-1].role == message.role != 'tool' %}
        {%- set content = v.messages[-1].content ~ '\\n\\n' ~ message.content %}
        {%- set v.messages = v.messages[:-1] + [dict(v.messages[-1], content=content)] %}
    {%- else %}
        {%- set v.messages = v.messages + [dict(message, content=message.content ~ '')] %}
    {%- endif %}
{%- endfor %}
"""
_FOR_MESSAGES = """
{%- set v.system = v.messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n') %}
"""
# An older template has one exchange. It is written for each, and for the last only as far as the response.
_FOR_EXCHANGES = """
{%- for message in v.messages %}
    {%- if (message.role == 'system' and v.prompt) or (message.role in ('system', 'user') and v.response) %}
        {{- exchange() }}
        {%- set v.system = '' %}{% set v.prompt = '' %}{% set v.response = '' %}
    {%- endif %}
    {%- if message.role == 'system' %}{% set v.system = message.content %}
    {%- elif message.role == 'user' %}{% set v.prompt = message.content %}
    {%- elif message.role == 'assistant' %}{% set v.response = message.content %}
    {%- endif %}
{%- endfor %}
"""


def to_jinja(source: str) -> str:
    """It raises ValueError for a template that is malformed. A function that is unknown fails where it is called."""
    if len(source) > _MAX_CHARACTERS:
        raise ValueError(f"it has over {_MAX_CHARACTERS} characters")
    pieces = _pieces(source)
    names = {name for piece in pieces if isinstance(piece, list) for word in piece for name in _names_in(word)}
    try:
        if "Messages" in names:
            return _OPENING + _FOR_MESSAGES + _Writer().write(pieces)
        pieces += [[".Response"]] * ("Response" not in names)
        end = next(at for at, one in enumerate(pieces) if isinstance(one, list) and "Response" in _names_in(*one))
        whole, last = _Writer().write(pieces), _Writer().write(pieces[: end + 1], is_cut=True)
    except (IndexError, RecursionError):
        raise ValueError("an action is incomplete, or nested too deeply") from None
    return _OPENING + "{%- macro exchange() %}" + whole + "{% endmacro %}" + _FOR_EXCHANGES + last


def _names_in(*words: str) -> list[str]:
    return [name for word in words if word[0] not in '"`' for name in word.split(".")[1:]]


def _pieces(source: str) -> list[str | list[str]]:
    """Texts, and the words of the actions between them."""
    pieces: list[str | list[str]] = []
    start, trims = 0, False
    while (opening := source.find("{{", start)) >= 0:
        if not (action := _ACTION.match(source, opening)):
            raise ValueError(f"the action {show(source[opening:])} is not closed")
        text = source[start:opening].lstrip(_BLANKS * trims).rstrip(_BLANKS * bool(action[1]))
        pieces += [text] if action[2].startswith("/*") else [text, _TOKEN.findall(action[2])]
        start, trims = action.end(), bool(action[3])
    return [*pieces, source[start:].lstrip(_BLANKS * trims)]


class _Block(NamedTuple):
    closing: str
    dot: str  # outside it
    variables: ChainMap[str, str]


class _Writer:
    def __init__(self) -> None:
        self._dot, self._variables = _ROOT, ChainMap({"$": _ROOT})
        self._blocks: list[_Block] = []
        self._names = (f"v.n{number}" for number in itertools.count())

    def write(self, pieces: list[str | list[str]], *, is_cut: bool = False) -> str:
        parts = [self._action(piece) if isinstance(piece, list) else _text(piece) for piece in pieces]
        if self._blocks and not is_cut:
            raise ValueError("an {{ end }} is missing")
        return "".join([*parts, *(block.closing for block in reversed(self._blocks))])

    def _action(self, words: list[str]) -> str:
        match words:
            case ["end"]:
                closing, self._dot, self._variables = self._blocks.pop()
                return closing
            case ["else", *rest]:
                outer = self._blocks[-1]
                self._dot = outer.dot
                chained = self._action(rest) if rest else ""
                if len(self._blocks) > 1 and self._blocks[-2] is outer:  # one end closes both
                    self._blocks[-2:] = [outer._replace(closing=self._blocks[-1].closing + outer.closing)]
                return "{% else %}" + chained
            case ["break" | "continue" as word]:
                return f"{{% {word} %}}"
            case ["if" | "with" | "range" as word, *rest]:
                return self._open(word, rest)
            case [name, ":=" | "=", *_]:
                return self._assignment(words)
            case ["define" | "template" | "block" as name, *_]:
                raise ValueError(f"{{{{ {name} }}}} is not supported")
        return f"{{{{ shown({self._pipeline(words)}) }}}}"

    def _open(self, word: str, words: list[str]) -> str:
        self._blocks.append(_Block("{% endfor %}" if word == "range" else "{% endif %}", self._dot, self._variables))
        self._variables = self._variables.new_child()
        start = words.index(":=") + 1 if ":=" in words else 0
        value, declared, name = self._pipeline(words[start:]), words[:start:2], next(self._names)
        self._dot = self._dot if word == "if" else name
        self._variables.update(dict.fromkeys(declared[-1:], name))
        if word != "range":
            return f"{{% set {name} = {value} %}}{{% if {name} %}}"
        key = next(self._names)
        self._variables.update(dict.fromkeys(declared[:-1], key))
        pairs = f"({key} | dictsort(true) if {key} is mapping else {key})"
        return (
            f"{{% set {key} = {value} %}}{{% set {key}_is_map = {key} is mapping %}}{{% for item in {pairs} %}}"
            f"{{% set {name} = item[1] if {key}_is_map else item %}}"
            f"{{% set {key} = item[0] if {key}_is_map else loop.index0 %}}"
        )

    def _assignment(self, words: list[str]) -> str:
        name, operator, *rest = words
        value = self._pipeline(rest)
        if operator == ":=":
            self._variables[name] = next(self._names)
        return f"{{% set {self._operand(name)} = {value} %}}"

    def _pipeline(self, words: list[str]) -> str:
        rest = words[::-1]
        value = self._commands(rest)
        if rest:
            raise ValueError("a bracket closes that was never opened")
        return value

    def _commands(self, rest: list[str]) -> str:
        """Takes words from the end of `rest`, up to a closing bracket. A command's value goes last into the next."""
        piped: list[str] = []
        while True:
            function = rest.pop() if rest[-1][0].isalpha() and rest[-1] not in ("true", "false", "nil") else None
            operands = []
            while rest and rest[-1][0] not in "|)":
                word = rest.pop()
                operands.append(_fields(self._commands(rest), rest.pop()) if word == "(" else self._operand(word))
            piped = [f"({_call(function, operands + piped)})" if function else operands[0]]
            if not rest or rest[-1] != "|":
                return piped[0]
            rest.pop()

    def _operand(self, word: str) -> str:
        if word[0] in '"`':
            return _quoted(json.loads(word, strict=False) if word[0] == '"' else word[1:-1])
        if word[0] == ".":
            return _fields(self._dot, word.rstrip("."))
        if (name := word.partition(".")[0]) in self._variables:
            return _fields(self._variables[name], word)
        if word in ("true", "false", "nil") or re.fullmatch("-?[0-9]{1,9}", word):
            return word.replace("nil", "''")
        if word[0].isalpha():
            return _call(word, [])
        raise ValueError(f"{show(word)} is not known")


def _fields(value: str, word: str) -> str:
    """A field that is missing is empty, as in Go."""
    for name in word.split(".")[1:]:
        key = _quoted(_KEYS.get(name, name.lower()))
        value = _ROOT_FIELDS.get(name, "''") if value == _ROOT else f"(({value} or {{}}).get({key}) or '')"
    return value


def _call(function: str, operands: list[str]) -> str:
    if form := _FORMS.get((function, len(operands))):
        return form.format(*operands)
    if function in _JOINERS and operands:
        return _JOINERS[function].join(operands)
    match function, operands:
        case "eq", [first, *others]:
            return f"{first} in [{', '.join(others)}]"
        case "index", [first, *others]:
            return first + "".join(f"[{other}]" for other in others)
        case "print", [_, *_]:
            return " ~ ".join(f"shown({operand})" for operand in operands)
        case "printf", [first, *others]:
            return f"{first} | replace('%v', '%s') | format({', '.join(others)})"
    return f"raise_exception({_quoted(f'it calls the function {function} of Ollama, which Headrace lacks')})"


def _text(text: str) -> str:
    return f"{{{{ {_quoted(text)} }}}}" if text else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
