"""Finds the calls in an answer. Models stray from their own dialect, so each form is read under any of them.

After one of the dialect's markers, whatever names a function is a call. Without a marker there must be more to tell a
call from text about one: it names a function that is offered, and it is a tag, or else it begins or ends the answer.
In a block of code it is an example, unless the answer has nothing but such blocks.
"""

from typing import ClassVar

from headrace.text.call_forms import FUNCTION_END, FUNCTION_TAG, FUNCTION_TAGS, CallReader
from headrace.text.custom_call import read_custom_call
from headrace.text.loose_json import dump, parse_json
from headrace.text.reply_parser import Fragment, Kind, ReplyParser, has_whole_calls
from headrace.text.scanner import BLANKS, Scan
from headrace.text.thoughts import Thinking, ThoughtBlock
from headrace.text.tools import Toolbox

_FENCE = "```"
_OPENING_FENCES = (_FENCE + "json", _FENCE + "xml", _FENCE)
_WRAPPERS = ("tools", "tool_calls", "function_call", "function_calls")  # that models put in the marker's place
_OTHER_OPENINGS = (*(f"<{tag}>" for tag in _WRAPPERS), "<|python_tag|>")
_OTHER_CLOSINGS = (*(f"</{tag}>" for tag in _WRAPPERS), FUNCTION_END, "}", "]")
_LINE_STARTS = ("\n{", "\n[")


