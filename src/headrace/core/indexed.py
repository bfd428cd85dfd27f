"""Says which of a call's inputs a refusal is about."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from headrace.core.errors import RequestError

Given = TypeVar("Given")
Made = TypeVar("Made")


def map_indexed(make: Callable[[Given], Made], inputs: Sequence[Given], noun: str = "Prompt") -> list[Made]:
    """`make` of each input. Where there are several, an error keeps its class, and begins with the input's index."""
    made: list[Made] = []
    try:
        for given in inputs:
            made.append(make(given))
    except RequestError as error:
        if len(inputs) > 1:
            error.args = (f"{noun} {len(made)}: {error}",)
        raise
    return made
