"""Gives a chat template each message's content in the form that it shows: a string, or a list of parts."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from headrace.core.errors import RequestError
from headrace.text.attachments import Attachments
from headrace.text.chat_template import render_as_given
from headrace.text.messages import Message
from headrace.text.roles import PROBE, PROBE_CALL

_READS_PARTS = re.compile(r"""['"]text['"]|\.text\b""")


def with_text_parts(template: str, messages: Sequence[Message]) -> Sequence[Message]:
    """For a template that takes only lists, as LLaVA's does, and would show nothing of a string."""
    if not _reads_parts(template):
        return messages
    return [
        {**message, "content": [_text_part(message["content"])]}
        if isinstance(message.get("content"), str) and _needs_parts(template, _probed_role(message))
        else message
        for message in messages
    ]


def with_media_shown(
    template: str, messages: Sequence[Message], attachments: Attachments, placeholders: Mapping[str, str] | None
) -> list[Message]:
    """Where the template would not write a medium's placeholder once for its part, that stands in the text."""
    shown = []
    for message in messages:
        pieces = attachments.split(message.get("content", ""))
        if len(pieces) == 1:
            shown.append(message)
            continue
        role, parts = _probed_role(message), []
        for index, piece in enumerate(pieces):
            if index % 2:
                modality = attachments.by_word[piece].modality
                if placeholders is None or _writes(template, role, modality, placeholders[modality]):
                    parts.append(_media_part(modality))
                else:
                    parts.append(_text_part(placeholders[modality]))
            elif piece:
                parts.append(_text_part(piece))
        is_text = all(part["type"] == "text" for part in parts)
        shown.append({**message, "content": "\n".join(part["text"] for part in parts) if is_text else parts})
    return shown


@lru_cache(maxsize=64)
def shows_modality(template: str, modality: str) -> bool:
    """Whether a user's part of this modality adds to the prompt."""
    without, beside = (_probe(template, "user", [*parts, _text_part(PROBE)]) for parts in ([], [_media_part(modality)]))
    return beside not in ("", without) and repr(_media_part(modality)) not in beside


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _media_part(modality: str) -> dict[str, str]:
    """Some templates look at the type, and others for a key."""
    return {"type": modality, modality: modality}


def _probed_role(message: Message) -> str:
    return str(message["role"]) if message["role"] in ("system", "assistant", "tool") else "user"


@lru_cache(maxsize=64)
def _reads_parts(template: str) -> bool:
    return bool(_READS_PARTS.search(template))


@lru_cache(maxsize=256)
def _needs_parts(template: str, role: str) -> bool:
    if PROBE in _probe(template, role, PROBE):
        return False
    return PROBE in (prompt := _probe(template, role, [_text_part(PROBE)])) and repr(_text_part(PROBE)) not in prompt


@lru_cache(maxsize=256)
def _writes(template: str, role: str, modality: str, placeholder: str) -> bool:
    return _probe(template, role, [_media_part(modality), _text_part(PROBE)]).count(placeholder) == 1


def _probe(template: str, role: str, content: Any) -> str:
    """The prompt of a short conversation that has such a message, or nothing if the template refuses it."""
    question: Any = "?" if role == "user" or not _needs_parts(template, "user") else [_text_part("?")]
    asked, probe = {"role": "user", "content": question}, {"role": role, "content": content}
    calling = {"role": "assistant", "content": question, "tool_calls": [PROBE_CALL]}
    conversations = {
        "user": [probe],
        "system": [probe, asked],
        "assistant": [asked, probe, asked],
        "tool": [asked, calling, probe | {"name": "f", "tool_call_id": PROBE_CALL["id"]}],
    }
    variables = {"tools": None, "documents": None, "bos_token": "", "eos_token": "", "add_generation_prompt": True}
    try:
        return render_as_given(template, conversations[role], variables)
    except RequestError:
        return ""
