"""gpt-oss's Harmony: a reply is a run of messages, each with a header that names its channel and any recipient.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{...}<|call|>
"""

import re
from typing import Any

from headrace.text.call_forms import CallReader
from headrace.text.custom_call import read_custom_call
from headrace.text.dialects.dialect import ChatData, Dialect
from headrace.text.grammar import Grammars, lark, literal, text_without
from headrace.text.history import joined, with_results_paired
from headrace.text.loose_json import dump
from headrace.text.messages import Message
from headrace.text.reply_parser import Kind, ReplyParser
from headrace.text.scanner import Scan, Scanner, Sink
from headrace.text.thoughts import Thinking, ThoughtBlock
from headrace.text.tool_grammar import CallWriter
from headrace.text.tools import Function, Toolbox

END, RETURN = "<|end|>", "<|return|>"
_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_NEXT = f"{END}{_START}assistant"
_FINAL = f"{_CHANNEL}final{_MESSAGE}"
_NAMESPACE = "functions."
_BODY_ENDS = (END, _START, _CHANNEL)
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_CHANNEL_NAME = re.compile(rf"{re.escape(_CHANNEL)}\s*(analysis|commentary|final|)")
_CALLING = {"role": "assistant", "content": ""}
_ESCAPED_CHANNEL = re.compile(r"<\S{1,8}channel")


class _Thoughts(ThoughtBlock):
    def is_named_in(self, grammar: str) -> bool:
        return bool(_ESCAPED_CHANNEL.search(grammar))

    def state_after(self, prompt: str, template: str) -> Thinking:
        header, has_begun, _ = prompt.rpartition(_START)[2].partition(_MESSAGE)
        if not has_begun:
            return "possible"
        return "open" if header.endswith(_CHANNEL + "analysis") else "none"

    def as_answer(self, text: Grammars) -> Grammars:
        return [lark("final", f"start: {literal(_FINAL)} @{text[0]['name']}"), *text]

    def read_before_answer(self, scanner: Scanner, thinking: Thinking, sink: Sink) -> Scan[None]:
        if thinking == "open" or (yield from _sees_header(scanner)):
            for marker in (_CHANNEL + "final", _MESSAGE):
                sink((yield from scanner.until((marker,), sink)) or "")


def _sees_header(scanner: Scanner) -> Scan[bool]:
    blanks = yield from scanner.skip()
    found = yield from scanner.sees(_CHANNEL, _START, _CONSTRAIN, _MESSAGE, "to=")
    scanner.unread(blanks)
    return bool(found)


class _Parser(ReplyParser):
    openings = (_MESSAGE, *_BODY_ENDS)

    def read_reply(self, thoughts: ThoughtBlock, thinking: Thinking, toolbox: Toolbox | None) -> Scan[None]:
        scanner = self.scanner
        self._shown: set[Kind] = set()
        if thinking == "open":
            yield from self._read_body("reasoning")
        while True:
            if toolbox and (custom := toolbox.forced_custom):
                yield from read_custom_call(scanner, custom, self._emit_call)
            if not (yield from scanner.peek()):
                return
            if (yield from _sees_header(scanner)):
                yield from self._read_message(toolbox)
            else:
                yield from self._read_body("content")

    def _read_message(self, toolbox: Toolbox | None) -> Scan[None]:
        pieces: list[str] = []
        has_body = (yield from self.scanner.until((_MESSAGE, END), pieces.append)) == _MESSAGE
        header = "".join(pieces)
        channels = list(_CHANNEL_NAME.finditer(header))
        kind: Kind = "reasoning" if channels and channels[-1][1] == "analysis" else "content"
        recipient = next((name for name in _RECIPIENT.findall(header) if name != "assistant"), "")
        if not has_body:  # unless the header was cut, the model has put its text there
            if not (self.scanner.is_cut or recipient):
                self.emit(kind, (header[channels[-1].end() :] if channels else header).strip())
        elif toolbox and (name := _function_named(recipient, toolbox)):
            yield from self._read_call(name, toolbox)
        else:  # a message to one of the tools that only OpenAI has, such as python, is part of the reasoning
            yield from self._read_body(kind if recipient.startswith(_NAMESPACE) or not recipient else "reasoning")

    def _read_call(self, name: str, toolbox: Toolbox) -> Scan[None]:
        scanner, types = self.scanner, toolbox.parameter_types
        yield from scanner.skip()
        if (yield from scanner.sees("{", *_BODY_ENDS)) or not (yield from scanner.peek()):
            reader = CallReader(scanner, toolbox, types, self._emit_call, END, is_marked=True, is_enforced=True)
            yield from reader.read_arguments(name)
            yield from self._read_text(lambda _: None)
        else:  # a function of one string may be given that string as it is
            self._emit_call("call", name)
            pieces: list[str] = []
            yield from self._read_text(pieces.append)
            text, own = "".join(pieces), types.get(name, {})
            self._emit_call("arguments", dump({min(own): text}) if list(own.values()) == [{"string"}] else text)
        self.is_in_call = False

    def _read_body(self, kind: Kind) -> Scan[None]:
        separator = "\n\n" if kind in self._shown else ""

        def show(text: str) -> None:
            nonlocal separator
            if text:
                self.emit(kind, separator + text)
                self._shown.add(kind)
                separator = ""

        yield from self._read_text(show)

    def _read_text(self, sink: Sink) -> Scan[None]:
        """Up to the next header."""
        if (found := (yield from self.scanner.until(_BODY_ENDS, sink))) == END:
            yield from self.scanner.skip()
            yield from self.scanner.accept(_START + "assistant")
        elif found:
            self.scanner.unread(found)

    def _emit_call(self, kind: Kind, text: str) -> None:
        self.is_in_call = True
        self.emit(kind, text)


