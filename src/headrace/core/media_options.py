"""Checks the engine's options for images, video and sound."""

import json
import os
import re
from typing import TYPE_CHECKING

from headrace.core.checks import Checker
from headrace.core.errors import OptionError
from headrace.core.media import MODALITIES

if TYPE_CHECKING:
    from headrace.core.options import EngineOptions

MAX_IMAGE_PIXELS, MAX_VIDEO_FRAMES, MAX_MEDIA_SECONDS = 180_000_000, 1024, 7200.0  # by default
_USUAL_COUNT = 999
_DOMAIN = re.compile(r"\*|(\*\.)?[\w.-]+(:[0-9]+)?|[0-9a-f:]+|\[[0-9a-f:]+\](:[0-9]+)?", re.IGNORECASE | re.ASCII)

_check = Checker(OptionError)


def older_counts(given: str | None) -> str | None:
    """vLLM used to write limit_mm_per_prompt as image=2,video=1."""
    if not (isinstance(given, str) and re.fullmatch(r"(\w+=[0-9]{1,9},)+", f"{given},")):
        return given
    return json.dumps({name: int(count) for name, count in re.findall(r"(\w+)=([0-9]+)", given)})


def media_counts(options: "EngineOptions") -> dict[str, int]:
    """The most of each modality in one prompt. vLLM's sizes beside a count only tell it what memory to set aside."""
    counts = dict.fromkeys(MODALITIES, _USUAL_COUNT)
    for modality, given in json.loads(options.limit_mm_per_prompt or "{}").items():
        _check.choice("each key of limit_mm_per_prompt", modality, MODALITIES)
        count = given.get("count", _USUAL_COUNT) if isinstance(given, dict) else given
        counts[modality] = _check.integer(f"limit_mm_per_prompt.{modality}", count, 0)
    return counts


def check_media_options(options: "EngineOptions") -> None:
    media_counts(options)
    for name in ("max_image_pixels", "max_video_frames", "max_media_bytes"):
        setattr(options, name, _check.integer(name, getattr(options, name), 1))
    options.max_media_seconds = _check.number("max_media_seconds", options.max_media_seconds, 0, above=True)
    if (domains := options.allowed_media_domains) is not None:
        if not isinstance(domains, list | tuple | set):
            _check.refuse("allowed_media_domains", domains, "a list of hosts")
        for domain in domains:
            if not (isinstance(domain, str) and _DOMAIN.fullmatch(domain)):
                _check.refuse("each of allowed_media_domains", domain, "a host, such as example.com or *.example.com")
        options.allowed_media_domains = sorted(domains)
    path = options.allowed_local_media_path  # vLLM's default is the empty string
    if path and not (isinstance(path, str | os.PathLike) and os.path.isdir(os.path.expanduser(path))):
        _check.refuse("allowed_local_media_path", path, "a folder")
    options.allowed_local_media_path = os.path.abspath(os.path.expanduser(path)) if path else None
