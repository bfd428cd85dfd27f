"""Reads a prompt in any of its forms, or a conversation, into token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.embeddings import read_coordinates, read_embeddings
from headrace.loading.tokenization import Tokenization
from headrace.text.dialects.dialect import Dialect
from headrace.text.dialects.registry import DEFAULT_DIALECT, dialect_of
from headrace.text.thoughts import Thinking

_check = Checker(RequestError)

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "position_ids", "cache_salt")
_SAMPLE_CHARACTERS = 1 << 17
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


def refuse_length(message: str) -> NoReturn:
    raise RequestError(message, code="context_length_exceeded")


class PromptReader:
    """For any thread. A prompt is cut only if its `TokenizeParams` ask for that."""

    def __init__(self, tokenization: Tokenization, max_length: int) -> None:
        self._tokenization = tokenization
        self._model = tokenization.model
        self._max_length = max_length

    def read(self, given: Any, params: TokenizeParams = _PLAIN, *, ending: str = "") -> Prompt:
        """From a string, token ids, or a mapping with either or with prompt_embeds.

        `ending` is an end of the text that truncation must keep.
        """
        if isinstance(given, Mapping):
            return self._read_mapping(given, params)
        if isinstance(given, list | tuple | np.ndarray):
            return self._truncate(Prompt(self._prompt_ids(given, params)), params)
        if not isinstance(given, str):
            _check.refuse("a prompt", given, 'a string or {"prompt_token_ids": [...]}')
        prompt = Prompt(self._encode(given, params) if given else [], given)
        if params.truncate_prompt_tokens is None:
            return prompt
        num_leading, num_trailing = self._added_tokens if params.add_special_tokens else (0, 0)
        num_trailing += len(self._tokenization.require_tokenizer().encode(ending, False))
        return self._truncate(prompt, params, num_leading, num_trailing)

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
    ) -> Prompt:
        if add_generation_prompt and continue_final_message:
            _check.refuse("add_generation_prompt", True, "false or left out with continue_final_message")
        if not isinstance(chat_template_kwargs or {}, Mapping):
            _check.refuse("chat_template_kwargs", chat_template_kwargs, "a mapping")
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        variables = {**(chat_template_kwargs or {}), "tools": tools or None}
        variables["add_generation_prompt"] = add_generation_prompt
        tokenizer = self._tokenization.require_tokenizer()
        text = tokenizer.render_chat(messages, variables, template=chat_template, unfinished=continue_final_message)
        template = chat_template or tokenizer.template_for(tools=bool(tools)) or ""
        dialect = dialect_of(template)
        thinking = dialect.thoughts.state_after(text, template)
        token_ids = self._encode(text, replace(params, add_special_tokens=False))  # the template writes any BOS
        # Templates drop the thoughts of earlier turns, so the next turn's prompt parts from this one there.
        fleeting = tokenizer.encode(tail, False) if (tail := dialect.thoughts.tail_of(text)) else []
        prompt = Prompt(token_ids, text, True, thinking, len(token_ids) - len(fleeting), dialect=dialect)
        return self._truncate(prompt, params)

    def token_ids(self, given: Any, name: str = "the prompt") -> list[int]:
        token_ids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(token_ids, Sequence) or isinstance(token_ids, str | bytes):
            _check.refuse(f"the token ids of {name}", given, "a list of integers")
        return _check.token_ids(name, token_ids, self._tokenization.vocab_size - 1)

    def check_context(self, num_tokens: int, remark: str = "") -> None:
        if num_tokens > self._model.max_model_len:
            refuse_length(
                f"The prompt has {num_tokens} tokens{remark}, but this model's maximum context length is "
                f"{self._model.max_model_len} tokens. Shorten the prompt."
            )

    def _read_mapping(self, given: Mapping[str, Any], params: TokenizeParams) -> Prompt:
        if unknown := [key for key in given if key not in _PROMPT_KEYS and given[key] is not None]:
            raise RequestError(f"A prompt cannot have {show(unknown[0])}. Its keys may be {', '.join(_PROMPT_KEYS)}.")
        text, token_ids, embeds, positions, salt = map(given.get, _PROMPT_KEYS)
        embeddings = None if embeds is None else read_embeddings(embeds, self._model)
        if token_ids is not None:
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
        return self._truncate(prompt, params)

    def _prompt_ids(self, given: Any, params: TokenizeParams) -> list[int]:
        if isinstance(given, list | tuple) and params.truncate_prompt_tokens is None:
            self.check_context(len(given))  # before each is looked at
        return self.token_ids(given)

    def _encode(self, text: str, params: TokenizeParams) -> list[int]:
        """A text far beyond the context is refused on its beginning, since tokenising takes a second a megabyte."""
        _check.text("the prompt", text)
        tokenizer, context = self._tokenization.require_tokenizer(), self._model.max_model_len
        size = max(_SAMPLE_CHARACTERS, 8 * context)
        while 2 * size < len(text) and params.truncate_prompt_tokens is None:
            if (count := len(tokenizer.encode(text[:size], False))) > 2 * context:
                refuse_length(
                    f"The prompt has {len(text)} characters and over {count} tokens, but this model's maximum context "
                    f"length is {context} tokens. Shorten the prompt."
                )
            size *= 2
        return tokenizer.encode(text, params.add_special_tokens)

    @cached_property
    def _added_tokens(self) -> tuple[int, int]:
        """How many special tokens the tokenizer puts before a text, and how many after it."""
        mask = self._tokenization.require_tokenizer().backend_tokenizer.encode("a").special_tokens_mask
        return (mask.index(0), mask[::-1].index(0)) if 0 in mask else (len(mask), 0)

    def _truncate(self, prompt: Prompt, params: TokenizeParams, num_leading: int = 0, num_trailing: int = 0) -> Prompt:
        """The leading and trailing tokens stay, if there is room for them."""
        length, limit = len(prompt.token_ids), params.num_kept(self._max_length)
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
        )
