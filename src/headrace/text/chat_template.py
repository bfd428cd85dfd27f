"""Renders chat templates as transformers does, in a sandbox."""

import json
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser

from headrace.core.errors import RequestError
from headrace.text.messages import Message
from headrace.text.template_budget import OverBudget
from headrace.text.template_sandbox import Sandbox, current_budget, render_within_budget

_MAX_CHARACTERS = 100_000
_MAX_REASON_CHARACTERS = 500


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which the models never saw."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    current_budget().expect(indent if isinstance(indent, int) else 0)
    return "".join(current_budget().hold_all(encoder.iterencode(value)))


def _strftime_now(pattern: str) -> str:
    current_budget().expect(1024 * len(pattern))  # a field may be padded to any width
    return datetime.now().strftime(pattern)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    if len(source) > _MAX_CHARACTERS:
        raise RequestError(
            f"The chat template has {len(source)} characters, over {_MAX_CHARACTERS}. Pass another as chat_template."
        )
    sandbox = Sandbox(
        {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    try:
        return sandbox.load(source)
    # Python's own compiler raises the last four, for code that is nested too deeply or a number that is too long.
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError, MemoryError, ValueError) as error:
        reason = f"line {getattr(error, 'lineno', 1)}: {str(error)[:_MAX_REASON_CHARACTERS]}"
        raise RequestError(f"The chat template is not valid Jinja ({reason}). Pass another as chat_template.") from None


def render(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    from headrace.text.content_parts import with_text_parts

    return render_as_given(source, with_text_parts(source, messages), variables)


def render_as_given(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    try:
        return render_within_budget(template, {**variables, "messages": messages})
    except OverBudget as error:
        raise RequestError(f"The chat template {error}, so it was stopped. Pass another as chat_template.") from None
    except Exception as error:  # a template can make any operation fail
        reason = str(error)[:_MAX_REASON_CHARACTERS]
        raise RequestError(
            f"The chat template refused these messages ({reason}). Check their roles and order."
        ) from None


def render_unfinished(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The conversation up to the end of its last message's text, for the model to continue."""
    mark = uuid.uuid4().hex
    *earlier, last = messages
    given, ending = last["content"], f"{mark} "
    content = given + ending if isinstance(given, str) else [*given, {"type": "text", "text": ending}]
    rendered = render(source, [*earlier, {**last, "content": content}], variables)
    text, found, rest = rendered.rpartition(mark)
    if not found:
        raise RequestError("The chat template leaves out the last message, so it cannot be continued. End on another.")
    return text if rest.startswith(" ") else text.rstrip()  # as the template trims, so do we
