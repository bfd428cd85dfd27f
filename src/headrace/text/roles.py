"""Gives each message a role that its chat template shows, since many templates skip a role that they do not know."""

from functools import lru_cache
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.text.messages import Message

ROLES = ("system", "developer", "user", "assistant", "tool")
_SYNONYMS = {
    "human": "user",
    **dict.fromkeys(("ai", "bot", "gpt", "model"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation"), "tool"),
}
_MAX_ROLE_CHARACTERS = 64  # that are probed, and so kept in the cache
PROBE = "probe7c1e"
PROBE_CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}


def with_known_roles(messages: list[Message], template: str, *, has_tools: bool) -> list[Message]:
    """A role that the template shows is kept as it is spelled."""
    roles = [_role(index, message["role"], template, has_tools) for index, message in enumerate(messages)]
    return [{**message, "role": role} for message, role in zip(messages, roles, strict=True)]


def shows_developer_turns(messages: list[Message], template: str, *, has_tools: bool) -> bool:
    has_late_one = any(message["role"] == "developer" for message in messages[1:])
    return "developer" in template and (not has_late_one or bool(_shows(template, "developer", False, has_tools)))


def with_late_system_shown(messages: list[Message], template: str, *, has_tools: bool) -> list[Message]:
    """For a template that takes a system turn only at the start. Moving one there would spoil the cached prefix.

    Its text joins the turn before it, since a new user turn would make a template drop the thoughts since the last.
    After the assistant's turn it begins the user's.
    """
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    if _shows(template, "system", False, has_tools) or not _shows(template, "user", False, has_tools):
        return messages
    turns: list[tuple[Message, list[str]]] = []
    for message in messages:
        before = turns[-1][0]["role"] if turns else None
        if message["role"] == "system":
            joins = before not in (None, "assistant")
        else:
            joins = message["role"] == "user" and before == "system" and len(turns) > 1
        if not joins:
            turns.append((message, []))
        turns[-1][1].append(message["content"])
    joined = [{**message, "content": "\n\n".join(filter(None, texts))} for message, texts in turns]
    return [joined[0], *({**turn, "role": "user"} if turn["role"] == "system" else turn for turn in joined[1:])]


def _role(index: int, role: str, template: str, has_tools: bool) -> str:
    def shows(candidate: str) -> bool | None:
        return _shows(template, candidate[:_MAX_ROLE_CHARACTERS], index == 0, has_tools)

    if role in ("user", "assistant", "developer"):
        return role
    if role not in ROLES:
        if f"'{role}'" in template or f'"{role}"' in template or shows(role):
            return role
        if (usual := usual_role(role)) in ROLES:
            return _role(index, usual, template, has_tools)
    if shows(role) is not False or not shows("user"):  # the template refuses it, or leaves out any turn in this place
        return role
    if role in ROLES:
        return "user"
    raise RequestError(
        f"messages[{index}] has the role {show(role)}, which the chat template would leave out. "
        f"Use one of {', '.join(ROLES)}."
    )


@lru_cache(maxsize=256)
def _shows(template: str, role: str, is_first: bool, has_tools: bool) -> bool | None:
    """Whether a short conversation's prompt has the content of a message of this role. None if it is refused."""
    question, probe = {"role": "user", "content": "?"}, {"role": role, "content": PROBE}
    answer: dict[str, Any] = {"role": "assistant", "content": "!"}
    if role == "tool":
        answer["tool_calls"] = [PROBE_CALL]
        probe |= {"name": "f", "tool_call_id": "call00000"}
    if not is_first:
        messages = [question, answer, probe]
    else:
        messages = [probe, answer, question] if role == "user" else [probe, question]
    return renders_probe(template, messages, probe_tools("f") if has_tools else None)


def usual_role(role: str) -> str:
    return _SYNONYMS.get(role.strip().lower(), role.strip().lower())


def probe_tools(name: str) -> list[dict[str, Any]]:
    function = {"name": name, "description": "f", "parameters": {"type": "object", "properties": {}}}
    return [{"type": "function", "function": function}]


def renders_probe(template: str, messages: list[Message], tools: list[dict[str, Any]] | None) -> bool | None:
    """Whether the prompt has the word `PROBE`. None if the template refuses them."""
    from headrace.text.chat_template import render

    variables = {"tools": tools, "documents": None, "bos_token": "", "eos_token": "", "add_generation_prompt": True}
    try:
        return PROBE in render(template, messages, variables)
    except RequestError:
        return None
