"""A checkpoint's tokenizer, with the methods of transformers' that scripts use."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import tokenizers

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.core.log import log_rarely
from headrace.text.dialects.registry import DEFAULT_DIALECT, dialect_of
from headrace.text.infill import find_infill_tokens
from headrace.text.messages import normalize_messages, plain_data, without_billing_header, without_developer_role
from headrace.text.roles import shows_developer_turns, with_known_roles, with_late_system_shown
from headrace.text.template_files import Templates, given_templates

_check = Checker(RequestError)

# Byte-level BPE spells printable bytes as themselves, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_UNSUPPORTED_KEYWORDS = ("return_tensors", "padding", "return_assistant_tokens_mask", "tokenizer_kwargs")


@contextmanager
def library_errors(explain: Callable[[str], Exception]) -> Iterator[None]:
    """The tokenizers library raises Exception itself, or panics, which is not an Exception and cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise explain(str(error)[:300]) from None


def _failure(reason: str) -> RequestError:
    return RequestError(f"The tokenizer fails on this text ({reason}). Download it again, or name another.")


def encode_with(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    return encode_each(backend, [_check.text("the text", text)], add_special_tokens)[0]


def encode_each(backend: tokenizers.Tokenizer, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """The texts must be valid Unicode."""
    with library_errors(_failure):  # the batch form releases the GIL and skips the offsets
        return [one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]


class Encoding(dict[str, Any]):
    """What calling a tokenizer returns."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        chat_templates: Templates,
        extra_special_tokens: Sequence[str] = (),
        infill_ids: Mapping[str, int] | None = None,
        chat_opening: str | None = None,
    ) -> None:
        """`infill_ids` are those that a file names. `chat_opening` begins a chat's prompt, whatever its template."""
        self.backend_tokenizer = backend
        self._name_tokens(special_tokens, extra_special_tokens)
        self.infill_tokens = find_infill_tokens(backend, infill_ids or {})
        self._chat_opening_id = backend.token_to_id(chat_opening) if chat_opening else None
        self._added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {}
        self.use_chat_templates(chat_templates)

    def _name_tokens(self, special_tokens: Mapping[str, str], extra: Sequence[str]) -> None:
        find = self.backend_tokenizer.token_to_id
        self.special_tokens_map = dict(special_tokens)
        self.bos_token, self.eos_token, self.pad_token = (
            special_tokens.get(f"{k}_token") for k in ("bos", "eos", "pad")
        )
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            find(token) if token else None for token in (self.bos_token, self.eos_token, self.pad_token)
        )
        named_ids = map(find, [*special_tokens.values(), *extra])
        self.all_special_ids = [token_id for token_id in dict.fromkeys(named_ids) if token_id is not None]

    def with_chat(self, templates: Templates, special_tokens: Mapping[str, str]) -> "Tokenizer":
        """One with the same vocabulary, these templates if there are any, and these names over its own."""
        twin = copy.copy(self)
        twin._name_tokens(
            {**self.special_tokens_map, **special_tokens}, self.convert_ids_to_tokens(self.all_special_ids)
        )
        if templates:
            twin.use_chat_templates(templates)
        return twin

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def __call__(self, text: str | Sequence[str], *, add_special_tokens: bool = True) -> Encoding:
        if isinstance(text, str):
            return Encoding(input_ids=self.encode(text, add_special_tokens=add_special_tokens))
        return Encoding(input_ids=[self.encode(one, add_special_tokens=add_special_tokens) for one in text])

    @property
    def vocab_size(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size(with_added_tokens=False))

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return encode_with(self.backend_tokenizer, text, add_special_tokens)

    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        if clean_up_tokenization_spaces:
            _check.refuse("clean_up_tokenization_spaces", True, "false")
        token_ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        given = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        checked = [_check.integer("a token id", token, 0, (1 << 32) - 1) for token in given]
        if not self._ids_like_bytes.isdisjoint(checked):
            shown = [token for token in checked if not (skip_special_tokens and self._is_special(token))]
            return b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        with library_errors(_failure):
            return str(self.backend_tokenizer.decode(checked, skip_special_tokens=skip_special_tokens))

    def batch_decode(self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        def find(token: str) -> int | None:
            return self.backend_tokenizer.token_to_id(_check.text("a token", token))

        return find(tokens) if isinstance(tokens, str) else [find(token) for token in tokens]

    def convert_ids_to_tokens(self, token_ids: int | Iterable[int]) -> Any:
        find = self.backend_tokenizer.id_to_token
        return [find(token) for token in token_ids] if isinstance(token_ids, Iterable) else find(token_ids)

    def windows(self, token_ids: Sequence[int], length: int) -> list[list[int]]:
        """Runs of at most `length`, each with the token that begins a text, if there is one."""
        opening = [token for token in self.encode("")[:1] if token == self.bos_token_id and length > 1]
        step = length - len(opening)
        return [[*opening, *token_ids[first : first + step]] for first in range(0, len(token_ids), step)]

    def opened_chat(self, token_ids: list[int]) -> list[int]:
        """A chat's prompt, with one BOS if its file asks for that. A template may write a blank before its own."""
        opening = self._chat_opening_id
        return token_ids if opening is None or opening in token_ids[:3] else [opening, *token_ids]

    def has_added_token(self, token: str) -> bool:
        return self.backend_tokenizer.token_to_id(token) in self._added

    def is_hidden(self, token_id: int) -> bool:
        """Whether skipping special tokens leaves this one out of generated text."""
        return token_id in self._hidden_ids

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        """What a token adds in the middle of a text. Empty for an id that the model has and the tokenizer lacks."""
        if skip_special_tokens and token_id in self._hidden_ids:
            return b""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Any = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        truncation: bool | str = False,
        max_length: int | None = None,
        **variables: Any,
    ) -> Any:
        """The prompt as token ids, or without `tokenize` as text; for a list of conversations, a list of those.

        As in transformers, the ids are those of the whole text, so a special token in a message is read as one.
        """
        if add_generation_prompt and continue_final_message:
            _check.refuse("add_generation_prompt", True, "false with continue_final_message")
        for name in _UNSUPPORTED_KEYWORDS:
            if tokenize and variables.get(name) not in (None, False, {}, "do_not_pad"):
                _check.refuse(name, variables[name], "left out, as the ids come in plain lists")
        limit = None
        if tokenize and truncation not in (None, False, "do_not_truncate"):
            limit = _check.integer("max_length, with truncation,", max_length, 1)
        variables = {**variables, "tools": tools, "add_generation_prompt": add_generation_prompt}

        def apply(messages: Any) -> Any:
            text = self.render_chat(messages, variables, template=chat_template, unfinished=continue_final_message)
            return self.opened_chat(self.encode(text, add_special_tokens=False))[:limit] if tokenize else text

        result = [apply(messages) for messages in conversation] if is_batch(conversation) else apply(conversation)
        return Encoding(input_ids=result) if return_dict and tokenize else result

    def template_for(self, *, tools: bool) -> str | None:
        return (self._tool_template if tools else None) or self.chat_template

    def use_chat_templates(self, templates: Templates) -> None:
        self.chat_template, self._tool_template = templates.get("default"), templates.get("tool_use")
        self._hidden_ids = self._find_hidden_ids()

    def render_chat(
        self, conversation: Any, variables: Mapping[str, Any], *, template: str | None = None, unfinished: bool = False
    ) -> str:
        source = self.choose_template(template, tools=bool(variables.get("tools")))
        if variables.get("tools") and "tools" not in source:
            log_rarely(
                "The chat template has no place for tools, so they are left out. LLM.chat describes them itself."
            )
        from headrace.text.attachments import Attachments
        from headrace.text.content_parts import shows_modality, with_media_shown

        attachments = Attachments(partial(shows_modality, source))
        data = chat_data(source, attachments.detach(conversation), variables)
        for name, modality, *_ in attachments.by_word.values():
            if not shows_modality(source, modality):
                raise RequestError(f"{name}: The chat template takes no {modality}, only text. Leave it out.")
        data["messages"] = with_media_shown(source, data["messages"], attachments, None)
        return self.write_chat(source, data, unfinished=unfinished)

    def choose_template(self, given: str | None, *, tools: bool) -> str:
        """The source of the template that is `given`, as itself or as a file, or else of the model's."""
        if given:
            templates = given_templates(given, RequestError)
            return (templates.get("tool_use") if tools else None) or templates["default"]
        if not (source := self.template_for(tools=tools)):
            raise RequestError(
                "This model has no chat template, so it is probably a base model. "
                "Give it a plain prompt, or pass a template as chat_template."
            )
        return source

    def write_chat(self, source: str, data: Mapping[str, Any], *, unfinished: bool = False) -> str:
        """`data` comes from `chat_data`."""
        from headrace.text.chat_template import render, render_unfinished

        known = {"tools": None, "documents": None, **self.special_tokens_map, **data}
        return (render_unfinished if unfinished else render)(source, data["messages"], known)

    def _find_hidden_ids(self) -> frozenset[int]:
        """The special tokens, but for the markers of the templates' dialects and of the one that any model may get."""
        templates = filter(None, (self.chat_template, self._tool_template))
        markers = [marker for dialect in (DEFAULT_DIALECT, *map(dialect_of, templates)) for marker in dialect.markers]
        special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        return special_ids - set(self.convert_tokens_to_ids(markers))

    def _is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    @cached_property
    def _ids_like_bytes(self) -> frozenset[int]:
        """Added tokens such as DeepSeek's ü, which a byte-level decoder would take for the spelling of other bytes."""
        contents = {token_id: token.content for token_id, token in self._added.items()} if self._is_byte_level else {}
        return frozenset(at for at, text in contents.items() if not text.isascii() and BYTE_OF.keys() >= set(text))

    @cached_property
    def _is_byte_level(self) -> bool:
        return self._decodes_to_e_acute(["Ã©"])

    @cached_property
    def _has_byte_tokens(self) -> bool:
        return self._decodes_to_e_acute(["<0xC3>", "<0xA9>"])

    def _decodes_to_e_acute(self, tokens: list[str]) -> bool:
        """Asks the decoder whether it takes `tokens` for the two bytes of é."""
        decoder = self.backend_tokenizer.decoder
        with library_errors(_failure):
            return decoder is not None and "é" in decoder.decode(tokens)

    def _spell(self, token_id: int) -> bytes:
        token = self.backend_tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        if self._is_byte_level:
            spelled = token_id not in self._added and all(character in BYTE_OF for character in token)
            return bytes(BYTE_OF[character] for character in token) if spelled else str(token).encode()
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Other decoders treat a text's first token apart, so take what a second copy adds.
        return self.decode([token_id, token_id])[len(self.decode(token_id)) :].encode()


def chat_data(source: str, conversation: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
    """All that a caller gives the template `source`, checked and made of JSON's types."""
    has_tools = bool(variables.get("tools"))
    messages = with_known_roles(without_billing_header(normalize_messages(conversation)), source, has_tools=has_tools)
    if not shows_developer_turns(messages, source, has_tools=has_tools):
        messages = without_developer_role(messages)
    messages = with_late_system_shown(messages, source, has_tools=has_tools)
    if variables.get("documents") and "documents" not in source:
        raise RequestError("The chat template has no place for documents. Put their text in a message.")
    return {**plain_data("template arguments", variables), "messages": messages}


def is_batch(messages: Any) -> bool:
    """Whether this is a list of conversations, as against one."""
    return isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
