"""Mistral's calls before its eleventh tokenizer: [TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]

The parser reads the later form too, which is that of `bracket_args`.
"""

import hashlib
import re
from dataclasses import replace
from functools import lru_cache

from headrace.text.call_forms import CallReader
from headrace.text.call_list import ListParser, ListWriter
from headrace.text.dialects.dialect import ChatData, Dialect
from headrace.text.dialects.think import THINK
from headrace.text.history import joined, with_results_paired
from headrace.text.messages import Message
from headrace.text.roles import PROBE, PROBE_CALL, renders_probe
from headrace.text.scanner import Scan
from headrace.text.thoughts import ThoughtBlock

CALLS, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
THOUGHTS = ThoughtBlock(
    opening="[THINK]", closing="[/THINK]", mention="THINK]", turn_ends=("[/INST]", "[/TOOL_RESULTS]")
)
_ID_LENGTH = 9
_ID = re.compile(f"[a-zA-Z0-9]{{{_ID_LENGTH}}}")
_NAME_END = re.compile(r"[\s\[{<]")


class BracketParser(ListParser):
    opening = CALLS
    openings = (CALLS,)
    may_always_think = True
    call_id_length = _ID_LENGTH

    def sees_own_form(self) -> Scan[str]:
        next_one = yield from self.scanner.peek()
        return "" if _NAME_END.match(next_one) else next_one

    def read_call(self, reader: CallReader) -> Scan[bool]:
        scanner = self.scanner
        if not (yield from self.sees_own_form()):
            return (yield from super().read_call(reader))
        name = reader.function_named((yield from scanner.text_up_to(_NAME_END)))
        if (yield from scanner.accept(CALL_ID)):
            yield from scanner.text_up_to(_NAME_END)
        is_call = (yield from scanner.accept_after_blanks(ARGUMENTS)) or (yield from scanner.sees("{"))
        if name and is_call:
            yield from reader.read_arguments(name)
        return bool(name and is_call)


class _Writer(ListWriter):
    opening = CALLS
    list_opening = r"/ ?\[/"  # SentencePiece's models write a space


def _adapt(template: str, data: ChatData) -> ChatData:
    messages = [_with_short_ids(message) for message in with_results_paired(data["messages"])]
    if THOUGHTS.mention in template:
        messages = list(map(_with_thought_shown, messages))
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if users and messages[0]["role"] == "system" and messages[-1]["role"] != "user" and _forgets_system(template):
        last = messages[users[-1]]
        messages[users[-1]] = {**last, "content": joined(messages[0]["content"], last["content"])}
        del messages[0]
    return data | {"messages": messages}


def _short_id(given: str) -> str:
    """The templates refuse any other id. A call and its result get the same one, in every request."""
    if _ID.fullmatch(given):
        return given
    return hashlib.blake2b(given.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _with_short_ids(message: Message) -> Message:
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": _short_id(call["id"])} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": _short_id(message["tool_call_id"])} if message["role"] == "tool" else message


def _with_thought_shown(message: Message) -> Message:
    """These models are meant to see their earlier thoughts, and the templates have no field for them."""
    thought = message.get("reasoning_content")
    if message["role"] != "assistant" or not thought or not isinstance(thought, str):
        return message
    for marker in DIALECT.markers:
        thought = thought.replace(marker, f"{marker[0]} {marker[1:]}")
    return {**message, "content": f"{THOUGHTS.opening}{thought}{THOUGHTS.closing}{message['content']}"}


@lru_cache(maxsize=16)
def _forgets_system(template: str) -> bool:
    """Some templates put the system prompt in the last message, and only if that is the user's."""
    messages: list[Message] = [
        {"role": "system", "content": PROBE},
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]},
        {"role": "tool", "content": "!", "tool_call_id": PROBE_CALL["id"]},
    ]
    return renders_probe(template, messages, None) is False


DIALECT = Dialect(
    matches=lambda template: CALLS in template or THOUGHTS.opening in template,
    thoughts=THOUGHTS,
    other_thoughts=(replace(THINK, turn_ends=THOUGHTS.turn_ends),),
    call_markers=(CALLS, CALL_ID, ARGUMENTS),
    parser=BracketParser,
    writer=_Writer,
    adapt=_adapt,
)
