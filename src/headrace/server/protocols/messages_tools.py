"""The tools of Anthropic's API, and the blocks that add or remove one in the middle of a conversation."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic

from headrace.core.schema import FirstOf, OrEmpty, Schema, Unchecked, Verbatim
from headrace.server.protocols.common import Json
from headrace.server.protocols.fields import FunctionName, JsonSchema


class CountedTool(Verbatim):
    """Nothing will be called, so only the chat template reads it."""

    name: Unchecked[str | None] = None
    description: Unchecked[str | None] = None
    input_schema: Unchecked[JsonSchema | None]
    strict: Unchecked[bool | None] = None


class CallableTool(CountedTool):
    name: FunctionName
    input_schema: OrEmpty[JsonSchema]


class HostedTool(Schema):
    """A tool that only Anthropic defines, such as web_search_20250305. It is left out."""

    type: str
    name: Unchecked[str | None] = None


def _kind_of_tool(given: Any) -> str:
    has_own_type = isinstance(given, dict) and given.get("type") not in (None, "custom", "function")
    return "HostedTool" if has_own_type and "input_schema" not in given else "OwnTool"


_Hosted = Annotated[HostedTool, pydantic.Tag("HostedTool")]
_BY_KIND = pydantic.Discriminator(_kind_of_tool)
AnyCountedTool = Annotated[Annotated[CountedTool, pydantic.Tag("OwnTool")] | _Hosted, _BY_KIND]
AnyCallableTool = Annotated[Annotated[CallableTool, pydantic.Tag("OwnTool")] | _Hosted, _BY_KIND]


class ToolName(Schema):
    type: Literal["tool_reference"]
    name: str


class ToolDefinition(Schema):
    type: Literal["tool_definition"]
    definition: AnyCallableTool

    @property
    def name(self) -> str:
        return str(self.definition.name)


class ToolChangeBlock(Schema):
    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolName | ToolDefinition, FirstOf("a tool_reference or a tool_definition")]

    @property
    def text(self) -> str:
        if isinstance(self.tool, ToolDefinition) and isinstance(self.tool.definition, HostedTool):
            return ""
        return f"The tool {self.tool.name} is {'now' if self.type == 'tool_addition' else 'no longer'} available."


def tools_after(
    changes: Iterable[ToolChangeBlock], tools: Iterable[CountedTool | HostedTool]
) -> list[CountedTool | HostedTool]:
    """A template has one list of tools, so it gets those that are offered at the end of the conversation."""
    by_name = {str(tool.name or index): tool for index, tool in enumerate(tools)}
    is_offered: dict[str, bool] = {}
    for change in changes:
        is_offered[change.tool.name] = change.type == "tool_addition"
        if isinstance(change.tool, ToolDefinition):
            by_name[change.tool.name] = change.tool.definition
    return [tool for name, tool in by_name.items() if is_offered.get(name, True)]


def as_function(tool: CountedTool) -> Json:
    names = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
    function = {ours: tool.given[theirs] for theirs, ours in names.items() if theirs in tool.given}
    return {"type": "function", "function": function}
