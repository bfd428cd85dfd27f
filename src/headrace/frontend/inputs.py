"""Checks a user's prompt and parameters against the model, and makes the engine's requests of them."""

import copy
import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.core.batch import Sampling
from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.log import logger
from headrace.core.request import Grammar, Pooling, Request
from headrace.core.sampling_params import SamplingParams
from headrace.frontend.embeddings import read_coordinates, read_embeddings
from headrace.frontend.outputs import Generation
from headrace.loading.tokenization import TextSide
from headrace.text import grammar
from headrace.text.reply_parser import Thinking, thinking_of
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.loading.adapter_catalog import Adapter, AdapterCatalog

_check = Checker(RequestError)

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeds", "position_ids")
_SAMPLE_CHARACTERS = 1 << 17
_ANSWER_TOKENS = 1024  # kept from reasoning for a constrained answer
_MIN_TEMPERATURE = 1e-5  # colder is greedy, as in vLLM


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


class Frontend:
    def __init__(self, text_side: TextSide, *, max_model_len: int, kv_cache_tokens: int, seed: int | None) -> None:
        self.text_side = text_side
        self.max_model_len = max_model_len
        self._kv_cache_tokens = kv_cache_tokens
        self.max_length = min(max_model_len, kv_cache_tokens)
        self._seeds = random.Random(seed)
        self._ids = itertools.count()
        self._adapter: Adapter | None = None
        if listed := ", ".join(f"{name}={value}" for name, value in text_side.sampling_defaults.items()):
            logger.info("Sampling defaults from the model: %s. generation_config='none' turns them off.", listed)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text_side.require_tokenizer()

    @cached_property
    def adapters(self) -> "AdapterCatalog":
        from headrace.loading.adapter_catalog import AdapterCatalog

        return AdapterCatalog(self.text_side.model)

    def adapted(self, adapter: "Adapter") -> "Frontend":
        """One whose requests have this adapter. It shares this one's ids and seeds."""
        frontend = copy.copy(self)
        frontend._adapter = adapter
        return frontend

    def prompt(self, given: Any, *, add_special_tokens: bool = True) -> Prompt:
        """From a string, {"prompt": string}, {"prompt_token_ids": ids}, the ids themselves, or prompt_embeds."""
        if isinstance(given, Mapping):
            return self._mapped_prompt(given, add_special_tokens)
        if isinstance(given, list | tuple | np.ndarray):
            return Prompt(self._prompt_ids(given))
        if not isinstance(given, str):
            _check.refuse("a prompt", given, 'a string or {"prompt_token_ids": [...]}')
        return Prompt(self._encode(given, add_special_tokens) if given else [], given)

    def _mapped_prompt(self, given: Mapping[str, Any], add_special_tokens: bool) -> Prompt:
        if unknown := [key for key in given if key not in _PROMPT_KEYS and given[key] is not None]:
            raise RequestError(f"A prompt cannot have {show(unknown[0])}. Its keys may be {', '.join(_PROMPT_KEYS)}.")
        text, token_ids, embeds, positions = map(given.get, _PROMPT_KEYS)
        model = self.text_side.model
        embeddings = None if embeds is None else read_embeddings(embeds, model)
        if token_ids is not None:
            prompt = Prompt(self._prompt_ids(token_ids), text)
        elif embeddings is not None:
            prompt = Prompt([0] * len(embeddings), text, has_token_ids=False)
        else:
            prompt = self.prompt(_check.text("prompt", text), add_special_tokens=add_special_tokens)
        if embeddings is not None:
            if len(embeddings) != len(prompt.token_ids):
                _check.refuse(
                    "the number of prompt_embeds", len(embeddings), f"that of the token ids, {len(prompt.token_ids)}"
                )
            prompt = replace(prompt, embeddings=embeddings.tobytes())
        if positions is not None:
            prompt = replace(prompt, coordinates=read_coordinates(positions, len(prompt.token_ids), model))
        return prompt

    def chat_prompt(
        self,
        messages: Any,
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
        variables = {
            **(chat_template_kwargs or {}),
            "tools": tools or None,
            "add_generation_prompt": not continue_final_message
            if add_generation_prompt is None
            else add_generation_prompt,
        }
        text = self.tokenizer.render_chat(
            messages, variables, template=chat_template, unfinished=continue_final_message
        )
        thinking = thinking_of(chat_template or self.tokenizer.template_for(tools=bool(tools)) or "", text)
        token_ids = self._encode(text, False)  # the template writes any BOS
        # Templates drop a think block from earlier turns, so the next turn's prompt parts from this one there.
        fleeting = self.tokenizer.encode(text[at:], False) if (at := text.rfind("<think>", -32)) >= 0 else []
        return Prompt(token_ids, text, True, thinking, len(token_ids) - len(fleeting))

    def token_ids(self, given: Any, name: str = "the prompt") -> list[int]:
        token_ids = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(token_ids, Sequence) or isinstance(token_ids, str | bytes):
            _check.refuse(f"the token ids of {name}", given, "a list of integers")
        return _check.token_ids(name, token_ids, self.text_side.vocab_size - 1)

    def request(self, prompt: Prompt, *, pooling: Pooling | None = None, cache_salt: str = "") -> Request:
        """The part of a request that its prompt decides."""
        self._check_length(len(prompt.token_ids))
        if self.text_side.model.lacks_head and not self._adapter:
            raise RequestError("This checkpoint has no classification head. Choose an adapter that brings one.")
        adapter, shift = self._adapter, self._num_virtual_tokens
        frequencies, scaling = self.text_side.model.rotary.for_prompt(shift + len(prompt.token_ids))
        leading = [position for position in range(shift) for _ in range(3)] if prompt.coordinates else []
        return Request(
            id=next(self._ids),
            prompt_token_ids=[0] * shift + self.token_ids(prompt.token_ids),  # a tokenizer may have more than its model
            max_tokens=0,
            cache_salt=f"{scaling}|{adapter.ref.digest if adapter else ''}|{cache_salt}",
            pooling=pooling and replace(pooling, positions=tuple(shift + position for position in pooling.positions)),
            frequencies=frequencies,
            embeddings=(adapter.virtual_tokens if adapter else b"") + prompt.embeddings,
            num_embedded_tokens=shift + len(prompt.token_ids) * bool(prompt.embeddings),
            coordinates=(*leading, *(shift + coordinate for coordinate in prompt.coordinates)),
            has_token_ids=prompt.has_token_ids,
            num_lasting_tokens=shift + prompt.num_lasting_tokens,
            adapter=adapter.ref if adapter and adapter.has_deltas else None,
            num_virtual_tokens=shift,
        )

    def start(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        tool_grammar: grammar.Grammars | None = None,
        cache_salt: str = "",
    ) -> Generation:
        """`tool_grammar` takes the place of `params.structured_outputs`."""
        if not isinstance(params, SamplingParams):
            _check.refuse("sampling_params", params, "a headrace.SamplingParams")
        params = replace(params)  # a checked copy: the caller may have changed it, and may again
        self.text_side.model.task.require("generate")
        if params.prompt_logprobs is not None and not prompt.has_token_ids:
            raise RequestError("prompt_logprobs needs the prompt's tokens. Add prompt_token_ids beside prompt_embeds.")
        base = self.request(prompt, cache_salt=cache_salt)
        side = self.text_side
        end_ids = frozenset() if params.ignore_eos else side.end_ids | (side.chat_end_ids if prompt.is_chat else set())
        end_ids |= frozenset(self.token_ids(params.stop_token_ids, "stop_token_ids"))
        sampling = self._sampling(params)
        first = replace(
            base,
            max_tokens=self.max_model_len if params.max_tokens is None else min(params.max_tokens, self.max_model_len),
            sampling=sampling,
            min_tokens=min(params.min_tokens, self.max_model_len),
            end_ids=end_ids,
            allowed_mask=self._allowed_mask(params.allowed_token_ids),
            bad_words=self._bad_words(params.bad_words or ()),
            num_logprobs=self._num_logprobs(params.logprobs),
            num_prompt_logprobs=self._num_logprobs(params.prompt_logprobs),
            grammar=self._grammar(prompt, params, tool_grammar),
        )
        requests = [first] + [
            replace(first, id=next(self._ids), sampling=replace(sampling, sample_index=index), num_prompt_logprobs=None)
            for index in range(1, params.n)
        ]
        tokenizer = self.tokenizer if params.stop else side.tokenizer if params.detokenize else None
        return Generation(requests, prompt.text, params, tokenizer)

    def _prompt_ids(self, given: Any) -> list[int]:
        if isinstance(given, list | tuple) and len(given) > self.max_model_len:  # before each is looked at
            self._check_length(len(given))
        return self.token_ids(given)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text far beyond the context is refused on its beginning, since tokenising takes a second a megabyte."""
        size = max(_SAMPLE_CHARACTERS, 8 * self.max_model_len)
        _check.text("the prompt", text)
        while 2 * size < len(text):
            if (count := len(self.tokenizer.encode(text[:size], False))) > 2 * self.max_model_len:
                raise RequestError(
                    f"The prompt has {len(text)} characters and over {count} tokens, but this model's maximum context "
                    f"length is {self.max_model_len} tokens. Shorten the prompt."
                )
            size *= 2
        return self.tokenizer.encode(text, add_special_tokens)

    def _grammar(self, prompt: Prompt, params: SamplingParams, grammars: grammar.Grammars | None) -> Grammar | None:
        """JSON and tool calls let the model reason first. Other constraints do only if the prompt has begun to."""
        reasons = prompt.thinking != "none"
        if grammars is None:
            if (structured := params.structured_outputs) is None:
                return None
            grammars = grammar.structured_grammar(structured)
            if source := grammars[0].get("lark_grammar"):
                reasons = prompt.thinking == "open" and "think>" not in source
        if not reasons:
            return Grammar(grammar.serialize(grammars))
        room = self.max_length - self._num_virtual_tokens - len(prompt.token_ids)
        room = room if params.max_tokens is None else min(room, params.max_tokens)
        opened = prompt.thinking == "open"
        text = grammar.serialize(grammar.after_reasoning(grammars, opened=opened))
        return Grammar(text, max(room // 2, room - _ANSWER_TOKENS), opened)

    @property
    def _num_virtual_tokens(self) -> int:
        return self._adapter.num_virtual_tokens if self._adapter else 0

    def _check_length(self, length: int) -> None:
        if not length:
            raise RequestError("The prompt is empty. Give at least one token.")
        length += self._num_virtual_tokens
        counted = f"{length} tokens" + f", with its adapter's {self._num_virtual_tokens}" * bool(
            self._num_virtual_tokens
        )
        if length > self.max_model_len:
            raise RequestError(
                f"The prompt has {counted}, but this model's maximum context length is "
                f"{self.max_model_len} tokens. Shorten the prompt."
            )
        if length > self._kv_cache_tokens:
            raise RequestError(
                f"The prompt has {counted}, but the KV cache limits the maximum context length to "
                f"{self._kv_cache_tokens} tokens. Shorten the prompt, or raise kv_cache_tokens."
            )

    def _allowed_mask(self, token_ids: Sequence[int] | None) -> bytes:
        if token_ids is None:
            return b""
        allowed = np.zeros(self.text_side.vocab_size, bool)
        allowed[self.token_ids(token_ids, "allowed_token_ids")] = True
        return np.packbits(allowed, bitorder="little").tobytes()

    def _bad_words(self, words: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """Each as it is spelled at the start of a text, and after a space."""
        spellings = {word if word.isspace() else space + word.lstrip() for word in words for space in ("", " ")}
        runs = (tuple(self.token_ids(self.tokenizer.encode(one, False), "bad_words")) for one in sorted(spellings))
        return tuple(filter(None, runs))

    def _num_logprobs(self, count: int | None) -> int | None:
        return self.text_side.vocab_size if count is not None and not 0 <= count < self.text_side.vocab_size else count

    def _sampling(self, params: SamplingParams) -> Sampling:
        def inherited(name: str, neutral: float) -> Any:
            value = getattr(params, name)
            return self.text_side.sampling_defaults.get(name, neutral) if value is None else value

        def in_float32(value: float) -> float:
            return min(max(value, 1e-30), 1e30)

        temperature, top_k = inherited("temperature", 1.0), inherited("top_k", 0)
        logit_bias = params.logit_bias or {}
        self.token_ids(list(logit_bias), "logit_bias")
        return Sampling(
            temperature=0.0 if temperature < _MIN_TEMPERATURE else in_float32(temperature),
            top_k=top_k if 0 < top_k < self.text_side.vocab_size else 0,
            top_p=in_float32(inherited("top_p", 1.0)),
            min_p=float(inherited("min_p", 0.0)),
            repetition_penalty=in_float32(inherited("repetition_penalty", 1.0)),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=tuple(logit_bias.items()),
            seed=self._seeds.getrandbits(64) if params.seed in (None, -1) else (params.seed or 0) % (1 << 64),
        )
