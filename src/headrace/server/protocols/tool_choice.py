"""tool_choice, as the chat API and the Responses API spell it. Each API takes both spellings."""

from typing import Annotated, Literal

import pydantic

from headrace.core.checks import show
from headrace.core.log import log_rarely
from headrace.core.schema import FirstOf, Items, Schema, Unchecked, Verbatim
from headrace.frontend.conversation import Conversation
from headrace.server import limits
from headrace.server.protocols.tool_kinds import Hosted, OfferedTools, refuse_hosted


class Named(Schema):
    name: str
    namespace: str | None = None


class NamedFunction(Schema):
    type: Unchecked[Literal["function", "custom"]] = "function"
    function: Named = pydantic.Field(validation_alias=pydantic.AliasChoices("function", "custom"))


class NestedChoice(NamedFunction, Verbatim):
    pass


class FlatChoice(Named, Verbatim):
    type: Literal["function", "custom"]


class AllowedTools(Verbatim):
    type: Unchecked[Literal["allowed_tools"]] = "allowed_tools"
    mode: Literal["auto", "required"]
    tools: Items[str | Annotated[NamedFunction | Named | Hosted, FirstOf("a function with a name")]]


class NestedAllowedTools(Verbatim):
    type: Unchecked[Literal["allowed_tools"]] = "allowed_tools"
    allowed_tools: AllowedTools


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | NestedChoice | FlatChoice | NestedAllowedTools | AllowedTools | Hosted,
    FirstOf('"auto", "none", "required", a named function or allowed tools', kinds=(str, dict)),
]


def choose_tools(conversation: Conversation, choice: ToolChoice, offered: OfferedTools) -> None:
    conversation.tools = offered.functions
    conversation.input_grammars = {
        name: grammar.definition for name, grammar in offered.grammars.items() if grammar.syntax == "lark"
    }
    if isinstance(choice, NestedAllowedTools):
        choice = choice.allowed_tools
    match choice:
        case str():
            conversation.tool_choice = choice
        case Hosted():
            raise refuse_hosted(choice.type)
        case NestedChoice() | FlatChoice():
            conversation.force_call(*_names(choice, offered))
        case AllowedTools():
            limits.at_most("allowed tools", len(choice.tools), limits.MAX_TOOLS)
            conversation.tool_choice = choice.mode
            conversation.allowed_tools = [name for tool in choice.tools for name in _names(tool, offered)]
    is_callable = conversation.tools and conversation.allowed_tools != []
    if conversation.tool_choice == "required" and offered.hosted and not is_callable:
        raise refuse_hosted(offered.hosted[0])
    _note_unenforced_grammars(conversation, offered)


def _note_unenforced_grammars(conversation: Conversation, offered: OfferedTools) -> None:
    if not offered.grammars or (toolbox := conversation.toolbox()) is None or toolbox.forced_custom:
        return
    enforced = ("regex",) if toolbox.required else ()
    if names := [name for name, one in offered.grammars.items() if one.syntax not in enforced]:
        log_rarely(
            "The grammars of the custom tools %s are described to the model, but not enforced. To enforce one, force "
            "its tool with tool_choice.",
            show(names),
        )


def _names(tool: str | NamedFunction | Named | Hosted, offered: OfferedTools) -> list[str]:
    match tool:
        case str():
            return offered.names_of(tool)
        case NamedFunction(function=named) | (Named() as named):
            return offered.names_of(named.name, named.namespace)
    return []
