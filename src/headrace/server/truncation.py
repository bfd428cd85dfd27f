"""Shortens a conversation that has outgrown the context, for `truncation: "auto"` and Ollama's `truncate`."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from headrace.frontend.conversation import Conversation
from headrace.frontend.prompts import PromptTooLong
from headrace.server import limits
from headrace.server.served_model import ServedModel

Messages = list[dict[str, Any]]

_GAP = "\n[...]\n"
_MIN_CHARACTERS = 32


def prompt_room(served: ServedModel, max_tokens: int | None, max_prompt_tokens: int) -> int:
    """The most tokens of a prompt that is to leave some of the context for its reply."""
    context = served.inputs.prompts.max_length
    return min(max_prompt_tokens, context - min(max_tokens or context // 16, context // 4))


def fit_conversation(
    served: ServedModel,
    conversation: Conversation,
    max_tokens: int | None,
    max_prompt_tokens: int | None = None,
    *,
    may_cut: bool = True,
) -> Conversation:
    """Drops the oldest turns, and then, if it may cut, the middle of the longest messages. System turns and tools stay.

    Its media have been detached, and go only with their turns. If nothing helps it is returned whole, to be refused.
    """
    context, messages = served.inputs.prompts.max_length, conversation.messages
    assert conversation.attachments
    split = conversation.attachments.split
    most = max_prompt_tokens or context
    usual_room = prompt_room(served, max_tokens, most)

    def fits(candidate: Messages, room: int = usual_room) -> bool:
        if len(candidate) > limits.MAX_MESSAGES:
            return False
        try:
            return len(served.chat_prompt(replace(conversation, messages=candidate)).token_ids) <= room
        except PromptTooLong:
            return False

    def first_that_fits(steps: Sequence[int], shorten: Callable[[int], Messages]) -> Messages | None:
        index = bisect.bisect_left(steps, True, key=lambda step: fits(shorten(step)))
        return shorten(steps[index]) if index < len(steps) else None

    if not messages or fits(messages):
        return conversation
    starts = _starts(messages, most // 3)
    shorter = first_that_fits(starts, lambda start: _from(messages, start))
    if shorter is None:
        last = _from(messages, starts[-1])
        stays_whole = not may_cut or fits(last, min(most, context - 1))
        shorter = last if stays_whole else first_that_fits(_lengths(last), lambda length: _cut(last, length, split))
    return replace(conversation, messages=shorter or messages)


def _starts(messages: Messages, step_bytes: int) -> list[int]:
    """The indices from which the conversation may be kept. None parts a call from its result.

    Each new start costs a whole prefill. So they are `step_bytes` apart, and later turns do not move them.
    """
    starts, latest, num_bytes = [0], 0, 0
    for index, message in enumerate(messages):
        follows_result = index > 0 and messages[index - 1]["role"] == "tool"
        if message["role"] == "user" or (message["role"] == "assistant" and follows_result):
            latest = index
            if num_bytes >= step_bytes:
                starts.append(index)
                num_bytes = 0
        if message["role"] != "system":
            num_bytes += len(msgspec.json.encode(message))
    return starts if starts[-1] == latest else [*starts, latest]


def _from(messages: Messages, start: int) -> Messages:
    """Earlier system messages stay. So does the user's request, if `start` is among the calls made for it."""
    kept = [message for message in messages[:start] if message["role"] == "system"]
    if messages[start]["role"] != "user":
        kept += [message for message in messages[:start] if message["role"] == "user"][-1:]
    return kept + messages[start:]


def _lengths(messages: Messages) -> list[int]:
    """Ever smaller bounds on a message's characters."""
    lengths = [max(len(message["content"]) for message in messages)]
    while lengths[-1] > _MIN_CHARACTERS:
        lengths.append(lengths[-1] * 9 // 10)
    return lengths


def _cut(messages: Messages, length: int, split: Callable[[str], list[str]]) -> Messages:
    def cut(text: str) -> str:
        return text[: length // 2] + _GAP + text[-(length // 2) :] if len(text) > length + len(_GAP) else text

    def cut_between_media(content: str) -> str:
        return "\n".join(piece if index % 2 else cut(piece) for index, piece in enumerate(split(content)) if piece)

    return [
        one if one["role"] == "system" else one | {"content": cut_between_media(one["content"])} for one in messages
    ]
