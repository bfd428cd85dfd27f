"""Reads a call that is one JSON object with a name and arguments, as several dialects write it."""

from headrace.text.reply_parser import ReplyParser, parse_json
from headrace.text.scanner import Scan
from headrace.text.tools import Toolbox


class JsonCallParser(ReplyParser):
    def read_json_call(self, toolbox: Toolbox, *, bare: bool = False) -> Scan[None]:
        """Without a marker, a `bare` object is a call only if it names an offered function and has arguments."""
        scanner = self.scanner
        yield from scanner.skip()
        if not (yield from scanner.accept("{")):
            return
        self.is_in_call = True
        name, arguments, begun, streamed = None, None, False, False
        while isinstance(key := parse_json((yield from self._json_text())), str) and (yield from scanner.accept(":")):
            yield from scanner.skip()
            wanted = key in ("arguments", "parameters") and not streamed
            if wanted and name and (yield from scanner.peek()) == "{":
                if not begun:
                    self.begin_call(name, toolbox)
                begun = streamed = True
                yield from scanner.json_value(lambda text: self.emit("arguments", text))
                yield from scanner.skip()
            elif wanted:
                arguments = yield from self._json_text()
            elif bare and not begun and key not in ("name", "type"):
                return
            elif isinstance(value := parse_json((yield from self._json_text())), str) and key == "name" and not name:
                if bare and value not in toolbox.functions:
                    return
                name = value
            if name and not begun and (arguments is not None or not bare):
                begun = True
                self.begin_call(name, toolbox)
            if not (yield from scanner.accept(",")):
                break
        closed = yield from scanner.accept("}")
        if begun and not streamed and (arguments or closed):
            value = parse_json(arguments or "")  # some models write the arguments as a string of JSON
            self.emit("arguments", (value if isinstance(value, str) else value and arguments) or "{}")

    def _json_text(self) -> Scan[str]:
        pieces: list[str] = []
        yield from self.scanner.skip()
        yield from self.scanner.json_value(pieces.append)
        yield from self.scanner.skip()
        return "".join(pieces)
