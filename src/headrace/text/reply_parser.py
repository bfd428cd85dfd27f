"""Splits a reply into reasoning, content and tool calls as it arrives. An unstreamed reply goes the same way."""

import json
from typing import Any, Literal, NamedTuple

from headrace.text.scanner import Scan, Scanner
from headrace.text.tools import Toolbox, json_type

# open: the prompt ends inside a think block. possible: the model may begin one.
Thinking = Literal["none", "possible", "open"]
Kind = Literal["reasoning", "content", "call", "arguments"]

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the tag form's template writes them


class Fragment(NamedTuple):
    """A "call" holds a function's whole name, and the "arguments" after it join to its JSON object."""

    kind: Kind
    text: str


def thinking_of(template: str, prompt: str) -> Thinking:
    turn = prompt[max(prompt.rfind(end) for end in ("<|im_end|>", "<|eot_id|>", "<\uff5cAssistant\uff5c>")) + 1 :]
    if len(turn) == len(prompt):  # no known end of a turn, so only the very end is surely not a user's text
        turn = prompt.rstrip()[-len("</think>") :]
    if "</think>" in turn:
        return "none"
    return "open" if "<think>" in turn else "possible" if "think>" in template else "none"


class ReplyParser:
    """What looks like a call and turns out not to be is content, so no text is lost."""

    def __init__(self, thinking: Thinking, toolbox: Toolbox | None) -> None:
        self._scanner = Scanner()
        self._fragments: list[tuple[Kind, list[str]]] = []
        self._blanks: list[str] = []  # whitespace that is dropped if a marker follows it
        self._num_calls = 0
        self._muted = False
        self._parameter_types = toolbox.parameter_types if toolbox else {}  # now, while a refusal is still possible
        self._steps = self._reply(thinking, toolbox)

    def feed(self, text: str, *, last: bool = False) -> list[Fragment]:
        self._scanner.feed(text, last=last)
        next(self._steps, None)
        fragments, self._fragments = self._fragments, []
        return [Fragment(kind, "".join(pieces)) for kind, pieces in fragments]

    def _emit(self, kind: Kind, text: str) -> None:
        if not text or (self._muted and kind in ("call", "arguments")):
            return
        if kind == "call" or not self._fragments or self._fragments[-1][0] != kind:
            self._fragments.append((kind, []))
        self._fragments[-1][1].append(text)

    def _emit_trimmed(self, kind: Kind, text: str, blanks: str) -> None:
        if kept := text.rstrip(blanks):
            self._emit(kind, "".join(self._blanks) + kept)
            self._blanks.clear()
        self._blanks.append(text[len(kept) :])

    def _reply(self, thinking: Thinking, toolbox: Toolbox | None) -> Scan[None]:
        scanner = self._scanner
        if thinking == "open" or (thinking == "possible" and (yield from self._accept_after_blanks("<think>"))):
            yield from scanner.skip("\n")
            yield from scanner.until(("</think>",), lambda text: self._emit_trimmed("reasoning", text, "\n"))
            self._blanks.clear()
            yield from scanner.skip("\n")
        if toolbox and toolbox.form == "llama":
            while (yield from self._attempt(self._llama_call(toolbox), "")):
                yield from scanner.skip(" \t\r\n;,")
        elif toolbox:
            yield from self._marked_calls(toolbox)
        self._emit("content", "".join(self._blanks))
        yield from scanner.until((), lambda text: self._emit("content", text))

    def _marked_calls(self, toolbox: Toolbox) -> Scan[None]:
        read_call = self._tag_call if toolbox.form == "tags" else self._json_call
        while (yield from self._scanner.until(("<tool_call>",), self._emit_content)):
            if (yield from self._attempt(read_call(toolbox), "<tool_call>")):
                yield from self._accept_after_blanks("</tool_call>")
                yield from self._scanner.skip()

    def _emit_content(self, text: str) -> None:
        self._emit_trimmed("content", text, " \t\r\n")

    def _attempt(self, call: Scan[None], marker: str) -> Scan[bool]:
        """Runs `call`. Unless that names a function, what it read is content: reading it again could be quadratic."""
        num_calls = self._num_calls
        self._scanner.record()
        yield from call
        if self._num_calls == num_calls:
            self._emit_content(marker + self._scanner.recorded())
        return self._num_calls > num_calls

    def _begin_call(self, name: str, toolbox: Toolbox) -> None:
        self._scanner.recorded()
        self._muted = self._num_calls > 0 and not toolbox.parallel
        self._num_calls += 1
        self._blanks.clear()
        self._emit("call", name)

    def _accept_after_blanks(self, marker: str) -> Scan[bool]:
        self._scanner.record()
        yield from self._scanner.skip()
        blanks = self._scanner.recorded()
        if not (found := (yield from self._scanner.accept(marker))):
            self._scanner.unread(blanks)
        return found

    def _json_text(self) -> Scan[str]:
        pieces: list[str] = []
        yield from self._scanner.skip()
        yield from self._scanner.json_value(pieces.append)
        yield from self._scanner.skip()
        return "".join(pieces)

    def _llama_call(self, toolbox: Toolbox) -> Scan[None]:
        yield from self._scanner.skip()
        yield from self._scanner.accept("<|python_tag|>")
        yield from self._json_call(toolbox, bare=True)

    def _json_call(self, toolbox: Toolbox, *, bare: bool = False) -> Scan[None]:
        """Without a marker, a `bare` object is a call only if it names an offered function and has arguments."""
        scanner = self._scanner
        yield from scanner.skip()
        if not (yield from scanner.accept("{")):
            return
        name, arguments, begun, streamed = None, None, False, False
        while isinstance(key := _parse((yield from self._json_text())), str) and (yield from scanner.accept(":")):
            yield from scanner.skip()
            wanted = key in ("arguments", "parameters") and not streamed
            if wanted and name and (yield from scanner.peek()) == "{":
                if not begun:
                    self._begin_call(name, toolbox)
                begun = streamed = True
                yield from scanner.json_value(lambda text: self._emit("arguments", text))
                yield from scanner.skip()
            elif wanted:
                arguments = yield from self._json_text()
            elif bare and not begun and key not in ("name", "type"):
                return
            elif isinstance(value := _parse((yield from self._json_text())), str) and key == "name" and not name:
                if bare and value not in toolbox.functions:
                    return
                name = value
            if name and not begun and (arguments is not None or not bare):
                begun = True
                self._begin_call(name, toolbox)
            if not (yield from scanner.accept(",")):
                break
        closed = yield from scanner.accept("}")
        if begun and not streamed and (arguments or closed):
            value = _parse(arguments or "")  # some models write the arguments as a string of JSON
            self._emit("arguments", (value if isinstance(value, str) else value and arguments) or "{}")

    def _tag_name(self, opening: str) -> Scan[str | None]:
        pieces: list[str] = []
        yield from self._scanner.skip()
        if (yield from self._scanner.accept(opening)) and (
            yield from self._scanner.until((">", "\n"), pieces.append)
        ) == ">":
            return "".join(pieces).strip()
        return None

    def _tag_call(self, toolbox: Toolbox) -> Scan[None]:
        if not (name := (yield from self._tag_name("<function="))):
            return
        self._begin_call(name, toolbox)
        self._emit("arguments", "{")
        separator, closed = "", True
        while (key := (yield from self._tag_name("<parameter="))) is not None:
            self._emit("arguments", f"{separator}{_dump(key)}: ")
            separator = ", "
            closed = yield from self._tag_value(self._parameter_types.get(name, {}).get(key, set()))
        if closed and (yield from self._scanner.peek()):
            self._emit("arguments", "}")
        yield from self._scanner.accept("</function>")

    def _tag_value(self, types: set[str]) -> Scan[bool]:
        scanner, ends = self._scanner, ("\n</parameter>", "</parameter>")
        yield from scanner.accept("\n")
        if types == {"string"}:
            self._emit("arguments", '"')
            closed = yield from scanner.until(ends, lambda text: self._emit("arguments", _dump(text)[1:-1]))
            self._emit("arguments", '"' if closed else "")
            return bool(closed)
        pieces: list[str] = []
        closed = yield from scanner.until(ends, pieces.append)
        self._emit("arguments", _typed_json("".join(pieces), types))
        return bool(closed)


def _parse(text: str) -> Any:
    """None if `text` is not JSON that can be written again as UTF-8."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _typed_json(text: str, types: set[str]) -> str:
    """A parameter's text as JSON of one of `types`, or else as a string."""
    source = _PYTHON_WORDS.get(text.strip(), text.strip())
    value = _parse(source)
    if value is None and source != "null":
        return _dump(text)
    kinds = {"integer", "number"} if json_type(value) in ("integer", "number") else {json_type(value)}
    return _dump(text) if "string" in types and not kinds & types else _dump(value)
