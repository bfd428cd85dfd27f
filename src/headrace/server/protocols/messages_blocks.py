"""The turns of Anthropic's API, and the chat messages that they come to."""

from typing import Annotated, Any, Literal

import pydantic

from headrace.core.schema import FirstOf, Items, OrEmpty, Schema, Truthy, Unchecked
from headrace.server.protocols.common import Json, add_reasoning
from headrace.server.protocols.messages_tools import ToolChangeBlock
from headrace.text.documents import decode_document, show_document
from headrace.text.message_schema import Content, HasText, MediaPart, RefusalPart, TextPart, content_of, text_of


class TextSource(Schema):
    type: Literal["text", "content"]
    content: Content = pydantic.Field(validation_alias=pydantic.AliasChoices("data", "content"))


class EncodedSource(Schema):
    type: Literal["base64"]
    content: Annotated[str, pydantic.AfterValidator(decode_document)] = pydantic.Field(alias="data")


def _kind_of_source(given: Any) -> str | None:
    kind = given.get("type") if isinstance(given, dict) else None
    return "EncodedSource" if kind == "base64" else "TextSource" if kind in ("text", "content") else None


_Source = Annotated[
    Annotated[TextSource, pydantic.Tag("TextSource")] | Annotated[EncodedSource, pydantic.Tag("EncodedSource")],
    pydantic.Discriminator(
        _kind_of_source, custom_error_type="source_type", custom_error_message="Input should hold the document's text"
    ),
]


class DocumentBlock(Schema):
    type: Literal["document"]
    source: _Source
    title: str | None = None
    context: str | None = None

    @property
    def text(self) -> str:
        return show_document(text_of(self.source.content), name=self.title, context=self.context)


class SearchResultBlock(Schema):
    type: Literal["search_result"]
    source: str | None = None
    title: str | None = None
    content: Content

    @property
    def text(self) -> str:
        return show_document(text_of(self.content), name=self.title, source=self.source)


class ToolReferenceBlock(Schema):
    """What a client's search for tools has found. The model is shown every tool from the start, deferred or not."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


_Readable = TextPart | RefusalPart | DocumentBlock | SearchResultBlock | ToolReferenceBlock
_ResultPart = (
    str
    | Annotated[
        _Readable | MediaPart, FirstOf("a text part, a document or an image, since only text and media are read")
    ]
)


class ToolUseBlock(Schema):
    type: Literal["tool_use"]
    id: Unchecked[str | None] = None
    name: str
    input: Unchecked[Json | None] = None


class ToolResultBlock(Schema):
    type: Literal["tool_result"]
    tool_use_id: Unchecked[str | None] = None
    content: OrEmpty[str | Items[_ResultPart]] = None
    is_error: Truthy = False

    def shown(self, location: str) -> str | list[Any]:
        """Templates have no mark for a failure, so the text has to say it."""
        content = content_of(self.content or "", f"{location}.content")
        first, *rest = [content] if isinstance(content, str) else content
        if not self.is_error or (isinstance(first, str) and first.lower().startswith("error")):
            return content
        if isinstance(content, str):
            return f"Error: {content}"
        return [f"Error: {first}", *rest] if isinstance(first, str) else ["Error:", *content]


class ThinkingBlock(Schema):
    type: Literal["thinking"]
    thinking: Content


class OpaqueBlock(Schema):
    """From a conversation that began with Anthropic, which alone can read these. It is passed over."""

    type: Literal["redacted_thinking", "server_tool_use", "web_search_tool_result", "tool_search_tool_result"]


InputBlock = (
    str
    | Annotated[
        _Readable | ToolUseBlock | ToolResultBlock | ThinkingBlock | ToolChangeBlock | OpaqueBlock | MediaPart,
        FirstOf("a text, image, document, thinking, tool_use or tool_result block, since only text and media are read"),
    ]
)


class Turn(Schema):
    role: Literal["user", "assistant", "system"]
    content: InputBlock | Items[InputBlock]

    @property
    def blocks(self) -> list[InputBlock]:
        return self.content if isinstance(self.content, list) else [self.content]


def messages_of(turn: Turn, location: str) -> list[Json]:
    """Tool results become messages of their own, before the rest of their turn."""
    message: Json = {"role": turn.role}
    results: list[Json] = []
    parts: list[str | HasText | MediaPart | None] = [None] * len(turn.blocks)
    for index, block in enumerate(turn.blocks):
        if isinstance(block, ToolUseBlock):
            call = {"name": block.name, "arguments": block.input}
            message.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": call})
        elif isinstance(block, ToolResultBlock):
            content = block.shown(f"{location}.content[{index}]")
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif isinstance(block, ThinkingBlock):
            add_reasoning(message, text_of(block.thinking))
        elif not isinstance(block, OpaqueBlock):
            parts[index] = block
    if results and all(part is None for part in parts):
        return results
    return [*results, message | {"content": content_of(parts, f"{location}.content")}]
