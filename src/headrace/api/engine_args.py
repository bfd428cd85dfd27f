"""The engine's options as an object, for the constructors that take one in vLLM."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_type_hints

from headrace.core.checks import Checker
from headrace.core.errors import OptionError
from headrace.core.ignored_options import IGNORED_OPTIONS, NEUTRAL_OPTIONS
from headrace.core.options import EngineOptions, check_option_names

Args = TypeVar("Args", bound="EngineArgs")

_OWN_FIELDS = dataclasses.fields(EngineOptions)
_DEFAULTS = {
    **{field.name: None if field.default is dataclasses.MISSING else field.default for field in _OWN_FIELDS},
    **dict.fromkeys(("logits_processors", *IGNORED_OPTIONS, *NEUTRAL_OPTIONS)),
}

if TYPE_CHECKING:
    _Fields = argparse.Namespace
else:  # a dataclass, since scripts pass `dataclasses.asdict(args)` to LLM
    _Fields = dataclasses.make_dataclass(
        "_Fields",
        [
            (name, Any, dataclasses.field(default=default, repr=name != "hf_token"))
            for name, default in _DEFAULTS.items()
        ],
    )


class EngineArgs(_Fields):
    """The keywords of `LLM`. Their names are checked at once, and their values when an engine is made of them."""

    def __init__(self, model: Any = None, **options: Any) -> None:
        check_option_names(options.keys() - {"logits_processors"})
        super().__init__(model=model, **options)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each of the engine's options."""
        group, kinds = parser.add_argument_group("Engine"), get_type_hints(EngineOptions)
        for field in _OWN_FIELDS:
            kind = (get_args(kinds[field.name]) or [kinds[field.name]])[0]
            parsing: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
            flag, description = "--" + field.name.replace("_", "-"), field.metadata.get("help", "").replace("%", "%%")
            group.add_argument(flag, default=_DEFAULTS[field.name], help=description, **parsing)
        return parser

    @classmethod
    def from_cli_args(cls: type[Args], args: argparse.Namespace) -> Args:
        """Passes over the script's own flags."""
        return cls(**{name: value for name, value in vars(args).items() if name in _DEFAULTS})


class AsyncEngineArgs(EngineArgs):
    """The same options."""


def keywords_of(engine_args: object) -> dict[str, Any]:
    if not isinstance(engine_args, EngineArgs):
        Checker(OptionError).refuse("engine_args", engine_args, "a headrace.EngineArgs")
    return dict(vars(engine_args))