def _function_named(recipient: str, toolbox: Toolbox) -> str:
    if function := toolbox.find(recipient):
        return function.name
    return recipient.removeprefix(_NAMESPACE) if recipient.startswith(_NAMESPACE) else ""


class _Writer(CallWriter):
    """A turn ends with its first call."""

    def call(self, function: Function) -> str:
        header = f"{_CHANNEL}commentary to={_NAMESPACE}{function.name} {_CONSTRAIN}json{_MESSAGE}"
        return f"{literal(header)} {self.arguments(function)}"

    def grammar(self, toolbox: Toolbox, answer: Grammars | None) -> Grammars:
        rules = [self.call_rule(toolbox)]
        if toolbox.required:
            return self.whole("call", rules, None)
        if answer:
            return self.whole(f"call | {literal(_FINAL)} @{answer[0]['name']}", rules, answer)
        rules += [f"TEXT: {text_without(_MESSAGE)}", f"preamble[lazy]: TEXT {literal(_NEXT)}"]
        commentary = literal(f"{_CHANNEL}commentary{_MESSAGE}")
        return self.whole(f"({commentary} preamble)? (call | {literal(_FINAL)} TEXT)", rules, None)


def _adapt(template: str, data: ChatData) -> ChatData:
    """The template shows one call for each message, and one text before it, which it calls `thinking`."""
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for message in with_results_paired(data["messages"]):
        if message["role"] == "tool":
            own = next(index for index, call in enumerate(unanswered) if call["id"] == message["tool_call_id"])
            messages += [*unanswered[: own + 1], message]
            del unanswered[: own + 1]
            continue
        messages += unanswered
        turn = _as_fields(message) if message["role"] == "assistant" else message
        unanswered = [{**_CALLING, "id": call["id"], "tool_calls": [call]} for call in turn.get("tool_calls", ())]
        if unanswered:
            unanswered[0]["thinking"] = joined(turn.get("thinking"), turn["content"])
        else:
            messages.append(turn)
    effort = {"reasoning_effort": DIALECT.efforts[0]} if data.get("enable_thinking") is False else {}
    tools = {"tools": list(map(_printable, data["tools"]))} if isinstance(data["tools"], list) else {}
    return effort | data | tools | {"messages": messages + unanswered}


def _as_fields(message: Message) -> Message:
    """A Python caller may pass a reply back as it was generated, with its headers."""
    texts = {"reasoning": message.get("thinking") or message.get("reasoning_content"), "content": message["content"]}
    if message["content"].startswith(_CHANNEL):
        fragments = DIALECT.new_parser("possible", None).feed(message["content"], last=True)
        texts = {name: "".join(text for kind, text in fragments if kind == name) for name in texts}
    thought = {"thinking": texts["reasoning"]} if texts["reasoning"] else {}
    return {**message, "content": texts["content"], **thought}


def _printable(tool: Any) -> Any:
    """The template fails on a function without a description, and on a choice whose default is not a string."""
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    function = {**function, "description": function.get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties"), dict):
        function["parameters"] = {**parameters, "properties": dict(properties)}
        for name, one in properties.items():
            is_choice = isinstance(one, dict) and (one.get("enum") or one.get("oneOf"))
            if is_choice and not isinstance(one.get("default", ""), str):
                function["parameters"]["properties"][name] = {**one, "default": dump(one["default"])}
    return {**tool, "function": function}


DIALECT = Dialect(
    matches=lambda template: all(marker in template for marker in (_START, _CHANNEL, _MESSAGE)),
    thoughts=_Thoughts(
        opening=f"{_CHANNEL}analysis{_MESSAGE}",
        closing=_NEXT,
        mention=_CHANNEL,
        turn_ends=(_START,),
        blanks="",
        skipping=_FINAL,
    ),
    call_markers=(_START, _CHANNEL, _CONSTRAIN, _MESSAGE, END),
    parser=_Parser,
    writer=_Writer,
    adapt=_adapt,
    marks_turns=True,
    efforts=("low", "medium", "high"),
)
