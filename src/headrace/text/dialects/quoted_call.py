"""Gemma 4's calls, which are not JSON: <|tool_call>call:f{city:<|"|>Paris<|"|>,days:2}<tool_call|>"""

import re
from functools import partial

from headrace.text.call_forms import CallReader
from headrace.text.call_parser import CallParser
from headrace.text.dialects.dialect import ChatData, Dialect
from headrace.text.dialects.tool_call import CLOSING, OPENING
from headrace.text.grammar import literal
from headrace.text.history import joined, with_results_paired
from headrace.text.messages import Message, without_developer_role
from headrace.text.quoted_grammar import QuotedGrammar
from headrace.text.quoted_values import read_quoted_object
from headrace.text.scanner import Scan
from headrace.text.thoughts import ThoughtBlock
from headrace.text.tool_grammar import CallWriter, arguments_schema
from headrace.text.tools import Function

_OPENING, _CLOSING, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CHANNEL, _CHANNEL_END = "<|channel>", "<channel|>"
_CALL = "call:"
_NAME_END = re.compile(r"[\s{<]")


class _Parser(CallParser):
    opening, closing = _OPENING, _CLOSING
    openings = separators = (_OPENING,)
    other_markers, other_closings = (OPENING,), (CLOSING,)
    may_always_think = True

    def sees_own_form(self) -> Scan[str]:
        return self.scanner.sees(_CALL)

    def read_call(self, reader: CallReader) -> Scan[bool]:
        scanner = self.scanner
        if not (yield from scanner.accept(_CALL)):
            return (yield from super().read_call(reader))
        name = reader.function_named((yield from scanner.text_up_to(_NAME_END)))
        yield from scanner.skip()
        if not (name and (start := (yield from scanner.sees("{", _CLOSING)))):
            return False
        reader.emit("call", name)
        if start == _CLOSING:
            reader.emit("arguments", "{}")
        else:
            yield from read_quoted_object(
                scanner, _QUOTE, partial(reader.emit, "arguments"), reader.coerced_types(name)
            )
        return True


class _Writer(CallWriter):
    opening = _OPENING
    separators = _Parser.separators

    def call(self, function: Function) -> str:
        arguments = QuotedGrammar(self, function, _QUOTE).arguments(arguments_schema(function))
        return f"{literal(_CALL + function.name)} {arguments} {literal(_CLOSING)}"


def _adapt(template: str, data: ChatData) -> ChatData:
    """The template would put a call's text after its result, and end the model's turn there.

    So in the turn under way that text joins the thought before the call, and in earlier turns it begins the answer.
    """
    given = with_results_paired(without_developer_role(data["messages"]))
    answers: list[Message | None] = []  # the one that follows each message within its turn, from the last
    for message in reversed(given):
        following = answers[-1] if answers and message["role"] != "user" else None
        answers.append(message if message["role"] == "assistant" and "tool_calls" not in message else following)
    messages, texts = [], []
    for message, answer in zip(given, reversed(answers), strict=True):
        if "tool_calls" in message and answer:
            texts.append(message["content"])
            messages.append({**message, "content": ""})
        elif "tool_calls" in message and message["content"]:
            thought = joined(message.get("reasoning_content"), message["content"])
            messages.append({**message, "content": "", "reasoning": thought, "reasoning_content": thought})
        elif message is answer:
            messages.append({**message, "content": joined(*texts, message["content"])})
            texts = []
        else:
            messages.append(message)
    return data | {"messages": messages}


DIALECT = Dialect(
    matches=lambda template: _OPENING in template or _CHANNEL in template,
    thoughts=ThoughtBlock(
        opening=_CHANNEL + "thought",
        closing=_CHANNEL_END,
        mention=_CHANNEL_END.removesuffix("|>"),
        turn_ends=("<|turn>", "<tool_response|>"),
        answer_closings=(f"{_CHANNEL}thought\n{_CHANNEL_END}", _CHANNEL_END),  # the models sometimes add one
    ),
    call_markers=(_OPENING, _CLOSING, _QUOTE, _CHANNEL),
    parser=_Parser,
    writer=_Writer,
    adapt=_adapt,
)
