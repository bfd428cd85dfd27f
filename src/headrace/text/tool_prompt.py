"""Shows tools, past calls and their results to a model whose chat template has no place for them, as Hermes does."""

from functools import lru_cache
from typing import Any

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.core.log import log_rarely
from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.tool_call import CLOSING, OPENING
from headrace.text.history import Call, as_json, function_of
from headrace.text.loose_json import dump
from headrace.text.messages import Message, normalize_messages, plain_data
from headrace.text.roles import PROBE, probe_tools, renders_probe, usual_role

_RESULT_OPENING, _RESULT_CLOSING = "<tool_response>", "</tool_response>"
_INSTRUCTIONS = f"""To use one, reply with its name and its arguments as JSON, in this form:
{OPENING}
{{"name": "function name", "arguments": {{"parameter": "value"}}}}
{CLOSING}
Its result will come back between {_RESULT_OPENING} and {_RESULT_CLOSING}. If you need no function, just answer."""
_QUESTION: Message = {"role": "user", "content": "?"}


def with_tools_shown(template: str, dialect: Dialect, conversation: Any, tools: Any) -> tuple[Any, Any]:
    """The messages and the tools to give to `template`."""
    describes = bool(tools) and not (dialect.places_tools or shows_tools(template))
    keeps_calls = dialect.places_calls or shows_calls(template)
    if not describes and keeps_calls:
        return conversation, tools
    messages = normalize_messages(conversation)
    if not keeps_calls and (describes or any("tool_calls" in message for message in messages)):
        messages = _with_calls_as_text(messages)
    if not describes:
        return messages, tools
    if not isinstance(listed := plain_data("tools", tools), list):
        Checker(RequestError).refuse("tools", tools, "a list")
    log_rarely("The chat template has no place for tools, so they are described at the start of the conversation.")
    description = "\n".join(["You can use these functions:", "<tools>", *map(dump, listed), "</tools>", _INSTRUCTIONS])
    first, *rest = messages
    if usual_role(first["role"]) in ("system", "developer"):
        return [{**first, "content": f"{first['content']}\n\n{description}".lstrip()}, *rest], None
    if _shows_system(template):
        return [{"role": "system", "content": description}, *messages], None
    return [{**first, "content": f"{description}\n\n{first['content']}"}, *rest], None


def write_calls(functions: list[Call]) -> str:
    return "\n".join(f"{OPENING}\n{as_json(function)}\n{CLOSING}" for function in functions)


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Results become one user's turn, with any that follows them, since some templates want the roles to alternate."""
    turns: list[tuple[Message, list[str]]] = []
    follows_result = False
    for message in messages:
        role, texts = usual_role(message["role"]), [message["content"]]
        if role == "tool":
            content = message["content"].replace(_RESULT_CLOSING, _RESULT_CLOSING.replace("/", "\\/"))
            message, texts = {"role": "user"}, [f"{_RESULT_OPENING}\n{content}\n{_RESULT_CLOSING}"]
        texts.append(write_calls(list(map(function_of, message.get("tool_calls", ())))))
        if not (follows_result and role in ("tool", "user")):
            turns.append(({key: value for key, value in message.items() if key != "tool_calls"}, []))
        turns[-1][1].extend(texts)
        follows_result = role == "tool"
    return [{**message, "content": "\n".join(filter(None, texts))} for message, texts in turns]


@lru_cache(maxsize=16)
def shows_tools(template: str) -> bool:
    """A template that refuses the probe gets the benefit of the doubt, if it speaks of tools at all."""
    return "tools" in template and renders_probe(template, [_QUESTION], probe_tools(PROBE)) is not False


@lru_cache(maxsize=16)
def shows_calls(template: str) -> bool:
    call = {"id": "call00000", "type": "function", "function": {"name": PROBE, "arguments": {"a": PROBE}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    is_shown = renders_probe(template, [_QUESTION, answer], probe_tools("f"))
    return "tool_calls" in template if is_shown is None else is_shown


@lru_cache(maxsize=16)
def _shows_system(template: str) -> bool:
    return bool(renders_probe(template, [{"role": "system", "content": PROBE}, _QUESTION], None))
