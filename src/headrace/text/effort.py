"""Gives a chat template a level of reasoning effort that it knows. Clients and templates each have their own levels."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from headrace.core.errors import RequestError

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_USUAL = ("low", "medium", "high")
_VARIABLE = "reasoning_effort"


def with_known_effort(variables: Mapping[str, Any], template: str, levels: Sequence[str] = ()) -> dict[str, Any]:
    """The nearest level, and of two the higher. A word that is not among `LEVELS` is left for the template to judge.

    `levels` are the model's, if its template cannot tell.
    """
    asked = variables.get(_VARIABLE)
    if asked not in LEVELS or _VARIABLE not in template:
        return dict(variables)
    place = LEVELS.index(asked)
    known = list(levels) or _known_levels(template, variables.get("enable_thinking") is not False) or [asked]
    if asked != "none":  # it is no nearer to "minimal" than "low" is, but it would turn reasoning off
        known = [level for level in known if level != "none"] or [asked]
    return {**variables, _VARIABLE: min(reversed(known), key=lambda level: abs(LEVELS.index(level) - place))}


@lru_cache(maxsize=32)
def _known_levels(template: str, is_thinking: bool) -> list[str]:
    """Some templates refuse the levels that they do not know, and others read them as their default."""
    unknown = _probe(template, "unheard-of", is_thinking)

    def knows(level: str) -> bool:
        if (prompt := _probe(template, level, is_thinking)) is None:
            return False
        # The default looks like an unknown word. It is named in the template, or else it is one of the usual three.
        return prompt != unknown or level in _USUAL or f"'{level}'" in template or f'"{level}"' in template

    return list(filter(knows, LEVELS))


def _probe(template: str, level: str, is_thinking: bool) -> str | None:
    from headrace.text.chat_template import render

    variables = {"tools": None, "documents": None, "bos_token": "", "eos_token": "", "add_generation_prompt": True}
    try:
        return render(
            template, [{"role": "user", "content": "?"}], variables | {_VARIABLE: level, "enable_thinking": is_thinking}
        )
    except RequestError:
        return None
