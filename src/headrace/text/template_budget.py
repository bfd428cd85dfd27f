"""The time and memory that one rendering of a chat template may use. Both grow with the conversation."""

import math
import sys
import time
from collections.abc import ItemsView, Iterable, KeysView, ValuesView
from typing import Any

import jinja2

# An allowance, and how much more for each byte that the template's arguments take in memory.
_SECONDS = 0.8, 2e-6
_VALUE_BYTES = 4 << 20, 8
_TOTAL_BYTES = 64 << 20, 64
_MAX_INTEGER_BITS = 256
_ENTRY_BYTES = 128  # of remembering a value
_SCALARS = frozenset([bool, float, type(None)])


class OverBudget(jinja2.TemplateRuntimeError):
    """Its message completes "The template ..."."""


class Budget:
    """Values cannot be changed, so each is weighed once. They are kept, so that their ids stay their own."""

    def __init__(self, arguments: object) -> None:
        self._weights: dict[int, tuple[object, float]] = {}
        self._spent, self._value_bytes = 0.0, math.inf
        size = self.weigh(arguments)
        seconds, self._value_bytes, self._total_bytes = (
            allowance + rate * size for allowance, rate in (_SECONDS, _VALUE_BYTES, _TOTAL_BYTES)
        )
        self._seconds, self._deadline = seconds, time.thread_time() + seconds

    def weigh(self, value: Any) -> float:
        """Its bytes, with a part counted as often as it appears: so printing or comparing it costs about as much."""
        if type(value) in _SCALARS or (type(value) is int and value.bit_length() <= _MAX_INTEGER_BITS):
            return 32
        if known := self._weights.get(id(value)):
            return known[1]
        weight: float = sys.getsizeof(value)
        self._spent += weight + _ENTRY_BYTES
        if weight > self._value_bytes or isinstance(value, str | int | range | jinja2.Undefined):
            pass
        elif isinstance(value, dict):
            weight += sum(map(self.weigh, value)) + sum(map(self.weigh, value.values()))
        elif isinstance(value, list | set | KeysView | ValuesView | ItemsView):
            weight += sum(map(self.weigh, value))
        elif isinstance(value, tuple):  # the factor bounds their depth: hashing a deep one overflows the stack
            weight = 1.1 * (weight + sum(map(self.weigh, value)))
        else:  # such as a namespace or a macro, whose attributes may be as large as any value
            weight = self._value_bytes / 8
        self._weights[id(value)] = value, weight
        return weight

    def expect(self, num_bytes: float) -> None:
        """Before or after making a value of this size."""
        if num_bytes > self._value_bytes:
            raise OverBudget(f"makes a value of over {self._value_bytes / 1e6:.0f} MB")
        if self._spent > self._total_bytes:
            raise OverBudget(f"uses over {self._total_bytes / 1e6:.0f} MB")
        if time.thread_time() > self._deadline:
            raise OverBudget(f"runs for over {self._seconds:.1f} seconds")

    def expect_bits(self, num_bits: float) -> None:
        if num_bits > _MAX_INTEGER_BITS:
            raise OverBudget(f"makes a number of over {_MAX_INTEGER_BITS} bits")

    def hold(self, value: Any) -> Any:
        if type(value) is int and id(value) not in self._weights:
            self.expect_bits(value.bit_length())
        self.expect(self.weigh(value))
        return value

    def copy(self, value: Any) -> Any:
        """For a value that is about to be written out."""
        weight = self.weigh(value)
        self._spent += weight
        self.expect(weight)
        return value

    def hold_all(self, items: Iterable[Any]) -> list[Any]:
        """Stops a lazy sequence once it is too much for one value."""
        held, total = [], 0.0
        for item in items:
            total += self.weigh(item)
            self.expect(total)
            held.append(item)
        return held
