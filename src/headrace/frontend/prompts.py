"""Reads a prompt in any of its forms, or a conversation, into token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.media import GivenMedium, MediaItem
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.embeddings import read_coordinates, read_embeddings
from headrace.frontend.infill import OtherFile, infill_ids, infill_tokens, project_ids
from headrace.frontend.media import MediaReader, listed_media
from headrace.frontend.media_slots import Medium, after_cut, expand_ids, expand_text, place
from headrace.loading.tokenization import Tokenization
from headrace.text.attachments import Attachments
from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.registry import DEFAULT_DIALECT, dialect_of
from headrace.text.effort import with_known_effort
from headrace.text.history import with_alternating_roles
from headrace.text.markers import TaggedText
from headrace.text.thoughts import Thinking
from headrace.text.tokenizer import chat_data
from headrace.text.tool_prompt import with_tools_shown

_check = Checker(RequestError)

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "position_ids", "cache_salt", "suffix")
_MEDIA_KEYS = ("multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids")  # ids are not needed: data is hashed
_SAMPLE_CHARACTERS = 1 << 17
_USUAL_BYTES_PER_TOKEN = 4
_PLAIN = TokenizeParams()


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None
    is_chat: bool = False
    thinking: Thinking = "none"
    num_lasting_tokens: int = 0
    embeddings: bytes = b""
    coordinates: tuple[int, ...] = ()
    has_token_ids: bool = True
    cache_salt: str = ""
    dialect: Dialect = DEFAULT_DIALECT  # of the reply
    end_ids: frozenset[int] = frozenset()  # that end its reply, besides the model's own
    media: tuple[Medium, ...] = ()  # in its order
    encoded: MediaItem | None = None  # what a model with cross-attention attends to, which has no place in the prompt


class PromptTooLong(RequestError):
    """`num_tokens` is an estimate for a text that was too long to tokenise.

    Clients look for the words "maximum context length is N tokens" to know when to compact their history.
    """

    def __init__(self, message: str, num_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message, code="context_length_exceeded")
        self.num_tokens = num_tokens
        self.limit = limit

    @classmethod
    def of_bytes(cls, what: str, num_bytes: int, max_bytes: int, limit: int) -> "PromptTooLong":
        message = (
            f"The request has {num_bytes} bytes of {what}, but the limit is {max_bytes}, and this model's maximum "
            f"context length is {limit} tokens. Send less."
        )
        return cls(message, num_bytes // _USUAL_BYTES_PER_TOKEN, limit)


class PromptReader:
    """For any thread. A prompt is cut only if its `TokenizeParams` ask for that."""

    def __init__(self, tokenization: Tokenization, max_length: int, media: MediaReader | None = None) -> None:
        self._media = media or MediaReader(tokenization.model)
        self._tokenization = tokenization
        self._model = tokenization.model
        self.max_length = max_length

    def read(self, given: Any, params: TokenizeParams = _PLAIN) -> Prompt:
        """From a string, token ids, or a mapping with either or with prompt_embeds."""
        if isinstance(given, Mapping):
            return self._read_mapping(given, params)
        if isinstance(given, list | tuple | np.ndarray):
            return self.truncate(Prompt(self._prompt_ids(given, params)), params)
        if not isinstance(given, str):
            _check.refuse("a prompt", given, 'a string or {"prompt_token_ids": [...]}')
        prompt = Prompt(self._encode(given, params) if given else [], given)
        if params.truncate_prompt_tokens is None:
            return prompt
        leading, trailing = self.added_ids if params.add_special_tokens else ([], [])
        return self.truncate(prompt, params, len(leading), len(trailing))

    def read_chat(
        self,
        messages: Any,
        params: TokenizeParams = _PLAIN,
        *,
        tools: Any = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        attachments: Attachments | None = None,
    ) -> Prompt:
        """`attachments` are the media that have already been taken out of `messages`."""
        if attachments is None:
            attachments = Attachments(self._media.takes, mm_processor_kwargs)
            messages = attachments.detach(messages)
        messages = self._tokenization.opened(messages)
        if add_generation_prompt and continue_final_message:
            _check.refuse("add_generation_prompt", True, "false or left out with continue_final_message")
        if not isinstance(chat_template_kwargs or {}, Mapping):
            _check.refuse("chat_template_kwargs", chat_template_kwargs, "a mapping")
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        variables = {**(chat_template_kwargs or {}), "tools": tools or None}
        variables["add_generation_prompt"] = add_generation_prompt
        tokenizer = self._tokenization.require_tokenizer()
        template = tokenizer.choose_template(chat_template, tools=bool(tools))
        dialect = dialect_of(template)
        variables = with_known_effort(variables, template, dialect.efforts)
        messages, variables["tools"] = with_tools_shown(template, dialect, messages, variables["tools"])
        data = dialect.adapt(template, chat_data(template, messages, variables))
        data["messages"] = with_alternating_roles(template, data["messages"])
        answers_at_once = add_generation_prompt and not tools and variables.get("enable_thinking") is False
        ending = dialect.thoughts.skipping if answers_at_once else ""

        media = self._attached(attachments, data["messages"], params)

        def write(shown: dict[str, Any]) -> str:
            if media:
                from headrace.text.content_parts import with_media_shown

                placeholders = {medium.modality: medium.placeholder for medium in media}
                shown = shown | {"messages": with_media_shown(template, shown["messages"], attachments, placeholders)}
            return tokenizer.write_chat(template, shown, unfinished=continue_final_message) + ending

        rendered, token_ids = self.render(template, write, data, params, media)
        token_ids = tokenizer.opened_chat(token_ids)
        thinking = dialect.thoughts.state_after(rendered.tagged, template)
        # Templates drop the thoughts of earlier turns, so the next turn's prompt parts from this one there.
        tail = replace(rendered, tagged=dialect.thoughts.tail_of(rendered.tagged)).text
        fleeting = tokenizer.encode(tail, False) if tail else []
        prompt = Prompt(token_ids, rendered.text, True, thinking, len(token_ids) - len(fleeting), dialect=dialect)
        return self.truncate(replace(prompt, media=place(token_ids, media, tokenizer)), params)

    def read_form(self, form: str, values: dict[str, str], params: TokenizeParams) -> Prompt:
        """`form` is a template for `str.format`. Truncation keeps what follows its last field."""
        rendered, token_ids = self.render(form, form.format_map, values, params)
        tokenizer = self._tokenization.require_tokenizer()
        leading, trailing = self.added_ids if params.add_special_tokens else ([], [])
        num_trailing = len(trailing) + len(tokenizer.encode(form.rpartition("}")[2], False))
        prompt = Prompt([*leading, *token_ids, *trailing], rendered.text)
        return self.truncate(prompt, params, len(leading), num_trailing)

    def read_project(self, prefix: str, suffix: str, files: Sequence[OtherFile], room: int) -> tuple[Prompt, bool]:
        """For the text between `prefix` and `suffix`, in at most `room` tokens; and whether it had to be cut."""
        tokenizer, leading = self._tokenization.require_tokenizer(), self.added_ids[0]
        tokens = infill_tokens(tokenizer)
        encode = partial(self._encode_code, params=TokenizeParams(truncate_prompt_tokens=-1))  # so no text is too long
        token_ids, is_cut = project_ids(tokens, encode, prefix, suffix, files, room - len(leading))
        return Prompt(leading + token_ids, tokenizer.decode(token_ids), end_ids=tokens.ids), is_cut

    def token_ids(self, given: Any, name: str = "the prompt") -> list[int]:
        token_ids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(token_ids, Sequence) or isinstance(token_ids, str | bytes):
            _check.refuse(f"the token ids of {name}", given, "a list of integers")
        return _check.token_ids(name, token_ids, self._tokenization.vocab_size - 1)

    def check_context(self, num_tokens: int, remark: str = "") -> None:
        if num_tokens > self._model.max_model_len:
            raise PromptTooLong(
                f"The prompt has {num_tokens} tokens{remark}, but this model's maximum context length is "
                f"{self._model.max_model_len} tokens. Shorten the prompt.",
                num_tokens,
                self._model.max_model_len,
            )

    def _read_mapping(self, given: Mapping[str, Any], params: TokenizeParams) -> Prompt:
        if self._tokenization.num_encoded_rows and "encoder_prompt" in given:
            given = _joined_prompts(given)
        known = (*_PROMPT_KEYS, *_MEDIA_KEYS)
        if unknown := [key for key in given if key not in known and given[key] is not None]:
            raise RequestError(f"A prompt cannot have {show(unknown[0])}. Its keys may be {', '.join(known)}.")
        text, token_ids, embeds, positions, salt, suffix = map(given.get, _PROMPT_KEYS)
        embeddings = None if embeds is None else read_embeddings(embeds, self._model)
        data = given.get("multi_modal_data")
        if listed := [] if data is None else listed_media(data):
            if suffix or embeds is not None or positions is not None:
                raise RequestError("Media cannot go with a suffix, prompt_embeds or position_ids. Leave one out.")
            media = self._read_media(listed, given.get("mm_processor_kwargs"), str(salt or ""), params)
            prompt = self._read_with_media(text, token_ids, media, params)
        elif suffix not in (None, ""):
            if embeds is not None or positions is not None or params.truncate_prompt_tokens is not None:
                raise RequestError("A suffix cannot go with prompt_embeds, position_ids or truncation. Leave one out.")
            prefix = _check.text("prompt", text) if token_ids is None else self._prompt_ids(token_ids, params)
            prompt = self._read_gap(prefix, _check.text("suffix", suffix), params)
        elif token_ids is not None:
            prompt = Prompt(self._prompt_ids(token_ids, params), text)
        elif embeddings is not None:
            prompt = Prompt([0] * len(embeddings), text, has_token_ids=False)
        else:
            is_aligned = positions is not None  # with something that has to be cut in the same place
            own = replace(params, truncate_prompt_tokens=None) if is_aligned else params
            prompt = self.read(_check.text("prompt", text), own)
        if embeddings is not None:
            if len(embeddings) != len(prompt.token_ids):
                expected = f"that of the token ids, {len(prompt.token_ids)}"
                _check.refuse("the number of prompt_embeds", len(embeddings), expected)
            prompt = replace(prompt, embeddings=embeddings.tobytes())
        if positions is not None:
            prompt = replace(prompt, coordinates=read_coordinates(positions, len(prompt.token_ids), self._model))
        if salt is not None:
            prompt = replace(prompt, cache_salt=_check.text("cache_salt", salt))
        return self.truncate(prompt, params)

    def _attached(self, attachments: Attachments, messages: list[Any], params: TokenizeParams) -> list[Medium]:
        """In the order of the messages, which may no longer be the order in which they came."""
        words, known = attachments.words_in(messages), attachments.already_read
        if not words:
            return []
        if self._tokenization.num_encoded_rows:
            raise RequestError("This model holds no conversation. Use it to transcribe.")
        self._media.check([attachments.by_word[word] for word in words])
        new = [word for word in words if word not in known]
        given = [attachments.by_word[word] for word in new]
        known |= zip(new, self._read_media(given, attachments.keywords, attachments.cache_salt, params), strict=True)
        return [known[word] for word in words]

    def _read_media(
        self, given: list[GivenMedium], keywords: object, salt: str, params: TokenizeParams
    ) -> list[Medium]:
        """Media far beyond the context are refused without reading the rest."""
        media, num_rows, context = [], 0, self._model.max_model_len
        for medium in self._media.read(given, keywords, salt):
            media.append(medium)
            num_rows += medium.num_rows
            if num_rows > 2 * context and len(media) < len(given) and params.truncate_prompt_tokens is None:
                raise PromptTooLong(
                    f"The prompt's first {len(media)} media take {num_rows} tokens, but this model's maximum context "
                    f"length is {context} tokens. Send fewer or smaller ones.",
                    num_rows * len(given) // len(media),
                    context,
                )
        return media

    def _read_with_media(self, text: Any, given_ids: Any, media: list[Medium], params: TokenizeParams) -> Prompt:
        token_ids = None if given_ids is None else self._prompt_ids(given_ids, params)
        if num_rows := self._tokenization.num_encoded_rows:
            items = [item for medium in media for item in medium.items]
            if [item.num_rows for item in items] != [num_rows]:
                raise RequestError("This model hears one short sound in a prompt. Use transcribe for longer ones.")
            if token_ids is None:  # the tokenizer's own markers are for training, and close the text with an end token
                token_ids = self._encode(_check.text("prompt", text), replace(params, add_special_tokens=False))
            return Prompt(token_ids, text, encoded=items[0])
        tokenizer = self._tokenization.require_tokenizer()
        if token_ids is None:
            token_ids = self._encode(expand_text(TaggedText(_check.text("prompt", text)), media).text, params)
        else:
            token_ids = expand_ids(token_ids, media, tokenizer)
        return Prompt(token_ids, text, media=place(token_ids, media, tokenizer))

    def _read_gap(self, prefix: str | list[int], suffix: str, params: TokenizeParams) -> Prompt:
        tokens = infill_tokens(self._tokenization.require_tokenizer())
        leading = self.added_ids[0] if params.add_special_tokens else []
        before = self._encode_code(prefix, params) if isinstance(prefix, str) else prefix
        token_ids = leading + infill_ids(tokens, before, self._encode_code(suffix, params))
        return Prompt(token_ids, prefix if isinstance(prefix, str) else None, end_ids=tokens.ids)

    def _encode_code(self, text: str, params: TokenizeParams) -> list[int]:
        """A file may spell the tokens that will stand around it, which must stay text there."""
        tokenizer = self._tokenization.require_tokenizer()
        markers = " ".join(tokenizer.convert_ids_to_tokens(sorted(infill_tokens(tokenizer).ids)))
        return self.render(markers, itemgetter("text"), {"text": text}, params)[1] if text else []

    def _prompt_ids(self, given: Any, params: TokenizeParams) -> list[int]:
        if isinstance(given, list | tuple) and params.truncate_prompt_tokens is None:
            self.check_context(len(given))  # before each is looked at
        return self.token_ids(given)

    def render(
        self,
        template: str,
        write: Callable[[dict[str, Any]], str],
        data: dict[str, Any],
        params: TokenizeParams,
        media: Sequence[Medium] = (),
    ) -> tuple[TaggedText, list[int]]:
        """The tokenizer adds no tokens of its own, since a chat template writes any BOS itself."""
        if self._model.options.parse_special_tokens:
            rendered = TaggedText(write(data))
            return rendered, self._encode(expand_text(rendered, media).text, replace(params, add_special_tokens=False))
        # The tokens of media count as the template's own, so that no message's text can spell them.
        of_media = sorted({text for medium in media for text in (medium.placeholder, medium.expansion.slot)})
        markers = self._tokenization.markers(" ".join([template, *of_media]))
        rendered = markers.render(write, data)
        self.check_text(rendered.text, params)
        return rendered, markers.encode(expand_text(rendered, media))

    def _encode(self, text: str, params: TokenizeParams) -> list[int]:
        self.check_text(text, params)
        return self._tokenization.require_tokenizer().encode(text, params.add_special_tokens)

    def check_text(self, text: str, params: TokenizeParams) -> None:
        """A text far beyond the context is refused on its beginning, since tokenising takes a second a megabyte."""
        _check.text("the prompt", text)
        tokenizer, context = self._tokenization.require_tokenizer(), self._model.max_model_len
        size = max(_SAMPLE_CHARACTERS, 8 * context)
        while 2 * size < len(text) and params.truncate_prompt_tokens is None:
            if (count := len(tokenizer.encode(text[:size], False))) > 2 * context:
                raise PromptTooLong(
                    f"The prompt has {len(text)} characters and over {count} tokens, but this model's maximum context "
                    f"length is {context} tokens. Shorten the prompt.",
                    count * len(text) // size,
                    context,
                )
            size *= 2

    @property
    def added_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and those after it."""
        encoding = self._tokenization.require_tokenizer().backend_tokenizer.encode("a")
        token_ids, mask = encoding.ids, encoding.special_tokens_mask
        if 0 not in mask:
            return token_ids, []
        return token_ids[: mask.index(0)], token_ids[len(mask) - mask[::-1].index(0) :]

    def truncate(self, prompt: Prompt, params: TokenizeParams, num_leading: int = 0, num_trailing: int = 0) -> Prompt:
        """The leading and trailing tokens stay, if there is room for them."""
        length, limit = len(prompt.token_ids), params.num_kept(self.max_length)
        if limit is None or length <= limit:
            return prompt
        if num_leading + num_trailing > limit:
            num_leading = num_trailing = 0
        side = params.truncation_side or ("left" if self._model.task.head == "generate" else "right")
        start = num_leading if side == "left" else limit - num_trailing  # of the tokens that are dropped
        end = start + length - limit
        token_ids = prompt.token_ids[:start] + prompt.token_ids[end:]
        row_bytes, tokenizer = len(prompt.embeddings) // length, self._tokenization.tokenizer
        has_text = prompt.text is not None and prompt.has_token_ids
        return replace(
            prompt,
            token_ids=token_ids,
            text=tokenizer.decode(token_ids[num_leading:]) if has_text and tokenizer is not None else None,
            thinking=prompt.thinking if end < length else "none",
            num_lasting_tokens=0,
            embeddings=prompt.embeddings[: start * row_bytes] + prompt.embeddings[end * row_bytes :],
            coordinates=prompt.coordinates[: 3 * start] + prompt.coordinates[3 * end :],
            media=after_cut(prompt.media, start, end),
        )


def _joined_prompts(given: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's other form, which parts an encoder's prompt from its decoder's."""
    others = dict(given)
    heard, written = others.pop("encoder_prompt"), others.pop("decoder_prompt", None)
    if not isinstance(heard, Mapping) or heard.get("prompt") or heard.get("prompt_token_ids"):
        _check.refuse("encoder_prompt", heard, "a mapping with multi_modal_data, and no text")
    if not isinstance(written, Mapping):
        written = {"prompt" if isinstance(written, str) else "prompt_token_ids": written}
    return {**others, **heard, "prompt": None, "prompt_token_ids": None, **written}
