"""Checks of single values, with messages that say what would have been accepted."""

import math
import numbers
import reprlib
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


def show(value: object) -> str:
    """`value` for a message: quoted, escaped and short."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"  # repr refuses the largest
    return _short.repr(value)


def closest(name: str, known: Iterable[str]) -> str | None:
    """The name that `name` is probably a slip for. One that merely shares a word with it means something else."""
    import difflib

    alike = [other for other in known if abs(len(other) - len(name)) <= 3]
    shuffled = [other for other in alike if sorted(other) == sorted(name)]  # in a short name, one swap is a lot
    matches = difflib.get_close_matches(name, alike, 1, 0.87) or difflib.get_close_matches(name, shuffled, 1, 0.75)
    return matches[0] if matches else None


@dataclass(frozen=True)
class Range:
    """The integers, or the finite numbers, in [low, high], or with `above` in (low, high]."""

    kind: type[int] | type[float]
    low: float
    high: float | None = None
    above: bool = False

    def __contains__(self, value: float) -> bool:
        ceiling = math.inf if self.kind is int else sys.float_info.max
        is_high_enough = value > self.low if self.above else value >= self.low
        return is_high_enough and value <= (ceiling if self.high is None else self.high)

    def __str__(self) -> str:
        low, high = self.low, self.high
        if self.kind is int:
            return f"an integer of at least {low}" if high is None else f"an integer from {low} to {high}"
        lower = f"above {low:g}" if self.above else f"of at least {low:g}"
        return f"a finite number {lower}" + ("" if high is None else f" and at most {high:g}")


@dataclass(frozen=True)
class Checker:
    """Raises `error`, with `context` before the value's name."""

    error: type[Exception]
    context: str = ""

    def refuse(self, name: str, value: object, expected: str) -> NoReturn:
        raise self.error(f"{self.context}{name} must be {expected}, but is {show(value)}.")

    def within(self, name: str, value: Any, allowed: Range) -> Any:
        """`value` as a Python number of the range's kind."""
        is_kind = isinstance(value, numbers.Integral if allowed.kind is int else numbers.Real)
        given = value.item() if is_kind and hasattr(value, "item") else value  # NumPy's
        if not is_kind or isinstance(value, bool) or given not in allowed:
            self.refuse(name, value, str(allowed))
        return allowed.kind(given)

    def integer(self, name: str, value: object, low: int, high: int | None = None) -> int:
        return int(self.within(name, value, Range(int, low, high)))

    def token_ids(self, name: str, values: Iterable[object], last: int) -> list[int]:
        return [
            one if type(one) is int and 0 <= one <= last else self.integer(f"a token id in {name}", one, 0, last)
            for one in values
        ]

    def number(self, name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
        """A finite number in [low, high], or with `above` in (low, high]."""
        return float(self.within(name, value, Range(float, low, high if high < math.inf else None, above)))

    def flag(self, name: str, value: object) -> bool:
        if not isinstance(value, bool):
            self.refuse(name, value, "true or false")
        return value

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, value, "one of " + ", ".join(map(repr, choices)))
        return value

    def text(self, name: str, value: object) -> str:
        if not isinstance(value, str):
            self.refuse(name, value, "a string")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"{self.context}{name} holds the lone surrogate {value[error.start]!a} at character {error.start}. "
                "Send valid Unicode text."
            ) from None
        return value
