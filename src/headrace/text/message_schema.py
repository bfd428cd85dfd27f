"""A message in the form of OpenAI's chat API, as both the server and the Python API accept it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol, cast

import pydantic
from pydantic_core import PydanticCustomError

from headrace.core.schema import FirstOf, Items, OrEmpty, Schema, Sized, Unchecked, Verbatim
from headrace.text.attachments import PART_MODALITIES, LocatedPart, modality_of
from headrace.text.documents import decode_document, show_document
from headrace.text.tools import CUSTOM_INPUT


class TextPart(Schema):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"] = "text"
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = pydantic.Field(alias="refusal")


class File(Schema):
    filename: str | None = None
    content: Annotated[str, pydantic.AfterValidator(decode_document)] = pydantic.Field(alias="file_data")

    @property
    def text(self) -> str:
        return show_document(self.content, name=self.filename)


class FlatFilePart(File):
    """As the Responses API spells it."""

    type: Literal["input_file"]


class NestedFilePart(Schema):
    type: Literal["file"]
    file: File

    @property
    def text(self) -> str:
        return self.file.text


class MediaPart(Verbatim):
    """An image, a video or a sound, in the form of any of the APIs. A URL may be a data URL."""

    type: Unchecked[str | None] = pydantic.Field(None, examples=list(PART_MODALITIES))
    image_url: Unchecked[str | dict[str, str] | None] = None
    video_url: Unchecked[str | dict[str, str] | None] = None
    audio_url: Unchecked[str | dict[str, str] | None] = None
    input_audio: Unchecked[dict[str, str] | None] = None
    source: Unchecked[dict[str, str] | None] = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_medium(cls, given: Any) -> Any:
        if not modality_of(given):
            raise PydanticCustomError("media_type", "Input should be an image, a video or a sound")
        return given


class HasText(Protocol):
    @property
    def text(self) -> str: ...


_Readable = TextPart | RefusalPart | FlatFilePart | NestedFilePart
_ONLY_TEXT = FirstOf("a text part or a text file with its file_data, since only text can stand here")
_ANY_PART = FirstOf(
    "a text part, an image, a video, a sound, or a file with its file_data, since only text and media are read"
)
Part = str | Annotated[_Readable, _ONLY_TEXT]
Content = str | Items[Part]
MediaContent = str | Items[str | Annotated[_Readable | MediaPart, _ANY_PART]]


def text_of(content: str | Sequence[str | HasText | MediaPart]) -> str:
    """Any media have been taken out."""
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else cast(HasText, part).text for part in content)


def content_of(content: str | Sequence[str | HasText | MediaPart | None], location: str) -> str | list[Any]:
    """For a chat message: its text, or a list if it has media. None keeps the place of a part that is not shown."""
    if isinstance(content, str):
        return content
    parts = [
        LocatedPart(part.given, f"{location}[{index}]") if isinstance(part, MediaPart) else text_of([part])
        for index, part in enumerate(content)
        if part is not None
    ]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


class CalledFunction(Schema):
    name: str
    arguments: Unchecked[str | None] = None


class ToolCall(Schema):
    id: Unchecked[str | None] = None
    type: Unchecked[Literal["function"]] = "function"
    function: CalledFunction


class CustomInput(Schema):
    """A call to a custom tool, which takes free text."""

    name: str
    input: str = ""

    def as_function(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": {CUSTOM_INPUT: self.input}}


class CustomCall(Schema):
    id: Unchecked[str | None] = None
    type: Literal["custom"]
    custom: CustomInput


AnyCall = Annotated[ToolCall | CalledFunction | CustomCall, FirstOf("an object whose function has a name")]


class _Message(Verbatim):
    reasoning: Unchecked[str | None] = None
    tool_calls: OrEmpty[Items[AnyCall]] = None
    function_call: OrEmpty[CalledFunction] = None  # the older form of one call
    refusal: Unchecked[str | None] = None
    tool_call_id: Unchecked[str | None] = None


class AssistantMessage(_Message):
    """The chat template gets every key that is not null."""

    role: Literal["assistant"]
    content: MediaContent | None = None


class OtherMessage(_Message):
    """The role is system, developer, user, or any that the chat template knows. It gets every key but nulls."""

    role: str
    content: MediaContent


class ToolMessage(_Message):
    role: Literal["tool"]
    content: MediaContent


def _kind_of_message(given: Any) -> str:
    role = given.get("role") if isinstance(given, dict) else None
    return "AssistantMessage" if role == "assistant" else "ToolMessage" if role == "tool" else "OtherMessage"


ChatMessage = Annotated[
    Annotated[OtherMessage, pydantic.Tag("OtherMessage")]
    | Annotated[AssistantMessage, pydantic.Tag("AssistantMessage")]
    | Annotated[ToolMessage, pydantic.Tag("ToolMessage")],
    pydantic.Discriminator(_kind_of_message),
]


class History(Schema):
    messages: Annotated[Items[ChatMessage], Sized("message", may_be_empty=False)]
