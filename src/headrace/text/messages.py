"""Turns OpenAI-style messages into the plain data that chat templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.text.surrogates import without_lone_surrogates

Message = dict[str, Any]

_check = Checker(RequestError)
_PLAIN_TYPES = {"role": str, "content": str}
_BILLING_HEADER = re.compile(r"^x-anthropic-billing-header:(?:(?: *\w+=[^;\s]*;?)+|.*)\s*", re.MULTILINE)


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
    if not _is_plain(messages):
        messages = _flatten(messages)
    for index, message in enumerate(messages):
        _check.text(f"messages[{index}].content", message["content"])
    return list(messages)


def without_developer_role(messages: list[Message]) -> list[Message]:
    """Makes those system turns, each joined to one just before it, since some templates allow only one."""
    turns: list[tuple[Message, list[str]]] = []
    for message in messages:
        is_developer = message["role"] == "developer"
        if not (is_developer and turns and turns[-1][0]["role"] == "system"):
            turns.append(({**message, "role": "system"} if is_developer else message, []))
        turns[-1][1].append(message["content"])
    return [{**message, "content": "\n\n".join(texts)} for message, texts in turns]


def without_billing_header(messages: list[Message]) -> list[Message]:
    """Claude Code begins its system prompt with a line for Anthropic's accounts, which gateways pass on.

    It differs in each request, so nothing after it would ever be found in the prefix cache.
    """
    kept = []
    for message in messages:
        if message["role"] not in ("system", "developer") or not _BILLING_HEADER.search(message["content"]):
            kept.append(message)
        elif (content := _BILLING_HEADER.sub("", message["content"])) or (not kept and message is messages[-1]):
            kept.append({**message, "content": content})
    return kept


def _is_plain(messages: Any) -> bool:
    """Whether each has only a role and a string. That usual case does not wait for pydantic to be imported."""
    if not isinstance(messages, list) or not messages:
        return False
    return all(
        isinstance(message, dict) and {key: type(value) for key, value in message.items()} == _PLAIN_TYPES
        for message in messages
    )


def _flatten(given: Any) -> list[Message]:
    """Checks the messages, drops their nulls and joins their text parts. The calls in `given` are changed in place."""
    from headrace.text.message_schema import CustomCall, History, ToolCall, text_of

    messages = []
    for checked in History.read({"messages": given}).messages:
        message = {key: value for key, value in checked.given.items() if value is not None}
        message["content"] = text_of(checked.content or (checked.refusal if isinstance(checked.refusal, str) else ""))
        if "reasoning" in message:
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = calls
        for call, shape in zip(calls or (), checked.tool_calls or (), strict=True):
            if isinstance(shape, CustomCall):
                del call["custom"]
                call |= {"type": "function", "function": shape.custom.as_function()}
                continue
            function = call["function"] if isinstance(shape, ToolCall) else call
            function["arguments"] = _decode_arguments(function.get("arguments") or {})
        if (older := checked.function_call) and not calls:  # a client that sends both means one call
            del message["function_call"]
            function = {"name": older.name, "arguments": _decode_arguments(older.arguments or {})}
            message["tool_calls"] = [{"type": "function", "function": function}]
        messages.append(message)
    return messages


def _decode_arguments(arguments: Any) -> Any:
    """The API carries arguments as a JSON string; templates want the mapping."""
    try:
        return json.loads(without_lone_surrogates(arguments)) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):  # a call that was cut short must not block the rest of its conversation
        return {"unparsed": arguments}