class CallParser(ReplyParser):
    opening: ClassVar[str]
    closing: ClassVar[str]
    separators: ClassVar[tuple[str, ...]]  # between forced calls, as the dialect's grammar has them
    other_markers: ClassVar[tuple[str, ...]] = ()  # that mark a call as surely as `opening`, but no grammar watches
    other_closings: ClassVar[tuple[str, ...]] = ()
    is_bare: ClassVar[bool] = False  # whether the dialect's own calls have no marker, and begin the answer

    def __init__(self, thoughts: ThoughtBlock, thinking: Thinking, toolbox: Toolbox | None) -> None:
        super().__init__(thoughts, thinking, toolbox)
        self._types = toolbox.parameter_types if toolbox else {}  # now, while a refusal is still possible
        self._last_character = ""  # of the content
        self._backticks = ""  # that end the content, and may yet become a fence
        self._is_in_code = False

    def call_follows(self, opening: str) -> Scan[bool]:
        if opening != self.opening:
            return True
        blanks = yield from self.scanner.skip()
        found = yield from self.scanner.sees("{", "[", *FUNCTION_TAGS)
        found = found or (yield from self.sees_own_form())
        self.scanner.unread(blanks)
        return bool(found)

    def sees_own_form(self) -> Scan[str]:
        """For a dialect with a form of its own: the start of such a call, if one may come next. It reads nothing."""
        yield from ()
        return ""

    def read_call(self, reader: CallReader) -> Scan[bool]:
        is_tag = yield from self.scanner.accept(*FUNCTION_TAGS)
        return (yield from (reader.read_tags() if is_tag else reader.read_json()))

    def read_calls(self, toolbox: Toolbox) -> Scan[None]:
        scanner = self.scanner
        if function := toolbox.forced_custom:
            yield from read_custom_call(scanner, function, self._emit_call)
            return
        if toolbox.required:
            yield from self._read_forced_calls(toolbox)
            return
        self._emit_text((yield from scanner.skip()))
        markers, is_first = (self.opening, *self.other_markers, FUNCTION_TAG, *_OTHER_OPENINGS, *_LINE_STARTS), True
        while True:
            has_called = yield from self._attempt(toolbox, is_first=is_first)
            is_first = False
            if not has_called and not (yield from self._read_text(markers)):
                return

    def _read_text(self, markers: tuple[str, ...]) -> Scan[bool]:
        """Up to where a call may begin. Returns whether there is such a place."""
        while found := (yield from self.scanner.until(markers, self._emit_text)):
            marker = found.lstrip("\n")
            self._emit_text(found.removesuffix(marker))
            if self._last_character != "`" or marker == self.opening:
                self.scanner.unread(marker)
                return True
            self._emit_text(marker)  # the text quotes it
        return False

    def _attempt(self, toolbox: Toolbox, *, is_first: bool) -> Scan[bool]:
        """Reads a run of calls. If there is none, what it read is content: reading that again could be quadratic."""
        scanner = self.scanner
        scanner.record()
        markers: list[str] = []
        own_markers = (self.opening, *self.other_markers)
        while len(markers) < 2 and (marker := (yield from scanner.accept(*own_markers, *_OTHER_OPENINGS))):
            markers.append(marker)
            yield from scanner.skip()
        is_marked = any(marker in own_markers for marker in markers)
        self.is_in_call = is_marked
        brackets = yield from self._read_brackets(may_be_fenced=is_first or bool(markers))
        is_fenced = _FENCE in brackets
        start = yield from scanner.sees("{", *(() if "[" in brackets else FUNCTION_TAGS))
        if is_marked and not start:
            start = yield from self.sees_own_form()
        if self.is_bare:
            is_enforced = is_first and start == "{" and not (markers or brackets)
        else:
            is_enforced = self.opening in markers or start in self.openings
        has_called = False
        if start and (is_marked or ((start != "{" or is_first) and not (is_fenced or self._is_in_code))):
            self.is_in_call = is_marked or is_enforced
            reader = CallReader(scanner, toolbox, self._types, self._emit_call, self.closing, is_marked, is_enforced)
            has_called = yield from self._read_sure_calls(reader, is_fenced=is_fenced)
        elif start or (is_first and self.is_bare):
            has_called = yield from self._read_last_calls(toolbox, is_fenced=is_fenced)
        self.is_in_call = False
        self._emit_text(scanner.recorded())
        return has_called

    def _read_sure_calls(self, reader: CallReader, *, is_fenced: bool) -> Scan[bool]:
        """Their arguments stream."""
        scanner, has_called = self.scanner, False
        while (yield from self.read_call(reader)):
            has_called, self.is_in_call = True, False
            is_closed = yield from self._read_closings(is_fenced=is_fenced)
            yield from scanner.skip(BLANKS if is_closed else BLANKS + ",;")
            if is_closed:
                break
            scanner.record()
        return has_called

    def _read_last_calls(self, toolbox: Toolbox, *, is_fenced: bool) -> Scan[bool]:
        """They are held, since they are calls only if the dialect's closing marker or the reply's end comes next."""
        scanner, held = self.scanner, list[Fragment]()

        def hold(kind: Kind, text: str) -> None:
            self.is_in_call = True
            held.append(Fragment(kind, text))

        reader = CallReader(scanner, toolbox, self._types, hold, self.closing, is_marked=False, is_enforced=False)
        python_starts = [f"{name}(" for name in toolbox.functions] if self.is_bare else []
        while start := (yield from scanner.sees("{", *FUNCTION_TAGS, *python_starts)):
            if not (yield from (reader.read_python() if start in python_starts else self.read_call(reader))):
                break
            self.is_in_call = False
            is_closed = yield from self._read_closings(is_fenced=is_fenced)
            yield from scanner.skip(BLANKS if is_closed else BLANKS + ",;")
            is_example = (is_fenced or self._is_in_code) and (yield from scanner.peek())
            if not is_example and (is_closed or not ((yield from scanner.peek()) or scanner.is_cut)):
                if not has_whole_calls(calls := _joined(held), toolbox):
                    break
                for fragment in calls:
                    self._emit_call(*fragment)
                return True
            yield from self._read_brackets(may_be_fenced=is_fenced)
        return False

    def _read_forced_calls(self, toolbox: Toolbox) -> Scan[None]:
        """A grammar has written these. They end where the model goes on with anything else, or repeats a call."""
        scanner, seen, fragments = self.scanner, set[tuple[str, str]](), list[Fragment]()

        def note(kind: Kind, text: str) -> None:
            fragments.append(Fragment(kind, text))
            if not seen:  # a later call is held until it is known to be new
                self._emit_call(kind, text)

        reader = CallReader(scanner, toolbox, self._types, note, self.closing, is_marked=True, is_enforced=True)
        scanner.record()
        yield from scanner.accept(self.opening)
        yield from scanner.skip()
        yield from self._read_brackets(may_be_fenced=False)
        while (yield from self.read_call(reader)):
            if not self.is_bare:
                yield from scanner.accept_after_blanks(self.closing)
            name, arguments = fragments[0].text, "".join(text for _, text in fragments[1:])
            call = name, dump(parse_json(arguments) or arguments.strip())
            if call in seen:
                break
            for fragment in fragments if seen else ():
                self._emit_call(*fragment)
            seen.add(call)
            fragments.clear()
            if not (yield from scanner.accept(*self.separators)):
                break
            yield from scanner.skip()
        self._emit_text(scanner.recorded())
        if seen:
            self.is_done = not scanner.is_cut
            yield from scanner.until((), lambda _: None)

    def _read_brackets(self, *, may_be_fenced: bool) -> Scan[str]:
        """What may stand before a call: the fence of a block of code, and the bracket of a list."""
        found = ""
        for choices in (_OPENING_FENCES if may_be_fenced else (), ("[",)):
            if bracket := (yield from self.scanner.accept(*choices)):
                found += bracket
                yield from self.scanner.skip()
        return found

    def _read_closings(self, *, is_fenced: bool) -> Scan[bool]:
        """What may stand after a call, stray brackets included. Returns whether the dialect's marker was there."""
        closings, is_closed = [self.closing, *self.other_closings, *_OTHER_CLOSINGS, *[_FENCE] * is_fenced], False
        while found := (yield from self.scanner.accept_after_blanks(*closings)):
            is_closed = is_closed or found == self.closing
            if found == _FENCE:  # another would open a block
                closings.remove(_FENCE)
        return is_closed

    def _emit_call(self, kind: Kind, text: str) -> None:
        self.is_in_call = True
        self.scanner.recorded()  # so it is not content
        self.emit(kind, text)

    def _emit_text(self, text: str) -> None:
        self._last_character = text[-1:] or self._last_character
        joined = self._backticks + text
        self._is_in_code ^= joined.count(_FENCE) % 2 == 1
        self._backticks = "`" * ((len(joined) - len(joined.rstrip("`"))) % len(_FENCE))
        self.emit_content(text)


def _joined(fragments: list[Fragment]) -> list[Fragment]:
    """Each call, and then its arguments in one piece."""
    calls: list[tuple[str, list[str]]] = []
    for kind, text in fragments:
        if kind == "call":
            calls.append((text, []))
        else:
            calls[-1][1].append(text)
    return [one for name, pieces in calls for one in (Fragment("call", name), Fragment("arguments", "".join(pieces)))]
