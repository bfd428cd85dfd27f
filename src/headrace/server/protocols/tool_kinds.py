"""OpenAI's kinds of tool. A model knows only functions, so each is shown as those, and calls are translated back."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pydantic

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.log import log_rarely
from headrace.core.schema import Expected, Items, Schema, Verbatim
from headrace.server import limits
from headrace.server.protocols.common import Json
from headrace.server.protocols.fields import FEW_TOOLS, Function, FunctionName, Tool
from headrace.text.loose_json import parse_json
from headrace.text.tools import CUSTOM_INPUT

_OWN_TYPES = ("function", "custom", "namespace", "allowed_tools")
_ENDINGS = ("", "}", '"}')  # that arguments lack where a limit has cut them short


class FlatFunction(Function):
    type: Literal["function"]


class InputGrammar(Schema):
    syntax: str = "lark"
    definition: str = ""


class InputFormat(InputGrammar):
    """The chat API nests the grammar, and the Responses API does not."""

    grammar: InputGrammar | None = None


class Custom(Verbatim):
    """A tool that takes free text."""

    name: FunctionName
    description: str | None = None
    format: InputFormat | None = None

    @property
    def grammar(self) -> InputGrammar | None:
        grammar = self.format and (self.format.grammar or self.format)
        return grammar if grammar and grammar.definition else None

    def as_function(self) -> Json:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar := self.grammar:
            text["description"] += f" It must follow this {grammar.syntax} grammar:\n{grammar.definition}"
            if grammar.syntax == "regex":
                text["pattern"] = f"^(?:{grammar.definition})$"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        described = {"description": self.description} if self.description else {}
        return {"name": self.name, **described, "parameters": parameters | {"additionalProperties": False}}


class FlatCustom(Custom):
    type: Literal["custom"]


class NestedCustom(Verbatim):
    type: Literal["custom"]
    custom: Custom


def _check_hosted(kind: str) -> str:
    if kind in _OWN_TYPES:
        raise Expected("the type of a hosted tool")
    return kind


class Hosted(Verbatim):
    """A tool that only its provider defines, such as web_search. It is left out."""

    type: Annotated[str, pydantic.AfterValidator(_check_hosted)]


def _kind_of_tool(given: Any) -> str:
    """A hosted tool has no name, so a function with a misspelt type is refused and not left out."""
    kind = given.get("type") if isinstance(given, dict) else None
    if isinstance(kind, str) and kind not in _OWN_TYPES and given.keys().isdisjoint(("name", "function")):
        return "Hosted"
    return "Custom" if kind == "custom" else "Namespace" if kind == "namespace" else "Function"


_BY_KIND = pydantic.Discriminator(
    _kind_of_tool, custom_error_type="tool_type", custom_error_message="Input should be a function or a custom tool"
)
_Hosted = Annotated[Hosted, pydantic.Tag("Hosted")]
_Flat = Annotated[FlatFunction, pydantic.Tag("Function")] | Annotated[FlatCustom, pydantic.Tag("Custom")]


class Namespace(Verbatim):
    type: Literal["namespace"]
    name: FunctionName
    description: str | None = None
    tools: Annotated[Items[Annotated[_Flat, _BY_KIND]], FEW_TOOLS]


ResponsesTool = Annotated[_Flat | Annotated[Namespace, pydantic.Tag("Namespace")] | _Hosted, _BY_KIND]
ChatTool = Annotated[
    Annotated[Tool, pydantic.Tag("Function")] | Annotated[NestedCustom, pydantic.Tag("Custom")] | _Hosted, _BY_KIND
]


class Callee(NamedTuple):
    """A tool as its client names it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def note_hosted(kinds: list[str]) -> None:
    if kinds:
        log_rarely("A request has hosted tools, which cannot run here and are left out: %s.", show(kinds))


def refuse_hosted(kind: object) -> RequestError:
    return RequestError(
        f"tool_choice forces the hosted tool {show(kind)}, which cannot run here. Offer it as a function instead."
    )


def custom_input(arguments: str, *, is_cut: bool) -> str:
    """The text in a call's arguments. A model may give its one parameter another name."""
    for ending in _ENDINGS if is_cut else ("",):
        if isinstance(values := parse_json(arguments + ending), dict):
            break
    else:
        return arguments
    value = values.get(CUSTOM_INPUT, next(iter(values.values()), "") if len(values) <= 1 else values)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


class OfferedTools:
    """A later tool replaces an earlier one of the same name."""

    def __init__(self, tools: Iterable[ResponsesTool | ChatTool]) -> None:
        self.hosted: list[str] = []
        self.grammars: dict[str, InputGrammar] = {}  # these three are by the name that the model sees
        self._functions: dict[str, Json] = {}
        self._callees: dict[str, Callee] = {}
        for tool in tools:
            match tool:
                case Hosted():
                    self.hosted.append(tool.type)
                case Tool():
                    self._keep(Callee(tool.function.name), tool.given)
                case NestedCustom():
                    self._add(tool.custom)
                case Namespace():
                    for index, member in enumerate(tool.tools):
                        self._add(member, tool.name, None if index else tool.description)
                case _:
                    self._add(tool)
        limits.at_most("tools", len(self._functions), limits.MAX_TOOLS)
        note_hosted(self.hosted)

    @property
    def functions(self) -> list[Json]:
        """In the form of the chat API."""
        return list(self._functions.values())

    def callee(self, called: str) -> Callee:
        return self._callees.get(called, Callee(called))

    def names_of(self, name: str, namespace: str | None = None) -> list[str]:
        """The functions that a tool_choice means. A namespace's own name means all of them."""
        if (shown := function_name(name, namespace)) in self._callees:
            return [shown]
        meant = [member for member, one in self._callees.items() if shown in (one.name, f"{one.namespace}.{one.name}")]
        if len(meant) == 1:
            return meant
        return [member for member, one in self._callees.items() if one.namespace == name] or [shown]

    def _add(self, tool: Custom | FlatFunction, namespace: str | None = None, preface: str | None = None) -> None:
        if isinstance(tool, Custom):
            function = tool.as_function()
        else:
            function = {key: value for key, value in tool.given.items() if key != "type" and value is not None}
        function["name"] = function_name(tool.name, namespace)
        if preface:
            about = f"About all the tools named {function_name('*', namespace)}: {preface}"
            function["description"] = f"{tool.description}\n\n{about}" if tool.description else about
        self._keep(Callee(tool.name, namespace, isinstance(tool, Custom)), {"type": "function", "function": function})
        if isinstance(tool, Custom) and tool.grammar:
            self.grammars[function["name"]] = tool.grammar

    def _keep(self, callee: Callee, tool: Json) -> None:
        shown = function_name(callee.name, callee.namespace)
        if self._callees.get(shown, callee).name != callee.name:
            raise RequestError(f"Two tools would both be shown to the model as {show(shown)}. Rename one.")
        self._callees[shown], self._functions[shown] = callee, tool
        self.grammars.pop(shown, None)
