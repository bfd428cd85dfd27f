"""Keeps text as text: of a prompt's special tokens, only those that its template wrote are read as such.

A template may cut, join and quote what it is given, so the origin of a character cannot be seen in its output. It is
therefore given a copy of the data in which a tag follows each character that could begin or end a marker. A marker
that holds a tag, or is followed by one, came from the data at least in part. The tags never reach the tokenizer.
"""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from headrace.core.errors import RequestError
from headrace.text.dialects.registry import DEFAULT_DIALECT, dialect_of
from headrace.text.roles import ROLES
from headrace.text.tokenizer import Tokenizer, encode_with

_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # as in <|fim_prefix|>
_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")
_RESULT_CLOSING = re.compile(r"</\w*(?:response|result|output)s?>")
_NO_TAG = uuid.uuid4().hex  # which no text holds


@dataclass(frozen=True)
class TaggedText:
    tagged: str
    tag: str = _NO_TAG

    @property
    def text(self) -> str:
        return self.tagged.replace(self.tag, "")


class Markers:
    """The tokens that give structure to the prompts of one template. For any thread.

    They are the special tokens, and those added tokens that the template or its dialect uses, such as Qwen's
    <tool_response>. Other added tokens, such as runs of spaces or HTML's tags, are ordinary text.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self.template = template
        dialect = dialect_of(template)
        of_replies = {*DEFAULT_DIALECT.markers, *dialect.markers}
        special_ids = set(tokenizer.all_special_ids)
        self._ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.content.strip()
            and (token.special or token_id in special_ids or _is_marker(token.content, template, of_replies))
        }
        unknown = tokenizer.special_tokens_map.get("unk_token")  # ordinary text can give this one
        self._reserved = {token_id: marker for marker, token_id in self._ids.items() if marker != unknown}
        # Where the end of a tool's result has no token of its own, the template spells it in ordinary ones.
        self._spelled_closings = set(_RESULT_CLOSING.findall(template)) - self._ids.keys()
        watched = [marker.strip() for marker in (*self._ids, *self._spelled_closings)]
        ends = {end for marker in watched for end in (marker[0], marker[-1]) if not _is_word(end)}
        words = [marker for marker in watched if _is_word(marker[0])]
        self._token_pattern = any_of(self._ids)
        self.watched_pattern = any_of(watched)
        self.reply_pattern = any_of(() if dialect.marks_turns else of_replies)
        self.taggable_pattern = any_of([*ends, *words])
        self.names = {_name_in(marker) for marker in watched}
        self._aliased: _AliasedTokenizer | None = None

    def render(self, write: Callable[[dict[str, Any]], str], data: dict[str, Any]) -> TaggedText:
        """`write` is the template. `data` is made of JSON's types, and may have a conversation under "messages"."""
        # Digits pass through every filter unchanged, and data cannot hold its own hash.
        digest = hashlib.blake2b(json.dumps(data).encode(), digest_size=8).digest()
        tagger = _Tagger(self, f"{int.from_bytes(digest, 'little'):020d}")
        tagged_data = tagger.variables(data)
        if tagged_data == data:
            return TaggedText(write(data))
        tagged = TaggedText(write(tagged_data), tagger.tag)
        if not tagger.found_marker:
            # A template that measures or searches its data may be misled by the tags, so they are used only if needed.
            with contextlib.suppress(RequestError):
                plain = write(data)
                if self._token_pattern.findall(plain) == self._written(tagged):
                    return TaggedText(plain)
        return tagged

    def encode(self, prompt: TaggedText) -> list[int]:
        """The tokenizer's own ids, unless they would have a marker that the template did not write."""
        text, written = prompt.text, self._written(prompt)
        tagged_closings = [closing.replace("<", f"<{prompt.tag}") for closing in self._spelled_closings]
        has_closing = any(closing in prompt.tagged for closing in tagged_closings)
        if not has_closing and self._token_pattern.findall(text) == written:
            token_ids = encode_with(self._backend, text)
            if sum(map(self._reserved.__contains__, token_ids)) <= len(written):  # normalising can make more
                return token_ids
        if self._aliased is None:
            self._aliased = _AliasedTokenizer(self._backend, self._added, self._ids.keys(), self._reserved)
        aliased, tagged = self._aliased, prompt.tagged
        for closing in tagged_closings:  # a cut inside it gives it other tokens than the template's has
            tagged = tagged.replace(closing, closing.replace(prompt.tag, aliased.cut))

        def alias(match: re.Match[str]) -> str:
            return match[0] if tagged.startswith(prompt.tag, match.end()) else aliased.aliases[match[0]]

        return aliased.encode(self._token_pattern.sub(alias, tagged).replace(prompt.tag, ""))

    def _written(self, prompt: TaggedText) -> list[str]:
        matches = self._token_pattern.finditer(prompt.tagged)
        return [match[0] for match in matches if not prompt.tagged.startswith(prompt.tag, match.end())]


