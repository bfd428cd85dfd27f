"""Turns answers into HTML for the chat page. Raw HTML stays text, and an image becomes a link, so nothing is loaded."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, newline
from markdown_it.token import Token

MAX_SECONDS = 2.0  # of processor time, for parsing the texts of one request
_MAX_LINK_CHARACTERS = 1 << 20  # in one text, which could repeat a long address by its reference
_STEPS_BETWEEN_CHECKS = 16
_SCHEMES = {"http", "https", "mailto"}
_TAGS = "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p pre s strong table tbody td th thead tr ul"


@dataclass
class Rendered:
    """Whatever is appended to the text, its first `num_settled_lines` give `settled`, so a stream sends them once."""

    settled: str
    num_settled_lines: int
    rest: str


class _TooCostly(Exception):
    pass


class _Clock:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._num_steps = 0

    def step(self) -> None:
        if self._num_steps % _STEPS_BETWEEN_CHECKS == 0 and time.thread_time() >= self._deadline:
            raise _TooCostly
        self._num_steps += 1


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True})
        # The clock is the first rule of each chain, including those that look for the end of a block.
        chains = ["paragraph", "reference", "blockquote", "list"]
        self.block.ruler.before("table", "clock", _step_clock, {"alt": chains})
        self.inline.ruler.before("text", "clock", _step_clock)
        self.inline.ruler.at("newline", _newline_with_indent)
        for name in ("softbreak", "hardbreak"):  # without a newline, which the page would show as a second break
            self.add_render_rule(name, lambda *_: "<br>")

    def validateLink(self, url: str) -> bool:
        scheme, colon, _ = url.partition(":")
        return bool(colon) and scheme.lower() in _SCHEMES


def _step_clock(state: StateBlock | StateInline, *_: object) -> bool:
    state.env["clock"].step()
    return False


def _newline_with_indent(state: StateInline, silent: bool) -> bool:
    """Small models write code without a fence, and Markdown would take the meaning out of its indentation."""
    line_start = state.pos + 1
    if not newline(state, silent):
        return False
    if not silent:
        state.pending += state.src[line_start : state.pos]
    return True


_parser = _Parser()
_cleaner = nh3.Cleaner(
    tags=set(_TAGS.split()),
    attributes={"a": {"href"}, "code": {"class"}, "ol": {"start"}, "td": {"align"}, "th": {"align"}, "*": set()},
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes=_SCHEMES,
)


def render_all(texts: Sequence[str]) -> list[Rendered | None]:
    """None stands for a text that costs too much. The longest go last, so that they do not take the others' time."""
    clock = _Clock()
    results: dict[str, Rendered | None] = {}
    for text in sorted(set(texts), key=len):
        try:
            results[text] = _render(text, clock)
        except _TooCostly:
            results[text] = None
    return [results[text] for text in texts]


def _render(text: str, clock: _Clock) -> Rendered:
    tokens = _parser.parse(text, {"clock": clock})
    spans = (span for token in tokens for span in token.children or ())
    if sum(len(str(value)) for span in spans for value in span.attrs.values()) > _MAX_LINK_CHARACTERS:
        raise _TooCostly
    for token in tokens:
        _adapt(token)
    # The last block may yet join the one before it, as "2" joins a list when its full stop comes. So two stay open.
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    cut, num_lines = starts[-2] if len(starts) > 2 else (0, 0)
    return Rendered(_html(tokens[:cut]), num_lines, _html(tokens[cut:]))


def _adapt(token: Token) -> None:
    """The page's content security policy allows neither inline styles nor remote images."""
    if style := token.attrs.pop("style", None):
        token.attrs["align"] = str(style).removeprefix("text-align:")
    if token.children:
        token.children = [part for span in token.children for part in _without_image(span)]


def _without_image(span: Token) -> list[Token]:
    if span.type != "image":
        return [span]
    address = str(span.attrs["src"])
    label = Token("text", "", 0, content=span.content or address)
    return [Token("link_open", "a", 1, attrs={"href": address}), label, Token("link_close", "a", -1)]


def _html(tokens: list[Token]) -> str:
    return _cleaner.clean(_parser.renderer.render(tokens, _parser.options, {}))
