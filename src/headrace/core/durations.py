"""Lengths of time as Ollama's `keep_alive` spells them."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_NUMBER, _UNIT = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+", "|".join(filter(None, _UNITS))
_MAX_CHARACTERS = 100
_MAX_SECONDS = 9e9  # Go's longest duration, which its clients send to mean for ever

EXPECTED_DURATION = 'seconds, or a duration such as "5m" or "1h30m"'


def duration_seconds(given: object) -> float | None:
    """Infinity if it is negative, and None if it is no duration."""
    if isinstance(given, str) and len(given) <= _MAX_CHARACTERS:
        if not re.fullmatch(rf"[+-]?(?:{_NUMBER}|(?:(?:{_NUMBER})(?:{_UNIT}))+)", text := given.strip()):
            return None
        length = sum(float(number) * _UNITS[unit] for number, unit in re.findall(rf"({_NUMBER})({_UNIT}|)", text))
        given = -length if text.startswith("-") else length
    if isinstance(given, bool) or not isinstance(given, int | float) or given != given:
        return None
    return abs(float(given)) if 0 <= given < _MAX_SECONDS else math.inf
