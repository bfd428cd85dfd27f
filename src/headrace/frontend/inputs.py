"""Makes the engine's requests of a prompt and its parameters, having checked them against the model."""

import copy
import itertools
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.log import log_rarely, logger
from headrace.core.lora_request import LoRARequest
from headrace.core.media import MediaItem
from headrace.core.request import PRIORITY_RANGE, Grammar, Pooling, Request
from headrace.core.sampling_params import SamplingParams
from headrace.core.structured import asks_for_json
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.media import MediaReader
from headrace.frontend.media_slots import coordinates_of
from headrace.frontend.outputs import Generation
from headrace.frontend.prompts import Prompt, PromptReader, PromptTooLong
from headrace.frontend.sampling import SamplingSettings
from headrace.loading.tokenization import Tokenization
from headrace.text import grammar
from headrace.text.detokenizer import Detokenizer
from headrace.text.line_limits import LineDetokenizer, LineLimits
from headrace.text.reply_parser import ReplyParser
from headrace.text.thoughts import ThoughtSplitter
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.loading.adapter_catalog import Adapter, AdapterCatalog

_ANSWER_TOKENS = 1024  # kept from reasoning for a constrained answer


class InputProcessor:
    """For any thread. `logits_processors` go before each request's own."""

    def __init__(
        self,
        tokenization: Tokenization,
        max_length: int,
        logits_processors: Sequence[Callable[..., Any] | str] = (),
        media: MediaReader | None = None,
    ) -> None:
        self.tokenization = tokenization
        self.model = tokenization.model
        self.max_model_len = self.model.max_model_len
        self.max_length = max_length  # what both the context and the cache allow
        self.media = media or MediaReader(self.model)
        self.prompts = PromptReader(tokenization, self.max_length - tokenization.num_encoded_rows, self.media)
        self._logits_processors = tuple(logits_processors)
        self._seeds = random.Random(self.model.options.seed)
        self._ids = itertools.count()
        self._adapter: Adapter | None = None
        self._tenant = ""
        self._priority = 0
        defaults = tokenization.sampling_defaults | tokenization.other_defaults
        if tokenization.banned_runs:
            defaults["bad_words_ids"] = show(tokenization.banned_runs)
        if listed := ", ".join(f"{name}={value}" for name, value in defaults.items()):
            logger.info("Sampling defaults: %s. generation_config='none' turns the model's off.", listed)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.tokenization.require_tokenizer()

    @cached_property
    def adapters(self) -> "AdapterCatalog":
        from headrace.loading.adapter_catalog import AdapterCatalog

        return AdapterCatalog(self.tokenization)

    def adapted(self, adapter: "Adapter") -> "InputProcessor":
        """One whose requests have this adapter. It shares this one's ids and seeds."""
        inputs = copy.copy(self)
        inputs._adapter = adapter
        inputs.tokenization = adapter.tokenization
        inputs.prompts = PromptReader(adapter.tokenization, self.max_length - inputs._num_virtual_tokens, self.media)
        return inputs

    def for_tenant(self, tenant: str) -> "InputProcessor":
        """One whose requests share cached prefixes with no other tenant's, since a hit shows what was asked before."""
        inputs = copy.copy(self)
        inputs._tenant = tenant
        return inputs

    def with_priority(self, priority: object) -> "InputProcessor":
        """One whose requests have this priority, if the engine schedules by it."""
        if priority is None or not (checked := Checker(RequestError).within("priority", priority, PRIORITY_RANGE)):
            return self
        if self.model.options.scheduling_policy != "priority":
            log_rarely(
                "Ignoring priority: requests run in the order of their arrival. Set scheduling_policy to priority."
            )
            return self
        inputs = copy.copy(self)
        inputs._priority = checked
        return inputs

    def for_lora_request(self, request: object) -> "InputProcessor":
        if request is None:
            return self
        if not isinstance(request, LoRARequest):
            Checker(RequestError).refuse("lora_request", request, "a headrace.LoRARequest")
        return self.adapted(self.adapters.open(request.lora_name, os.fspath(request.lora_path)))

    def new_id(self) -> int:
        return next(self._ids)

    def settings(self, params: object) -> SamplingSettings:
        settings = SamplingSettings(params, self.tokenization, self.prompts.token_ids)
        self.model.task.require("generate")
        return settings

    def request(self, prompt: Prompt, *, pooling: Pooling | None = None, max_tokens: int = 0) -> Request:
        """The part of a request that its prompt and its length decide."""
        self._check_length(len(prompt.token_ids))
        if self.model.lacks_head and not self._adapter:
            raise RequestError("This checkpoint has no classification head. Choose an adapter that brings one.")
        adapter, shift = self._adapter, self._num_virtual_tokens
        length = shift + len(prompt.token_ids)
        frequencies, scaling = self.model.rotary.for_prompt(length, min(max_tokens, self.max_model_len - length))
        coordinates = prompt.coordinates or coordinates_of(len(prompt.token_ids), prompt.media)
        leading = [position for position in range(shift) for _ in range(3)] if coordinates else []
        token_ids = self.prompts.token_ids(prompt.token_ids)  # a tokenizer may have more tokens than its model
        return Request(
            id=self.new_id(),
            prompt_token_ids=[0] * shift + token_ids,
            max_tokens=max_tokens,
            cache_salt=f"{self._tenant}|{scaling}|{adapter.ref.digest if adapter else ''}|{prompt.cache_salt}",
            priority=self._priority,
            pooling=pooling and replace(pooling, positions=tuple(shift + position for position in pooling.positions)),
            frequencies=frequencies,
            embeddings=(adapter.virtual_tokens if adapter else b"") + prompt.embeddings,
            num_embedded_tokens=shift
            - self.tokenization.num_encoded_rows
            + len(prompt.token_ids) * bool(prompt.embeddings),
            coordinates=(*leading, *(shift + coordinate for coordinate in coordinates)),
            media=self._media_items(prompt),
            has_token_ids=prompt.has_token_ids,
            num_lasting_tokens=shift + prompt.num_lasting_tokens,
            adapter=adapter.ref if adapter and adapter.has_deltas else None,
            num_virtual_tokens=shift,
        )

    def generation(
        self,
        prompt: Prompt,
        settings: SamplingSettings,
        *,
        tool_grammar: grammar.Grammars | None = None,
        forces_call: bool = False,
        max_thought_tokens: int | None = None,
        new_parser: Callable[[], ReplyParser] | None = None,
        line_limits: LineLimits | None = None,
    ) -> Generation:
        """`tool_grammar` takes the place of the parameters' `structured_outputs`."""
        params, tokenization, stop_ids = settings.params, self.tokenization, settings.stop_ids
        if forces_call or asks_for_json(params.structured_outputs):
            # JSON that was cut at a stop would seem to be whole. The grammar allows an end token only after it.
            stop_ids &= tokenization.end_ids | tokenization.chat_end_ids
            params = replace(params, stop=None) if params.stop else params
        if params.prompt_logprobs is not None and not prompt.has_token_ids:
            raise RequestError("prompt_logprobs needs the prompt's tokens. Add prompt_token_ids beside prompt_embeds.")
        max_tokens = self.max_model_len if params.max_tokens is None else min(params.max_tokens, self.max_model_len)
        base = self.request(prompt, max_tokens=max_tokens)
        end_ids = tokenization.end_ids | prompt.end_ids | (tokenization.chat_end_ids if prompt.is_chat else set())
        if params.ignore_eos:
            end_ids = frozenset()
        seed = self._seeds.getrandbits(64) if params.seed is None or params.seed == -1 else params.seed % (1 << 64)
        sampling = replace(settings.sampling, seed=seed)
        first = replace(
            base,
            sampling=sampling,
            min_tokens=min(params.min_tokens, self.max_model_len),
            end_ids=end_ids | stop_ids,
            allowed_mask=settings.allowed_mask,
            bad_words=settings.bad_words,
            num_logprobs=settings.num_logprobs,
            logprob_token_ids=settings.logprob_token_ids,
            num_prompt_logprobs=settings.num_prompt_logprobs,
            grammar=self._grammar(prompt, params, tool_grammar, max_thought_tokens),
            logits_processors=(*self._logits_processors, *(params.logits_processors or ())),
        )
        others = [
            replace(first, id=self.new_id(), sampling=replace(sampling, sample_index=index), num_prompt_logprobs=None)
            for index in range(1, params.n)
        ]
        tokenizer = self.tokenizer if params.stop else tokenization.tokenizer if params.detokenize else None
        new_detokenizer = partial(_new_detokenizer, prompt, params, line_limits)
        return Generation([first, *others], prompt.text, params, tokenizer, new_parser, new_detokenizer)

    def read_generation(self, given: Any, settings: SamplingSettings, tokenization_kwargs: object = None) -> Generation:
        """`generation` for a prompt as the Python interface takes it."""
        return self.generation(self.prompts.read(given, tokenize_params(settings, tokenization_kwargs)), settings)

    def _grammar(
        self, prompt: Prompt, params: SamplingParams, grammars: grammar.Grammars | None, max_thought_tokens: int | None
    ) -> Grammar | None:
        """JSON and tool calls let the model reason first. Other constraints do only if the prompt has begun to."""
        thoughts, reasons, opened = prompt.dialect.thoughts, prompt.thinking != "none", prompt.thinking == "open"
        markers = thoughts.opening, thoughts.closing
        room = self.max_length - self._num_virtual_tokens - len(prompt.token_ids)
        room = room if params.max_tokens is None else min(room, params.max_tokens)
        budget = room if max_thought_tokens is None else max_thought_tokens
        barred = () if grammars is None else prompt.dialect.parser.openings  # a call in a thought would go unchecked
        if grammars is None and params.structured_outputs is not None:
            grammars = grammar.structured_grammar(params.structured_outputs)
            if source := grammars[0].get("lark_grammar"):
                if thoughts.is_named_in(source):
                    return Grammar(grammar.serialize(grammars))
                reasons = opened
            if prompt.thinking != "none":
                grammars = thoughts.as_answer(grammars)
        if grammars is None:
            if not reasons or budget >= room:
                return None
            # A constraint is what closes a thought at its budget, so the reply gets one that allows any text.
            return Grammar(
                grammar.serialize([grammar.lark("reply", f"start: {grammar.ANY_TEXT}")]), budget, opened, markers
            )
        if not reasons:
            return Grammar(grammar.serialize(grammars))
        text = grammar.serialize(thoughts.grammar_before(grammars, opened=opened, barred=barred))
        return Grammar(text, min(budget, max(room // 2, room - _ANSWER_TOKENS)), opened, markers)

    @property
    def _num_virtual_tokens(self) -> int:
        return self.tokenization.num_encoded_rows + (self._adapter.num_virtual_tokens if self._adapter else 0)

    def _media_items(self, prompt: Prompt) -> tuple[MediaItem, ...]:
        if self._adapter and self._adapter.changes_tower and (prompt.media or prompt.encoded):
            raise RequestError(
                f"The adapter {show(self._adapter.ref.name)} also changes the tower, which cannot be adapted. "
                "Send it only text, or merge it into its base."
            )
        if self.tokenization.num_encoded_rows and prompt.encoded is None:
            raise RequestError(
                "This model writes what it hears. Use transcribe or /v1/audio/transcriptions, "
                'or add multi_modal_data={"audio": ...} to the prompt.'
            )
        if prompt.encoded is not None:
            return (prompt.encoded,)
        return tuple(item for medium in prompt.media for item in medium.moved(self._num_virtual_tokens).items)

    def _check_length(self, length: int) -> None:
        if not length:
            raise RequestError("The prompt is empty. Give at least one token.")
        length += self._num_virtual_tokens
        owner = "encoder" if self.tokenization.num_encoded_rows else "adapter"
        remark = f", with its {owner}'s {self._num_virtual_tokens}" if self._num_virtual_tokens else ""
        self.prompts.check_context(length, remark)
        if length > self.max_length:
            raise PromptTooLong(
                f"The prompt has {length} tokens{remark}, but this model's maximum context length is "
                f"{self.max_length} tokens with this KV cache. Shorten the prompt, or raise kv_cache_tokens.",
                length,
                self.max_length,
            )


def _new_detokenizer(prompt: Prompt, params: SamplingParams, line_limits: LineLimits | None) -> Detokenizer:
    """Stop strings are meant for the answer, unless one of them names the thought's markers."""
    stops, thoughts = params.stop or (), prompt.dialect.thoughts
    if line_limits:
        return LineDetokenizer(line_limits, stops, include_stop=params.include_stop_str_in_output)
    spares_thought = stops and prompt.thinking != "none" and not any(thoughts.mention in stop for stop in stops)
    splitter = ThoughtSplitter(thoughts, prompt.thinking) if spares_thought else None
    return Detokenizer(stops, include_stop=params.include_stop_str_in_output, thoughts=splitter)


def tokenize_params(settings: SamplingSettings, tokenization_kwargs: object) -> TokenizeParams:
    return TokenizeParams.of(tokenization_kwargs, settings.params.truncate_prompt_tokens, settings.params.max_tokens)