class _Tagger:
    """Makes the tagged copy of one prompt's data."""

    def __init__(self, markers: Markers, tag: str) -> None:
        self.tag = tag
        self.found_marker = False
        self._markers = markers

    def variables(self, data: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {
                name: list(map(self._message, value)) if name == "messages" else self._value(value)
                for name, value in data.items()
            }
        except RecursionError:
            raise RequestError("The messages or tools are nested too deeply. Flatten them.") from None

    def _message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        tagged = {}
        for key, value in message.items():
            if key == "role" and value in ROLES:
                tagged[key] = value
            elif key == "content" and message["role"] == "assistant":
                tagged[key] = self._reply(value)
            else:
                tagged[self._string(key)] = self._value(value)
        return tagged

    def _reply(self, content: str) -> str:
        """The markers of thoughts and calls stay: the model wrote them, or is to go on from them."""
        pattern = self._markers.reply_pattern
        between, kept = pattern.split(content), [*pattern.findall(content), ""]
        return "".join(self._string(text) + marker for text, marker in zip(between, kept, strict=True))

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._string(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        return self._string(value) if isinstance(value, str) else value

    def _string(self, text: str) -> str:
        markers = self._markers
        tagged, count = markers.taggable_pattern.subn(lambda match: self._after_first(match[0]), text)
        if count:
            self.found_marker = self.found_marker or bool(markers.watched_pattern.search(text))
            return tagged
        # A template may put brackets of its own round a role or a key. The words that it looks for must stay whole.
        name = _name_in(text)
        if name and name in markers.names and not re.search(rf"['\".]{re.escape(text)}\b", markers.template):
            return text.replace(name, self._after_first(name))
        return text

    def _after_first(self, text: str) -> str:
        return text[0] + self.tag + text[1:]


class _AliasedTokenizer:
    """A tokenizer's twin, which shares its vocabulary but knows the markers only under secret names.

    One pass over the whole prompt keeps what depends on a piece's place, such as SentencePiece's leading space.
    """

    def __init__(
        self,
        original: tokenizers.Tokenizer,
        added: Mapping[int, tokenizers.AddedToken],
        markers: Collection[str],
        reserved: Mapping[int, str],
    ) -> None:
        secret = uuid.uuid4().hex
        self.cut = f"<{secret}>"  # ends a token, and is none itself
        self.aliases = {marker: f"<{secret}:{index}>" for index, marker in enumerate(markers)}
        self._reserved = reserved
        self._backend = backend = tokenizers.Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        tokens = {
            token_id: tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if (alias := self.aliases.get(token.content))
            else token
            for token_id, token in added.items()
        }
        backend.add_tokens([*tokens.values(), tokenizers.AddedToken(self.cut, normalized=False)])
        self._original_ids = {backend.token_to_id(token.content): [token_id] for token_id, token in tokens.items()}
        self._original_ids[backend.token_to_id(self.cut)] = []

    def encode(self, text: str) -> list[int]:
        token_ids = []
        for token_id in encode_with(self._backend, text):
            if token_id in self._original_ids:
                token_ids += self._original_ids[token_id]
            elif token_id in self._reserved:  # a SentencePiece vocabulary holds its markers as pieces too
                token_ids += self._by_character(self._reserved[token_id])
            else:
                token_ids.append(token_id)
        return token_ids

    def _by_character(self, text: str) -> list[int]:
        return [token.id for character in text for token in self._backend.model.tokenize(character)]


def _is_marker(token: str, template: str, of_replies: Collection[str]) -> bool:
    """For an added token that is not flagged as special."""
    is_used = token in template and _BRACKETED.fullmatch(token.strip())
    return bool(is_used or token in of_replies or _BARRED.fullmatch(token))


def _is_word(character: str) -> bool:
    return character.isalnum() or character == "_"


def _name_in(marker: str) -> str:
    """What is left without the brackets, such as im_end."""
    return marker.strip("<>[]|/\uff5c \n")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Like the tokenizer, it takes the longest of those that begin at one place."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
