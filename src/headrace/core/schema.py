"""The types in which JSON input is declared. One declaration both validates a value and gives its JSON schema.

Importing this module imports pydantic, which takes about 0.2 seconds, so the Python API does that only on demand.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, TypeVar, cast

import pydantic
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from headrace.core.checks import Range, show
from headrace.core.collector import collector_paused
from headrace.core.errors import RequestError

T = TypeVar("T")
SchemaType = TypeVar("SchemaType", bound="Schema")
Path = list[str | int]

building = threading.Lock()  # validators are built on first use, which pydantic cannot do on two threads at once

# A list is refused at its first bad item, so a million bad items cost no more than one.
Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
# The JSON schema says what is meant, but any value passes: a chat template may have a use for it.
Unchecked = Annotated[T, pydantic.SkipValidation()]
# An empty or false value of any type counts as null.
OrEmpty = Annotated[T | None, pydantic.BeforeValidator(lambda value: value or None)]
# Any value passes, and counts as true unless it is empty, zero or null.
Truthy = Annotated[bool, pydantic.BeforeValidator(bool)]


class Schema(pydantic.BaseModel):
    """A JSON object. Its unknown keys are passed over."""

    model_config = pydantic.ConfigDict(defer_build=True)

    @classmethod
    def read(cls: type[SchemaType], data: dict[str, Any]) -> SchemaType:
        with building:
            cls.model_rebuild()
        try:
            with collector_paused():  # it would triple the time that 100,000 objects take
                return cls.model_validate(data)
        except pydantic.ValidationError as failure:
            errors = failure.errors(include_url=False)
        raise _explain([error for error in errors if error["loc"][0] == errors[0]["loc"][0]], data)


class Verbatim(Schema):
    """An object that is also kept as it came, with its unknown keys and their order, to be handed on."""

    __slots__ = ("_given",)

    @property
    def given(self) -> dict[str, Any]:
        given: dict[str, Any] = self._given  # type: ignore[attr-defined]
        return given

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _keep(cls, given: Any, validate: Callable[[Any], T]) -> T:
        result = validate(given)
        object.__setattr__(result, "_given", given)
        return result


class FieldError(RequestError):
    """`field` is the top-level one. `is_wrong_type` says that it is missing, or as a whole of the wrong type."""

    def __init__(self, message: str, field: str = "", *, is_wrong_type: bool = False) -> None:
        super().__init__(message)
        self.field = field
        self.is_wrong_type = is_wrong_type


@dataclass(frozen=True)
class Within:
    """Annotates a field that is a number with its range."""

    range: Range

    def __get_pydantic_core_schema__(self, source: Any, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
        def check(value: float) -> float:
            if value not in self.range:
                raise Expected(str(self.range))
            return value

        return core_schema.no_info_after_validator_function(check, handler(source))

    def __get_pydantic_json_schema__(self, core: CoreSchema, handler: pydantic.GetJsonSchemaHandler) -> JsonSchemaValue:
        bounds = {"exclusiveMinimum" if self.range.above else "minimum": self.range.low, "maximum": self.range.high}
        return handler(core) | {key: bound for key, bound in bounds.items() if bound is not None}


@dataclass(frozen=True)
class Sized:
    """Annotates a string, list or mapping with its length, which is checked before any of its items."""

    unit: str
    most: int | None = None
    may_be_empty: bool = True

    def __get_pydantic_core_schema__(self, source: Any, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
        kind = getattr(source, "__origin__", source)

        def check(value: Any) -> Any:
            if not isinstance(value, kind):  # the type's own validator refuses it
                return value
            if not value and not self.may_be_empty:
                raise ValueError("is empty. Give at least one " + self.unit)
            if self.most is not None and len(value) > self.most:
                raise ValueError(f"has a length of {len(value)}, but the limit is {self.most}. Shorten it")
            return value

        return core_schema.no_info_before_validator_function(check, handler(source))

    def __get_pydantic_json_schema__(self, core: CoreSchema, handler: pydantic.GetJsonSchemaHandler) -> JsonSchemaValue:
        schema = handler(core)
        keyword = {"string": "Length", "array": "Items", "object": "Properties"}[schema["type"]]
        bounds = {f"min{keyword}": None if self.may_be_empty else 1, f"max{keyword}": self.most}
        return schema | {key: bound for key, bound in bounds.items() if bound is not None}


@dataclass(frozen=True)
class FirstOf:
    """Annotates a union, of which the first member that fits is taken. `expected` describes them all, for a refusal.

    `kinds` are the Python types of the members' JSON.
    """

    expected: str
    kinds: tuple[type, ...] = (dict,)

    def __get_pydantic_core_schema__(self, source: Any, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
        def refuse(value: Any) -> NoReturn:
            raise _NoneFits(self.expected, is_wrong_type=not isinstance(value, self.kinds))

        # The refusal is one more member, so that a value that fits costs no call into Python.
        members = cast(core_schema.UnionSchema, handler(source))["choices"]
        last = core_schema.no_info_plain_validator_function(refuse)
        return core_schema.union_schema([*members, last], mode="left_to_right")


class Expected(ValueError):
    """Its message describes the values that would have passed."""

    def __init__(self, expected: str, *, is_wrong_type: bool = False) -> None:
        super().__init__(expected)
        self.is_wrong_type = is_wrong_type


class _NoneFits(Expected):
    """No member of a `FirstOf` does."""


def _path(error: ErrorDetails, value: Any) -> Path:
    """The keys and indices that lead to the error. Its own location also has the names of union members."""
    path: Path = []
    for step in error["loc"]:
        steps = range(len(value)) if isinstance(value, list) and isinstance(step, int) else ()
        if step in (value if isinstance(value, dict) else steps):
            path.append(step)
            value = value[step]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path


def _cause(error: ErrorDetails) -> Exception | None:
    """What one of our own validators raised."""
    return error["ctx"]["error"] if error["type"] == "value_error" else None


def _most_telling(errors: list[ErrorDetails], data: dict[str, Any]) -> ErrorDetails:
    """Each member of a union has its errors, and the member that got deepest is the one that was meant.

    In a `FirstOf`, a wrong or missing key may only show that another member was meant, so its description stands.
    """
    unions = [_path(error, data) for error in errors if isinstance(_cause(error), _NoneFits)]

    def rank(error: ErrorDetails) -> tuple[int, bool]:
        path = _path(error, data)
        for union in sorted(unions, key=len, reverse=True):
            if path == union and isinstance(path[-1], int):  # an item of a list that could also have been one item
                break
            if path[: len(union)] == union and (len(path) == len(union) + 1 or error["type"] == "missing"):
                return len(union), False
        return len(path), _cause(error) is not None

    return max(errors, key=rank)


def _explain(errors: list[ErrorDetails], data: dict[str, Any]) -> FieldError:
    first = _most_telling(errors, data)
    field, *rest = path = _path(first, data)
    name = str(field) + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in rest)
    is_wrong_type = True
    if first["type"] == "missing":
        problem = "is missing. Add it"
    elif isinstance(cause := _cause(first), Expected):
        problem, is_wrong_type = f"must be {cause}, but is {show(first['input'])}", cause.is_wrong_type
    elif cause is not None:
        problem, is_wrong_type = str(cause), False
    else:
        wanted = dict.fromkeys(_wanted(error) for error in errors if _path(error, data) == path)
        problem = f"is {show(first['input'])}. " + " or ".join(wanted).replace(" or Input should be ", " or ")
    return FieldError(f"{name} {problem}.", str(field), is_wrong_type=is_wrong_type and not rest)


def _wanted(error: ErrorDetails) -> str:
    """For an object, pydantic's own message would name our class."""
    return "Input should be an object" if error["type"] in ("model_type", "dict_type") else error["msg"]
