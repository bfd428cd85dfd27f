"""A model behind any API: it makes jobs of checked requests, and runs them."""

import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from headrace.api.async_llm import AsyncLLM
from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.core.indexed import map_indexed
from headrace.core.metrics import Metric
from headrace.core.sampling_params import SamplingParams
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.conversation import Conversation, call_grammars
from headrace.frontend.outputs import Generation
from headrace.frontend.prompts import Prompt, PromptTooLong
from headrace.server import limits
from headrace.server.adapters import ServedAdapters
from headrace.server.hosting.names import match_name, unknown_model
from headrace.server.job import Job, check_progress
from headrace.server.options import ServiceOptions
from headrace.server.response_store import ResponseStore
from headrace.server.tenants import tenant_names
from headrace.text.attachments import Attachments
from headrace.text.line_limits import LineLimits

if TYPE_CHECKING:
    from headrace.server.protocols.common import GenerationBody

_check = Checker(RequestError)


class HasMedia(Exception):
    """The request must be prepared again on a thread that may wait for its media."""


class ServedModel:
    """Making a job takes time and may happen on any thread; running it belongs to the event loop."""

    def __init__(self, llm: AsyncLLM, options: ServiceOptions) -> None:
        self.llm = llm
        self.inputs = llm.inputs
        self.options = options
        self.tenant = 0
        self.reads_media = True  # otherwise a request with media raises HasMedia
        self.responses = ResponseStore(getattr(options, "max_stored_response_bytes", 0))
        self.model_names = options.served_model_name or [llm.inputs.model.options.model]
        self.adapters = ServedAdapters(llm.inputs.adapters, self.model_names, getattr(options, "lora_root", None))
        is_stored = bool(llm.inputs.model.options.prefix_cache_dir)
        self._tenant_names = tenant_names(getattr(options, "api_key", None) or [], is_stored=is_stored)
        for name, path in options.adapter_paths:
            self.adapters.load(name, path)

    @property
    def fingerprint(self) -> str:
        return f"fp_{self.llm.client.stats['fingerprint']}"

    def for_tenant(self, tenant: int) -> "ServedModel":
        """As the holder of one API key sees it."""
        served = copy.copy(self)
        served.inputs = self.inputs.for_tenant(self._tenant_names[tenant])
        served.tenant = tenant
        return served

    def with_priority(self, priority: int) -> "ServedModel":
        served = copy.copy(self)
        served.inputs = self.inputs.with_priority(priority)
        return served

    def for_model(self, asked: str | None) -> "ServedModel":
        """If that is an adapter, a service whose only model it is."""
        adapters = self.adapters.by_name
        name = match_name(asked, names := [*self.model_names, *adapters]) if asked else self.model_names[0]
        if name is None:
            raise unknown_model(asked or "", names)
        if (adapter := adapters.get(name)) is None:
            return self
        service = copy.copy(self)
        service.inputs, service.model_names = self.inputs.adapted(adapter), [adapter.ref.name]
        return service

    def model_name(self, asked: str | None) -> str:
        """A reply repeats the request's spelling."""
        if asked and not match_name(asked, self.model_names):
            raise unknown_model(asked, self.model_names)
        return asked or self.model_names[0]

    def check_text(self, num_bytes: int, num_longest_bytes: int = 0) -> None:
        """Before tokenising: all of a request's text, and its longest prompt."""
        context = self.inputs.max_model_len
        for what, count, least in (
            ("text", num_bytes, limits.MAX_TEXT_BYTES),
            ("text in one prompt", num_longest_bytes, limits.MAX_PROMPT_BYTES),
        ):
            if count > (limit := max(least, limits.BYTES_PER_CONTEXT_TOKEN * context)):
                raise PromptTooLong.of_bytes(what, count, limit, context)

    def check_sizes(self, prompts: list[Any], noun: str = "Prompt") -> int:
        """Returns the bytes of all their text."""
        sizes = list(map(num_bytes_of, prompts))
        self.check_text(sum(sizes))
        map_indexed(partial(self.check_text, 0), sizes, noun)
        return sum(sizes)

    def check_prompts(self, prompts: list[Any], *, may_truncate: bool) -> None:
        if self.check_sizes(prompts) > limits.LARGE_BODY_BYTES and len(prompts) > 1 and not may_truncate:
            longest = max(prompts, key=num_bytes_of)  # the likeliest to be refused, before any work on the others
            plain = TokenizeParams(add_special_tokens=False)
            map_indexed(
                lambda one: one is longest and self.inputs.request(self.inputs.prompts.read(one, plain)), prompts
            )

    def detached(self, conversation: Conversation, cache_salt: str = "") -> Conversation:
        """With its media taken out of its messages, so that only text counts as text."""
        if conversation.attachments is not None:
            return conversation
        salt = f"{self.tenant}|{cache_salt}"
        attachments = Attachments(self.inputs.media.takes, conversation.mm_processor_kwargs, salt)
        messages = attachments.detach(conversation.messages)
        if attachments.by_word and not self.reads_media:
            raise HasMedia
        return replace(conversation, messages=messages, attachments=attachments)

    def chat_prompt(self, conversation: Conversation, tokenizing: TokenizeParams | None = None) -> Prompt:
        conversation = self.detached(conversation)
        limits.at_most("messages", len(conversation.messages), limits.MAX_MESSAGES)
        limits.at_most("tools", len(conversation.tools), limits.MAX_TOOLS)
        limits.check_tool_bytes(conversation.tools)
        contents = [message.get("content") for message in conversation.messages if isinstance(message, dict)]
        without_media = replace(conversation, attachments=None)
        self.check_text(len(msgspec.json.encode(without_media)), len(msgspec.json.encode(contents)))
        return self.inputs.prompts.read_chat(
            conversation.messages,
            tokenizing or TokenizeParams(),
            tools=conversation.tools,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            chat_template_kwargs={**self.options.template_defaults, **conversation.template_variables},
            attachments=conversation.attachments,
        )

    def chat_job(self, conversation: Conversation, params: SamplingParams, body: "GenerationBody") -> Job:
        self.inputs.model.task.require("generate")
        params = self.with_overrides(params, body)
        conversation = self.detached(conversation, body.cache_salt)
        prompt = replace(self.chat_prompt(conversation, body.tokenize_params(params)), cache_salt=body.cache_salt)
        return self.reply_job(prompt, params, conversation)

    def reply_job(self, prompt: Prompt, params: SamplingParams, conversation: Conversation) -> Job:
        """For a prompt that has been made of `conversation`. Its reply is parsed into thoughts, content and calls."""
        toolbox = conversation.toolbox()
        settings = self.inputs.settings(self._within_limits([prompt], params))
        generation = self.inputs.generation(
            prompt,
            settings,
            tool_grammar=call_grammars(prompt.dialect, toolbox, settings.params) if toolbox else None,
            forces_call=bool(toolbox and toolbox.required),
            max_thought_tokens=conversation.max_thought_tokens,
            new_parser=lambda: prompt.dialect.new_parser(prompt.thinking, toolbox),
        )
        self._check_settings(generation, 1)
        return Job([generation])

    def text_job(self, given: list[Any], params: SamplingParams, tokenizing: TokenizeParams, cache_salt: str) -> Job:
        """`given` has strings and mappings with token ids."""
        limits.at_most("sequences (prompts times n)", len(given) * params.n, limits.MAX_SEQUENCES)
        self.check_prompts(given, may_truncate=tokenizing.truncate_prompt_tokens is not None)

        def read(one: Any) -> Prompt:
            prompt = self.inputs.prompts.read(one, tokenizing)
            self.inputs.prompts.check_context(len(prompt.token_ids))
            return replace(prompt, cache_salt=cache_salt)

        prompts = map_indexed(read, given)
        return self.prompts_job(prompts, params)

    def prompts_job(self, prompts: list[Prompt], params: SamplingParams, line_limits: LineLimits | None = None) -> Job:
        settings = self.inputs.settings(self._within_limits(prompts, params))
        generations = (self.inputs.generation(prompt, settings, line_limits=line_limits) for prompt in prompts)
        first = next(generations)
        self._check_settings(first, len(prompts))  # before the other prompts make their copies
        return Job([first, *generations])

    def with_overrides(self, params: SamplingParams, body: "GenerationBody") -> SamplingParams:
        """The generation config's defaults for what the request leaves out, and the option's ceiling."""
        tokenization = self.inputs.tokenization
        values = {name: value for name, value in tokenization.other_defaults.items() if not body.sets(name)}
        bounds = values.get("max_tokens", params.max_tokens), tokenization.max_tokens_ceiling
        if (limit := min((bound for bound in bounds if bound is not None), default=None)) is not None:
            values |= {"max_tokens": limit, "min_tokens": min(limit, values.get("min_tokens", params.min_tokens))}
        return replace(params, **values) if values else params

    async def finish(self, job: Job) -> None:
        with self.llm.submit(job) as submission:
            while not submission.finished:
                async for progress in submission.progress():
                    check_progress(progress)

    def metrics(self) -> list[Metric]:
        """Under the name that this model is served by."""
        named = {"model_name": self.model_names[0]}
        return [replace(metric, labels=metric.labels | named) for metric in self.llm.get_metrics()]

    def _within_limits(self, prompts: list[Prompt], params: SamplingParams) -> SamplingParams:
        """An output that has no max_tokens ends where its logprobs would pass their limit."""
        num_prompt_tokens = params.n * sum(len(prompt.token_ids) for prompt in prompts)
        limits.at_most("prompt tokens over all its sequences", num_prompt_tokens, limits.MAX_PROMPT_TOKENS)
        num_copied = len(params.logit_bias or ()) + sum(map(len, params.bad_words or ()))
        num_listed = len(prompts) * (params.n * num_copied + len(params.allowed_token_ids or ()))
        limits.at_most(f"{limits.LISTED_TOKENS} over all its sequences", num_listed, limits.MAX_LISTED_TOKENS)
        of_prompts = num_prompt_tokens * self._num_entries("prompt_logprobs", params.prompt_logprobs)
        listed = params.logprob_token_ids
        num_entries = 1 + len(listed) if listed else self._num_entries("logprobs", params.logprobs)
        each_step = params.n * len(prompts) * num_entries
        if each_step and params.max_tokens is None:
            params = replace(
                params, max_tokens=max(1, params.min_tokens, (limits.MAX_LOGPROBS - of_prompts) // each_step)
            )
        total = of_prompts + each_step * min(params.max_tokens or 0, self.inputs.max_length)
        limits.at_most("logprobs in its reply (tokens times alternatives)", total, limits.MAX_LOGPROBS)
        return params

    def _num_entries(self, name: str, num_alternatives: int | None) -> int:
        """At one token. Both in the request and in the option, -1 is the whole vocabulary."""
        if num_alternatives is None:
            return 0
        if self.options.max_logprobs >= 0:
            _check.integer(name, num_alternatives, 0, self.options.max_logprobs)
        vocab_size = self.inputs.tokenization.vocab_size
        return 1 + num_alternatives if 0 <= num_alternatives < vocab_size else vocab_size

    def _check_settings(self, generation: Generation, num_prompts: int) -> None:
        first = generation.requests[0]
        each = len(first.grammar.text if first.grammar else "") + len(first.allowed_mask)
        total = each * num_prompts * len(generation.requests)
        limits.at_most("bytes of grammar and token mask over all its sequences", total, limits.MAX_COPIED_BYTES)
        self.inputs.tokenization.constraint(first)  # so that a bad grammar is refused before any event


def num_bytes_of(prompt: Any) -> int:
    if isinstance(prompt, dict):
        return sum(map(num_bytes_of, prompt.values()))
    return len(prompt.encode()) if isinstance(prompt, str) else 0
