"""Follows a grammar token by token, with llguidance."""

import copy
import re
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance

from headrace.core.errors import RequestError
from headrace.core.locks import ForkSafeLock
from headrace.core.request import Grammar
from headrace.text.markers import any_of
from headrace.text.tokenizer import Tokenizer

_STACK_BYTES = 512 << 20  # reserved, not committed
_STACK_SETTING = ForkSafeLock()
_LEADER = "\x02"  # which no vocabulary joins with what follows it


class _Vocabulary:
    """The model's rows as llguidance wants them, and one more that stands for the end where there is no end token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.tokens = [*map(tokenizer.token_bytes, range(vocab_size)), b"<end>"]
        self.eos_token_id = min(end_ids, default=vocab_size)
        self.special_token_ids = [token for token in range(vocab_size) if tokenizer.is_hidden(token)] + [vocab_size]
        self._special = frozenset(self.special_token_ids)
        self._bytes = {text: token for token, text in enumerate(self.tokens) if len(text) == 1}
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        shown = [token.content for token_id, token in added.items() if token_id not in self._special]
        self._added = re.compile(f"({any_of(shown).pattern})")

    def __call__(self, text: str) -> list[int]:
        """Text that a grammar forces. Where the tokenizer would change it, as by normalising, it goes byte by byte."""
        if (tokens := self._exactly(text, self._encode(text))) is not None:
            return tokens
        return [token for piece in self._added.split(text) if piece for token in self._in_the_middle(piece)]

    def _in_the_middle(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text, so this one is given a character to follow."""
        tokens = self._exactly(text, self._encode(_LEADER + text)[len(self._encode(_LEADER)) :])
        single_bytes = (bytes([byte]) for byte in text.encode())
        return tokens or [self._bytes[byte] for byte in single_bytes if byte in self._bytes]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _exactly(self, text: str, tokens: list[int]) -> list[int] | None:
        is_ordinary = all(token < len(self.tokens) and token not in self._special for token in tokens)
        return tokens if is_ordinary and b"".join(self.tokens[token] for token in tokens) == text.encode() else None


class GrammarCompiler:
    """For any thread. Building one reads the whole vocabulary, which takes up to a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: Collection[int]) -> None:
        self.vocabulary = _Vocabulary(tokenizer, vocab_size, end_ids)
        self.tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self.vocabulary), eos_token=sorted(end_ids) or None
        )

    def start(self, grammar: Grammar) -> "GrammarConstraint":
        """Each constraint has a matcher of its own: copies share a lexer, whose limits one request could exhaust."""
        matcher = _on_a_deep_stack(lambda: self._compile(grammar.text))
        if matcher.is_error():
            raise RequestError(f"The schema or grammar cannot be used: {_reason(matcher)}. Correct or simplify it.")
        return GrammarConstraint(matcher, self.vocabulary, grammar)

    def _compile(self, text: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(max_items_in_row=10_000, step_max_items=500_000, verbose_errors=False)
        matcher = llguidance.LLMatcher(self.tokenizer, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only now
        return matcher


def _on_a_deep_stack(function: Callable[[], llguidance.LLMatcher]) -> llguidance.LLMatcher:
    """A chain of references takes some 60 bytes of stack for each byte of grammar, and an overflow ends the process."""
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SETTING:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                future = thread.submit(function)
            finally:
                threading.stack_size(usual)
        return future.result()


class GrammarConstraint:
    """A `Constraint`. It closes a thought that has used its share of the tokens, so that the answer fits."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: _Vocabulary, grammar: Grammar) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._thought_tokens_left = grammar.max_thought_tokens
        self._opening_marker, self._closing_marker = (marker.encode() for marker in grammar.thought_markers)
        self._thought = bytearray(self._opening_marker if grammar.starts_in_thought else b"")
        self._closing: Sequence[int] = ()

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"The schema or grammar could not be followed: {_reason(self._matcher)}. Simplify it."

    def mask(self) -> bytes:
        if not self._closing:
            return self._matcher.compute_bitmask()
        return (1 << self._closing[0]).to_bytes(-(-len(self._vocabulary.tokens) // 32) * 4, "little")

    def fork(self) -> "GrammarConstraint":
        twin = copy.copy(self)
        twin._matcher, twin._thought = self._matcher.deep_copy(), self._thought.copy()
        return twin

    def accept(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        if self._thought_tokens_left is None:
            return
        self._thought_tokens_left -= 1
        self._closing = self._closing[1:]
        text = self._vocabulary.tokens[token_id]
        self._thought += text
        has_closed = self._closing_marker in self._thought[-len(text) - len(self._closing_marker) :]
        never_opened = not self._opening_marker.startswith(self._thought[: len(self._opening_marker)])
        if has_closed or never_opened:
            self._thought_tokens_left, self._closing = None, ()
        elif self._thought_tokens_left <= 0 and not self._closing:
            closing = self._vocabulary(self._closing_marker.decode())
            if self._matcher.validate_tokens(closing) == len(closing):  # not in the middle of a character
                self._closing = closing


def _reason(matcher: llguidance.LLMatcher) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:400].rstrip(".")
