"""The input items of the Responses API, and the chat messages that they come to."""

import base64
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic

from headrace.core.schema import FirstOf, Items, OrEmpty, Schema, Unchecked, Verbatim
from headrace.server.protocols.common import Json, add_reasoning
from headrace.server.protocols.fields import FEW_TOOLS
from headrace.server.protocols.tool_kinds import ResponsesTool, function_name
from headrace.text.message_schema import Content, CustomInput, MediaContent, content_of, text_of

_PACKED = "headrace."  # it marks an encrypted_content as ours, and is in no base64


class _Call(Verbatim):
    call_id: Unchecked[str | None] = None
    name: str
    namespace: str | None = None


class CallItem(_Call):
    type: Literal["function_call"]
    arguments: Unchecked[str]

    def as_function(self) -> Json:
        return {"name": self.name, "arguments": self.arguments}


class CustomCallItem(_Call, CustomInput):
    type: Literal["custom_tool_call"]


class CallOutputItem(Verbatim):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Unchecked[str | None] = None
    output: MediaContent


class ReasoningItem(Verbatim):
    type: Literal["reasoning"]
    content: OrEmpty[Content] = None
    summary: OrEmpty[Content] = None
    encrypted_content: Unchecked[str | None] = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_unused_summary(cls, given: Any) -> Any:
        return given | {"summary": None} if isinstance(given, dict) and given.get("content") else given

    @property
    def text(self) -> str:
        return text_of(self.content or _unpack_thought(self.encrypted_content) or self.summary or "")


class ToolsItem(Verbatim):
    """It adds to the request's tools."""

    type: Literal["additional_tools", "tool_search_output"]
    tools: Annotated[Items[ResponsesTool], FEW_TOOLS]


class HostedCallItem(Verbatim):
    """From a conversation that began with another provider. It is passed over: what was found is in the next answer."""

    type: Literal["web_search_call", "file_search_call", "tool_search_call", "mcp_list_tools"]


class MessageItem(Verbatim):
    role: Literal["system", "developer", "user", "assistant"]
    content: MediaContent


class ItemReference(Verbatim):
    """To an output item of a stored response."""

    type: Literal["item_reference"] | None = None
    id: str
    role: None = None  # so that a faulty message is not taken for one


Item = Annotated[
    CallItem
    | CallOutputItem
    | ReasoningItem
    | CustomCallItem
    | ToolsItem
    | HostedCallItem
    | MessageItem
    | ItemReference,
    FirstOf("a message, a function or custom tool's call or output, a reasoning item or an item_reference"),
]


class ItemList(Schema):
    input: Items[Item]


def pack_thought(text: str) -> str:
    """Some clients send a thought back only as its encrypted_content. They have its text too, so this hides nothing."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def _unpack_thought(packed: object) -> str:
    """Nothing if it is another provider's."""
    if not (isinstance(packed, str) and packed.startswith(_PACKED)):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    except ValueError:
        return ""


def messages_of(instructions: str | None, items: Iterable[Item]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": [instructions]}] if instructions else []

    def turn_of(role: str) -> Json:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        return messages[-1]

    for index, item in enumerate(items):
        match item:
            case CallItem() | CustomCallItem():
                function = item.as_function() | {"name": function_name(item.name, item.namespace)}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn_of("assistant").setdefault("tool_calls", []).append(call)
            case CallOutputItem():
                output = content_of(item.output, f"input[{index}].output")
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
            case ReasoningItem():
                add_reasoning(turn_of("assistant"), item.text)
            case MessageItem(role="user"):
                messages.append({"role": "user", "content": content_of(item.content, f"input[{index}].content")})
            case MessageItem():
                role = "assistant" if item.role == "assistant" else "system"  # some templates allow one system turn
                turn_of(role)["content"].append(content_of(item.content, f"input[{index}].content"))
    for message in messages:
        if message["role"] in ("system", "assistant"):
            message["content"] = _joined(list(filter(None, message["content"])))
    return messages


def _joined(contents: list[Any]) -> str | list[Any]:
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    return [part for content in contents for part in ([content] if isinstance(content, str) else content)]
