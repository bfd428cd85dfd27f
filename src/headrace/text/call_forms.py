"""Reads one call in each of the forms that models write: a JSON object, tags, or Python's syntax."""

import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass

from headrace.text.loose_json import Types, as_one_of, dump, mended, parse_json, read_value
from headrace.text.reply_parser import Kind
from headrace.text.scanner import Scan, Scanner, Sink
from headrace.text.tools import Toolbox

FUNCTION_TAG, FUNCTION_END = "<function=", "</function>"
PARAMETER_TAG, PARAMETER_END = "<parameter=", "</parameter>"
FUNCTION_TAGS = (FUNCTION_TAG, "<function name=")
_PARAMETER_TAGS = (PARAMETER_TAG, "<parameter name=")

_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENT_KEYS, _OTHER_ARGUMENT_KEYS = ("arguments", "parameters"), ("args", "params", "input")
_LABEL_KEYS = ("type", "id")
_KEYS = (*_NAME_KEYS, *_ARGUMENT_KEYS, *_OTHER_ARGUMENT_KEYS, *_LABEL_KEYS)
_QUOTED_KEYS = tuple(quote + key + quote for quote in "\"'" for key in _KEYS)
_TAG_NAME_END = re.compile("[<>\n]")
_NOT_IN_A_NAME = re.compile(r"[^\w.-]")
_MAX_LOOKAHEAD = 96
_MISSPELT_END = re.compile(rf"(?:[/\d]|_?function)?>?(?=\s*(?:{PARAMETER_TAG}|{FUNCTION_END}))")


