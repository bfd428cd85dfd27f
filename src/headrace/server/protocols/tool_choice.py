"""tool_choice, as the chat API and the Responses API spell it. Each API takes both spellings."""

from typing import Annotated, Literal

from headrace.core.schema import FirstOf, Items, Schema, Unchecked, Verbatim
from headrace.frontend.conversation import Conversation


class Named(Schema):
    name: str


class NamedFunction(Schema):
    type: Unchecked[Literal["function"]] = "function"
    function: Named

    @property
    def name(self) -> str:
        return self.function.name


class NestedChoice(NamedFunction, Verbatim):
    pass


class FlatChoice(Verbatim):
    type: Literal["function"]
    name: str


class AllowedTools(Verbatim):
    type: Unchecked[Literal["allowed_tools"]] = "allowed_tools"
    mode: Literal["auto", "required"]
    tools: Items[str | Annotated[NamedFunction | Named, FirstOf("a function with a name")]]


class NestedAllowedTools(Verbatim):
    type: Unchecked[Literal["allowed_tools"]] = "allowed_tools"
    allowed_tools: AllowedTools


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | NestedChoice | FlatChoice | NestedAllowedTools | AllowedTools,
    FirstOf('"auto", "none", "required", a named function or allowed tools', kinds=(str, dict)),
]


def choose_tools(conversation: Conversation, choice: ToolChoice) -> None:
    match choice:
        case str():
            conversation.tool_choice = choice
        case NestedChoice() | FlatChoice():
            conversation.force_call(choice.name)
        case NestedAllowedTools():
            choose_tools(conversation, choice.allowed_tools)
        case AllowedTools():
            conversation.tool_choice = choice.mode
            conversation.allowed_tools = [tool if isinstance(tool, str) else tool.name for tool in choice.tools]
