"""Turns OpenAI-style messages into the plain data that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError

Message = dict[str, Any]

_check = Checker(RequestError)


def plain_data(name: str, value: Any) -> Any:
    """A copy made of JSON's types, so that a template can call nothing of the caller's."""

    def convert(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        if hasattr(other, "model_dump"):  # a reply object of an API client, passed back as history
            return other.model_dump(exclude_none=True)
        raise TypeError(f"it holds a {type(other).__name__}")

    try:
        return json.loads(json.dumps(value, default=convert))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must be made of lists, dicts, strings and numbers, but {error}.") from None


def normalize_messages(messages: Any) -> list[Message]:
    messages = plain_data("messages", messages)
    if not isinstance(messages, list) or not messages:
        _check.refuse("messages", messages, "a list of at least one message")
    return [_normalize(f"messages[{index}]", message) for index, message in enumerate(messages)]


def without_developer_role(messages: list[Message]) -> list[Message]:
    """Makes those system turns, each joined to one just before it, since some templates allow only one."""
    turns: list[tuple[Message, list[str]]] = []
    for message in messages:
        is_developer = message["role"] == "developer"
        if not (is_developer and turns and turns[-1][0]["role"] == "system"):
            turns.append(({**message, "role": "system"} if is_developer else message, []))
        turns[-1][1].append(message["content"])
    return [{**message, "content": "\n\n".join(texts)} for message, texts in turns]


def _normalize(name: str, given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        _check.refuse(name, given, "an object with a role and content")
    message = {key: value for key, value in given.items() if value is not None}
    if "content" not in message and message["role"] != "assistant":
        _check.refuse(f"{name}.content", None, "a string or a list of text parts")
    message["content"] = text_of(f"{name}.content", message.get("content", ""))
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            _check.refuse(f"{name}.tool_calls", calls, "a list")
        message["tool_calls"] = [_tool_call(f"{name}.tool_calls[{index}]", call) for index, call in enumerate(calls)]
    return message


def text_of(name: str, content: Any) -> str:
    if not isinstance(content, list):
        return _check.text(name, content)
    texts = []
    for part in content:
        if isinstance(part, dict):
            kind = part.get("type", "text")
            if kind not in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
                raise RequestError(
                    f"{name} has a part of type {show(kind)}, but only text is supported. Send text parts."
                )
            part = part.get("refusal" if kind == "refusal" else "text")
        texts.append(_check.text(f"a text part of {name}", part))
    return "\n".join(texts)


def _tool_call(name: str, call: Any) -> Any:
    """The API carries arguments as a JSON string; templates want the mapping."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        _check.refuse(name, call, "an object whose function has a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):  # a call that was cut short must not block the rest of its conversation
            arguments = {"unparsed": arguments}
    function["arguments"] = arguments
    return call
