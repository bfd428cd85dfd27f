"""Renders chat templates as transformers does, in Jinja's sandbox."""

import json
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from headrace.core.errors import RequestError
from headrace.text.messages import Message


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
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        reason = f"line {getattr(error, 'lineno', 1)}: {error}"
        raise RequestError(f"The chat template is not valid Jinja ({reason}). Pass another as chat_template.") from None


def render(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    try:
        return template.render({**variables, "messages": messages})
    except Exception as error:  # a template can make any operation fail
        raise RequestError(
            f"The chat template refused these messages ({error}). Check their roles and order."
        ) from None


def render_unfinished(source: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """The conversation up to the end of its last message's text, for the model to continue."""
    mark = uuid.uuid4().hex
    *earlier, last = messages
    rendered = render(source, [*earlier, {**last, "content": f"{last['content']}{mark} "}], variables)
    text, found, rest = rendered.rpartition(mark)
    if not found:
        raise RequestError("The chat template leaves out the last message, so it cannot be continued. End on another.")
    return text if rest.startswith(" ") else text.rstrip()  # as the template trims, so do we
