"""Takes the images, video and sound out of a conversation, so that all else can treat its messages as text.

A secret word stays in each one's place until the chat template is given the messages.
"""

import mimetypes
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.log import log_rarely
from headrace.core.media import MODALITIES, GivenMedium
from headrace.text.documents import decode_document

# By a part's type. vLLM lets a part leave that out, if it has the type as a key.
PART_MODALITIES = {
    **dict.fromkeys(("image_url", "input_image", "image_pil", "image"), "image"),
    **dict.fromkeys(("video_url", "input_video", "video"), "video"),
    **dict.fromkeys(("audio_url", "input_audio", "audio"), "audio"),
}
_LEFT_OUT = "[An image is left out here, because this model reads only text.]"

_check = Checker(RequestError)


class LocatedPart(NamedTuple):
    """A part that came from elsewhere in a request than its place among the messages shows."""

    part: Mapping[str, Any]
    location: str


class Attachments:
    """One conversation's media. `takes` says whether the model takes a modality."""

    def __init__(self, takes: Callable[[str], bool], keywords: object = None, cache_salt: str = "") -> None:
        self.keywords, self.cache_salt = keywords, cache_salt  # the first are the request's mm_processor_kwargs
        self.by_word: dict[str, GivenMedium] = {}
        self.already_read: dict[str, Any] = {}  # by word, since a conversation may be rendered several times
        self._takes = takes
        self._secret = f"media{uuid.uuid4().hex}"

    def detach(self, messages: Any) -> Any:
        """The messages with words in place of their media. Whatever is malformed is left for their own check."""
        if not isinstance(messages, list | tuple):
            return messages
        return [self._detached(message, f"messages[{index}].content") for index, message in enumerate(messages)]

    def split(self, text: str) -> list[str]:
        """Texts at the even places, and words at the odd ones. The line breaks that joined them are dropped."""
        return re.split(rf"\n?({self._secret}[0-9]+x)\n?", text) if self.by_word else [text]

    def words_in(self, messages: list[dict[str, Any]]) -> list[str]:
        return [word for message in messages for word in self.split(message.get("content", ""))[1::2]]

    def _detached(self, message: Any, location: str) -> Any:
        if not (isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple)):
            return message
        is_result = message.get("role") == "tool"
        content = [self._word(part, f"{location}[{index}]", is_result) for index, part in enumerate(parts)]
        is_text = content and all(isinstance(part, str) for part in content)
        return {**message, "content": "\n".join(content) if is_text else content}

    def _word(self, part: Any, location: str, is_result: bool) -> Any:
        if isinstance(part, LocatedPart):
            part, location = part
        if not (modality := modality_of(part)):
            return part
        location += f" ({part['type']})" if part.get("type") else ""
        if not self._takes(modality):
            if not (is_result and modality == "image"):
                return self._add(GivenMedium(location, modality, None))  # whoever reads it says why it is refused
            # The model asked for it, and a refusal would block every later turn of the conversation.
            log_rarely("An image in a tool's result is left out, and the model is told so.")
            return _LEFT_OUT
        return self._add(GivenMedium(location, modality, *source_and_detail(part, modality, location)))

    def _add(self, medium: GivenMedium) -> str:
        word = f"{self._secret}{len(self.by_word)}x"
        self.by_word[word] = medium
        return word


def modality_of(part: object) -> str | None:
    """None unless it is a part with an image, a video or a sound."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type") or next((key for key in PART_MODALITIES if part.get(key) is not None), None)
    if kind in ("file", "input_file"):
        return _modality_of_file(_file_of(part))
    return PART_MODALITIES.get(kind) if isinstance(kind, str) else None


def _file_of(part: Mapping[str, Any]) -> Mapping[str, Any]:
    return part["file"] if isinstance(part.get("file"), Mapping) else part


def _modality_of_file(file: Mapping[str, Any]) -> str | None:
    """A file that reads as text is text, whatever its label: a name that ends in .ts also stands for a video."""
    if not isinstance(data := file.get("file_data"), str):
        return None
    labels = [data[5:30] if data.startswith("data:") else "", mimetypes.guess_type(str(file.get("filename")))[0] or ""]
    if not (modality := next((one for label in labels for one in MODALITIES if label.startswith(f"{one}/")), None)):
        return None
    try:
        decode_document(data)
    except ValueError:
        return modality
    return None


def _first(mapping: Mapping[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def source_and_detail(part: Mapping[str, Any], modality: str, location: str) -> tuple[Any, str | None]:
    """The source is a URL, a path or a Python object. It is None for a part that only marks a place."""
    keys = [key for key, own in PART_MODALITIES.items() if own == modality]
    inner = _first(part, *keys, "source", "file")
    holder = part if inner is None else inner if isinstance(inner, Mapping) else {"url": inner}
    source = _first(holder, "url", "path")
    if (data := _first(holder, "data", "file_data", "base64")) is not None:
        source = f"data:;base64,{data}" if isinstance(data, str) and not data.startswith("data:") else data
    if source is None and (file_id := holder.get("file_id")):
        raise RequestError(f"{location} names the file {show(file_id)}, but files are not looked up. Send its data.")
    # Names within other JSON could reach a decoder, which must never be the one to open them.
    has_names = isinstance(source, list) and any(isinstance(one, list | dict) for one in source)
    if has_names or isinstance(source, dict | int | float):
        _check.refuse(f"the {modality} of {location}", source, "a URL, such as a data URL")
    if (detail := holder.get("detail") or part.get("detail")) is not None:
        _check.choice(f"the detail of {location}", detail, ("auto", "low", "high", "original"))
    return source, {"low": "low", "high": "high", "original": "high"}.get(detail or "")