@dataclass
class CallReader:
    """Each `read_` method returns whether it found a call. It gives `emit` nothing until it has."""

    scanner: Scanner
    toolbox: Toolbox
    types: Mapping[str, Types]  # by function
    emit: Callable[[Kind, str], None]
    closing: str  # the marker that ends a call
    is_marked: bool  # otherwise only a function that is offered, with arguments, makes a call
    is_enforced: bool  # whether the grammar of a strict function would have applied here

    def read_json(self) -> Scan[bool]:
        """{"name": ..., "arguments": {...}}, in any order, and perhaps under "function" as in OpenAI's API."""
        scanner = self.scanner
        if not (yield from scanner.accept("{")):
            return False
        num_braces = 1 + bool((yield from scanner.accept("{")))
        name, arguments, others, has_begun, has_streamed = "", None, [], False, False
        while key := (yield from self._key(any_key=self.is_marked or has_begun)):
            is_object = (yield from scanner.peek()) == "{"
            is_arguments = key in _ARGUMENT_KEYS or (key in _OTHER_ARGUMENT_KEYS and is_object)
            if key == "function" and is_object and not name and num_braces < 3:
                scanner.take()
                num_braces += 1
                continue
            if is_arguments and name and is_object and not has_streamed:
                if not has_begun:
                    self.emit("call", name)
                has_begun = has_streamed = True
                yield from read_value(scanner, self._emit_arguments, self.coerced_types(name))
            elif is_arguments and not has_streamed:
                arguments = yield from self._json_text()
            else:
                text = yield from self._json_text()
                if key in _NAME_KEYS and not name and isinstance(written := parse_json(text), str):
                    if not (name := self.function_named(written)):
                        return False
                elif key not in _LABEL_KEYS:
                    others.append(f"{dump(key)}: {text}")
            if name and not has_begun and (arguments is not None or self.is_marked):
                has_begun = True
                self.emit("call", name)
            if not (yield from scanner.accept_after_blanks(",")):
                break
        is_closed = False
        while num_braces and (yield from scanner.accept_after_blanks("}")):
            is_closed, num_braces = True, num_braces - 1
        if has_begun and not has_streamed and (arguments or is_closed or (yield from scanner.peek())):
            # Some models write the arguments as a string of JSON, and some put them beside the name.
            text = inner if isinstance(inner := parse_json(arguments or ""), str) else arguments or ""
            text = "{" + ", ".join(others) + "}" if text in ("", "null", "[]") else text
            self._emit_arguments(mended(text, self.coerced_types(name)))
        return has_begun

    def read_tags(self) -> Scan[bool]:
        """After one of `FUNCTION_TAGS`: the name, and then a tag for each parameter or one JSON object."""
        scanner = self.scanner
        if not (name := self.function_named((yield from self._tag_name()))):
            return False
        yield from scanner.skip()
        if not (self.is_marked or (yield from scanner.sees("{", *_PARAMETER_TAGS, FUNCTION_END, self.closing))):
            return False
        self.emit("call", name)
        if (yield from scanner.peek()) == "{":
            yield from read_value(scanner, self._emit_arguments, self.coerced_types(name))
        else:
            yield from self._read_parameters(name)
        yield from scanner.accept_after_blanks(FUNCTION_END)
        return True

    def read_arguments(self, name: str) -> Scan[None]:
        """The JSON object of a call whose name stood apart from it. Any other text is left unread."""
        self.emit("call", name)
        yield from self.scanner.skip()
        if (next_one := (yield from self.scanner.peek())) == "{":
            yield from read_value(self.scanner, self._emit_arguments, self.coerced_types(name))
        elif next_one or not self.scanner.is_cut:
            self._emit_arguments("{}")

    def read_python(self) -> Scan[bool]:
        """name(key=value, ...)"""
        scanner = self.scanner
        name = self.function_named((yield from scanner.text_up_to(_NOT_IN_A_NAME)))
        if not name or not (yield from scanner.accept("(")):
            return False
        entries = []
        while not (yield from scanner.accept_after_blanks(")")):
            yield from scanner.skip()
            key = yield from scanner.text_up_to(_NOT_IN_A_NAME)
            if not key or not (yield from scanner.accept_after_blanks("=")):
                return False
            entries.append(f"{dump(key)}: {(yield from self._json_text())}")
            yield from scanner.accept_after_blanks(",")
        if parse_json(arguments := "{" + ", ".join(entries) + "}") is None:
            return False
        self.emit("call", name)
        self._emit_arguments(mended(arguments, self.coerced_types(name)))
        return True

    def function_named(self, written: str) -> str:
        """Nothing, if that makes no call here. A strict function is never called where no grammar has checked it."""
        function = self.toolbox.find(written)
        if function is None:
            return written if self.is_marked else ""
        return function.name if self.is_enforced or not function.strict else ""

    def _is_exact(self, name: str) -> bool:
        """Whether a grammar has written the call, so that there is nothing to guess."""
        function = self.toolbox.functions.get(name)
        return self.toolbox.required or (function is not None and function.strict)

    def coerced_types(self, name: str) -> Types | None:
        return None if self._is_exact(name) else self.types.get(name)

    def _emit_arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def _key(self, *, any_key: bool) -> Scan[str]:
        """Reads up to its value. Unknown keys are not read in text, where a string may never end."""
        scanner = self.scanner
        yield from scanner.skip()
        if any_key:
            text = yield from self._json_text()
            key = text if text in _KEYS else parse_json(text)
        else:
            key = (yield from scanner.accept(*_QUOTED_KEYS))[1:-1]
        if not (isinstance(key, str) and key and (yield from scanner.accept_after_blanks(":"))):
            return ""
        yield from scanner.skip()
        return key

    def _json_text(self) -> Scan[str]:
        pieces: list[str] = []
        yield from self.scanner.skip()
        yield from read_value(self.scanner, pieces.append)
        return "".join(pieces)

    def _tag_name(self) -> Scan[str]:
        name = yield from self.scanner.text_up_to(_TAG_NAME_END)
        return name.strip().strip("\"'") if (yield from self.scanner.accept(">", "\n")) else ""

    def _read_parameters(self, name: str) -> Scan[None]:
        scanner, types = self.scanner, self.types.get(name, {})
        unwritten = None if self._is_exact(name) else set(types)
        self._emit_arguments("{")
        separator = ""
        while (yield from scanner.accept_after_blanks(*_PARAMETER_TAGS)) and (key := (yield from self._tag_name())):
            self._emit_arguments(f"{separator}{dump(key)}: ")
            separator = ", "
            if unwritten:
                unwritten.discard(key)
            if not (yield from self._read_parameter(types.get(key, set()), unwritten)):
                return
            yield from scanner.accept_after_blanks(PARAMETER_END)  # written twice
        yield from scanner.skip()
        if (yield from scanner.peek()) or not scanner.is_cut:
            self._emit_arguments("}")

    def _read_parameter(self, types: Set[str], unwritten: Set[str] | None) -> Scan[bool]:
        yield from self.scanner.accept("\n")
        if types == {"string"}:
            self._emit_arguments('"')
            has_ended = yield from self._read_raw(lambda text: self._emit_arguments(dump(text)[1:-1]), unwritten)
            self._emit_arguments('"' if has_ended else "")
            return has_ended
        pieces: list[str] = []
        has_ended = yield from self._read_raw(pieces.append, unwritten)
        self._emit_arguments(_typed_json("".join(pieces), types))
        return has_ended

    def _read_raw(self, sink: Sink, unwritten: Set[str] | None) -> Scan[bool]:
        """Given the parameters that are still `unwritten`, a value may also end without its closing tag."""
        scanner = self.scanner
        tags = (
            (PARAMETER_END,) if unwritten is None else (PARAMETER_END[:-1], PARAMETER_TAG, FUNCTION_END, self.closing)
        )
        while found := (yield from scanner.until((*("\n" + tag for tag in tags), *tags), sink)):
            tag = found.lstrip("\n")
            if unwritten is None or (tag == PARAMETER_END[:-1] and (yield from scanner.accept(">"))):
                return True
            ahead = yield from scanner.peek(_MAX_LOOKAHEAD)
            is_last = len(ahead) < _MAX_LOOKAHEAD and not ahead.strip() and not scanner.is_cut
            if tag == PARAMETER_END[:-1] and (rest := _MISSPELT_END.match(ahead)):
                yield from scanner.accept(rest[0])
                return True
            if (
                (tag == PARAMETER_TAG and ahead.partition(">")[0] in unwritten)
                or (tag == FUNCTION_END and (is_last or ahead.lstrip().startswith(self.closing)))
                or (tag == self.closing and is_last)
            ):
                scanner.unread(tag)
                return True
            sink(found)
        return False


def _typed_json(text: str, types: Set[str]) -> str:
    """A parameter's text as JSON of one of `types`, or else as a string."""
    if typed := as_one_of(types, text):
        return typed
    if "string" in types:
        return dump(text)
    if isinstance(unquoted := parse_json(text), str):
        return (as_one_of(types, unquoted) if types else None) or dump(unquoted)
    return as_one_of(set(), text) or dump(text)
