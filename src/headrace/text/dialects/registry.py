"""Chooses a dialect from a chat template."""

import importlib

from headrace.text.dialects.dialect import Dialect

# The first that matches a template is chosen, so the more particular come first.
_FILES = (
    "harmony",
    "quoted_call",
    "bracket_args",
    "bracket_list",
    "functools_list",
    "system_tools",
    "xml_tools",
    "function_tags",
    "hermes",
    "role_list",
    "bare_json",
)
DIALECTS: dict[str, Dialect] = {name: importlib.import_module(f"{__package__}.{name}").DIALECT for name in _FILES}
DEFAULT_DIALECT = DIALECTS["hermes"]  # a template that knows no tools gets calls that a grammar can still enforce


def dialect_of(template: str) -> Dialect:
    found = next((dialect for dialect in DIALECTS.values() if dialect.matches(template)), DEFAULT_DIALECT)
    return found.for_template(template)
