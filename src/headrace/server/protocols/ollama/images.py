"""A request's `images`, as the parts of a message."""

import base64
import contextlib
from collections.abc import Sequence
from typing import Any

from headrace.server.protocols.common import Json
from headrace.text.attachments import LocatedPart

_IMAGE_PLACE = "[img]"


def content_with_images(text: str, images: Sequence[str], location: str) -> str | list[Any]:
    """Each image takes the place of one [img]. Any others go before the text."""
    if not images:
        return text
    media = [LocatedPart(_part(data), f"{location}[{index}]") for index, data in enumerate(images)]
    first, *others = text.split(_IMAGE_PLACE, len(media))
    placed = [part for pair in zip(media, others, strict=False) for part in pair]
    return [part for part in (*media[len(others) :], first, *placed) if part]


def _part(data: str) -> Json:
    """It is base64, and never a URL to fetch. Ollama takes sounds in the same list as images."""
    beginning = b""
    with contextlib.suppress(ValueError):  # whoever reads the whole says what is wrong with it
        beginning = base64.b64decode(data[:16])
    is_sound = beginning[8:12] == b"WAVE" or beginning.startswith((b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2"))
    return {"type": "audio" if is_sound else "image", "data": data}
