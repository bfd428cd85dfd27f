"""Chooses a dialect from a chat template."""

import importlib

from headrace.text.dialects.dialect import Dialect

# The first that matches a template is chosen, so the more particular come first.
_FILES = (
    "function_tags",
    "hermes",
    "bare_json",
)
DIALECTS: dict[str, Dialect] = {name: importlib.import_module(f"{__package__}.{name}").DIALECT for name in _FILES}
DEFAULT_DIALECT = DIALECTS["hermes"]  # a template that knows no tools gets calls that a grammar can still enforce


def dialect_of(template: str) -> Dialect:
    return next((dialect for dialect in DIALECTS.values() if dialect.matches(template)), DEFAULT_DIALECT)
