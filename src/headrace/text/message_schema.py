"""A message in the form of OpenAI's chat API, as both the server and the Python API accept it."""

from typing import Annotated, Any, Literal

import pydantic

from headrace.core.schema import FirstOf, Items, OrEmpty, Schema, Sized, Unchecked, Verbatim


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"] = "text"
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = pydantic.Field(alias="refusal")


Part = str | Annotated[TextPart | RefusalPart, FirstOf("a text part, since only text is supported")]
Content = str | Items[Part]


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else part.text for part in content)


class CalledFunction(Schema):
    name: str
    arguments: Unchecked[str | None] = None


class ToolCall(Schema):
    id: Unchecked[str | None] = None
    type: Unchecked[Literal["function"]] = "function"
    function: CalledFunction


AnyCall = Annotated[ToolCall | CalledFunction, FirstOf("an object whose function has a name")]


class _Message(Verbatim):
    reasoning: Unchecked[str | None] = None
    tool_calls: OrEmpty[Items[AnyCall]] = None
    function_call: OrEmpty[CalledFunction] = None  # the older form of one call
    refusal: Unchecked[str | None] = None
    tool_call_id: Unchecked[str | None] = None


class AssistantMessage(_Message):
    """The chat template gets every key that is not null."""

    role: Literal["assistant"]
    content: Content | None = None


class OtherMessage(_Message):
    """The role is system, developer, user, tool, or any that the chat template knows. It gets every key but nulls."""

    role: str
    content: Content


def _kind_of_message(given: Any) -> str:
    return "AssistantMessage" if isinstance(given, dict) and given.get("role") == "assistant" else "OtherMessage"


ChatMessage = Annotated[
    Annotated[OtherMessage, pydantic.Tag("OtherMessage")]
    | Annotated[AssistantMessage, pydantic.Tag("AssistantMessage")],
    pydantic.Discriminator(_kind_of_message),
]


class History(Schema):
    messages: Annotated[Items[ChatMessage], Sized("message", may_be_empty=False)]
