"""Changes to a checked conversation that several templates need."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from headrace.text.dialects.think import THINK
from headrace.text.dialects.tool_call import CLOSING, LIST_CLOSING, LIST_OPENING, OPENING
from headrace.text.loose_json import dump
from headrace.text.messages import Message
from headrace.text.roles import PROBE, renders_probe

Call = dict[str, Any]

_ACKNOWLEDGEMENT = "OK."  # some templates refuse an empty reply
_REPLY_MARKERS = re.compile(
    "|".join(map(re.escape, (OPENING, CLOSING, LIST_OPENING, LIST_CLOSING, THINK.opening, THINK.closing)))
)


def function_of(call: Call) -> Call:
    """Templates print the keys in their order, and models saw the name first."""
    function = call.get("function") or call
    return {"name": function["name"], "arguments": function["arguments"]}


def joined(*texts: object) -> str:
    return "\n\n".join(text for text in texts if text and isinstance(text, str))


def as_json(value: Any) -> str:
    """JSON for a past reply, in which markers keep their meaning. So those within its strings are escaped."""
    return _REPLY_MARKERS.sub(lambda found: "\\u003c" + found[0][1:], dump(value))


def with_calls_in_content(messages: list[Message], write: Callable[[list[Call]], str]) -> list[Message]:
    return [
        {key: value for key, value in message.items() if key != "tool_calls"}
        | {"content": "\n".join(filter(None, (message["content"], write(list(map(function_of, calls))))))}
        if (calls := message.get("tool_calls"))
        else message
        for message in messages
    ]


def with_results_paired(messages: list[Message]) -> list[Message]:
    """Every call has an id, and the results after a message are in the order of its calls, with their ids.

    A result whose id matches no call belongs to the first that has no result. Without such a call it is the user's.
    """
    paired: list[Message] = []
    for position, (message, results) in enumerate(_with_their_results(messages)):
        calls = [
            {**call, "id": str(call.get("id") or f"call {position} {index}"), "function": function_of(call)}
            for index, call in enumerate(message.get("tool_calls", ()) if message else ())
        ]
        if message:
            paired.append({**message, "tool_calls": calls} if calls else message)
        by_id: dict[str, list[Message]] = {}
        for result in reversed(results):
            by_id.setdefault(str(result.get("tool_call_id")), []).append(result)
        own = [found.pop() if (found := by_id.get(call["id"])) else None for call in calls]
        taken = set(map(id, own))
        others = (result for result in results if id(result) not in taken)
        for call, known in zip(calls, own, strict=True):
            if answer := known or next(others, None):
                paired.append({**answer, "tool_call_id": call["id"], "name": call["function"]["name"]})
        paired += ({"role": "user", "content": result["content"]} for result in others)
    return paired


def _with_their_results(messages: Sequence[Message]) -> list[tuple[Message | None, list[Message]]]:
    groups: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message["role"] == "tool":
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def with_alternating_roles(template: str, messages: list[Message]) -> list[Message]:
    """For a template that refuses a system turn, or two turns in a row of one role. Calls and results do not count."""
    if messages[0]["role"] == "system" and _refuses(template, "system", "user"):
        messages = _with_neighbours_joined([{**messages[0], "role": "user"}, *messages[1:2]]) + messages[2:]
    if not _refuses(template, "user", "user"):
        return messages
    kept = [one for one in messages[:-1] if one["role"] != "assistant" or one["content"] or "tool_calls" in one]
    turns: list[Message] = []
    expected = "user"
    for message in _with_neighbours_joined([*kept, messages[-1]]):
        if message["role"] in ("user", "assistant") and "tool_calls" not in message:
            if message["role"] != expected:
                turns.append({"role": expected, "content": _ACKNOWLEDGEMENT * (expected == "assistant")})
            expected = "assistant" if message["role"] == "user" else "user"
        turns.append(message)
    return turns


def _with_neighbours_joined(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        before = runs[-1][-1] if runs else {}
        if message["role"] == before.get("role") != "tool" and "tool_calls" not in before:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [{**run[-1], "content": joined(*(message["content"] for message in run))} for run in runs]


@lru_cache(maxsize=64)
def _refuses(template: str, *roles: str) -> bool:
    """Whether it refuses turns of these roles, although it takes a user's turn alone."""
    turns = [{"role": role, "content": PROBE} for role in roles]
    return renders_probe(template, turns, None) is None and bool(renders_probe(template, turns[-1:], None))
