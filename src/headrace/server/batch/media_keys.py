"""What a line's media add to the key of its row. A line of text gets nothing, whatever the options for media are."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.core.errors import RequestError
from headrace.frontend.inputs import InputProcessor
from headrace.text.attachments import modality_of, source_and_detail

# The engine options that can change a row with media, or make an error of it.
MEDIA_OPTIONS = (
    *("mm_processor_kwargs", "limit_mm_per_prompt", "allowed_media_domains", "allowed_local_media_path"),
    *("max_image_pixels", "max_video_frames", "max_media_seconds", "max_media_bytes", "mmproj"),
)


def media_key(inputs: InputProcessor, body: Mapping[str, Any]) -> list[object]:
    """A local file counts by its size and time of change. What a URL gives cannot be known without fetching it."""
    if not (parts := list(_media_parts([body.get("messages"), body.get("input")]))):
        return []
    try:
        key: list[object] = [inputs.media.found.identity]
    except RequestError:
        return []
    key += [getattr(inputs.model.options, name) for name in MEDIA_OPTIONS]
    for part, modality in parts:
        with contextlib.suppress(RequestError, OSError):
            source, _ = source_and_detail(part, modality, "")
            for name in source if isinstance(source, list) else [source]:
                if isinstance(name, str) and name[:5].lower().startswith(("file:", "/")):
                    status = inputs.media.sources.local_path(name).stat()
                    key.append([status.st_size, status.st_mtime_ns])
    return key


def _media_parts(value: object) -> Iterator[tuple[Mapping[str, Any], str]]:
    """In the form of any of the APIs."""
    if isinstance(value, list):
        for one in value:
            yield from _media_parts(one) if isinstance(one, list | dict) else ()
    elif isinstance(value, dict) and "role" not in value and (modality := modality_of(value)):
        yield value, modality
    elif isinstance(value, dict):
        yield from _media_parts([value.get("content"), value.get("output")])
