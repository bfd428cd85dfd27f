"""A model behind any API: it makes jobs of checked requests, and runs them."""

import asyncio
import copy
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from headrace.core.checks import Checker, show
from headrace.core.errors import OptionError, RequestError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.request import Update
from headrace.core.sampling_params import SamplingParams
from headrace.engine.adapters import AdapterCatalog
from headrace.engine.frontend import Frontend, Prompt
from headrace.engine.generation import Generation
from headrace.engine.model import Model
from headrace.engine.text_side import load_text_side
from headrace.server import limits
from headrace.server.adapters import ServedAdapters
from headrace.server.engine_client import EngineClient
from headrace.server.errors import ApiError
from headrace.server.job import Job, Progress
from headrace.server.metrics import Metrics, SequenceClock
from headrace.server.options import ServiceOptions
from headrace.text.grammar import Grammars, structured_grammar
from headrace.text.reply_parser import ReplyParser
from headrace.text.tool_grammar import tool_grammar
from headrace.text.tools import Function, Toolbox, call_form_of

_check = Checker(RequestError)


@dataclass(kw_only=True)
class Conversation:
    """Messages and tools in the form of OpenAI's chat API, which templates expect."""

    messages: list[Any]
    tools: list[Any] = field(default_factory=list)
    tool_choice: str = "auto"  # or "none" or "required"
    allowed_tools: list[Any] | None = None  # the names that may be called, if not all
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Service:
    """Making a job takes time and may happen on any thread; running it belongs to the event loop."""

    def __init__(
        self,
        frontend: Frontend,
        engine: EngineClient,
        model_names: list[str],
        adapters: ServedAdapters,
        options: ServiceOptions,
    ) -> None:
        self.frontend = frontend
        self.engine = engine
        self.options = options
        self.model_names = model_names
        self.adapters = adapters
        self.fingerprint = f"fp_{engine.stats['fingerprint']}"
        self.metrics = Metrics(self.model_names[0], engine)
        self._warnings: set[str] = set()

    @classmethod
    @asynccontextmanager
    async def open(cls, engine_options: EngineOptions, options: ServiceOptions) -> AsyncIterator["Service"]:
        model = Model(engine_options)
        text_side = load_text_side(model)
        names, root = options.served_model_name or [engine_options.model], getattr(options, "lora_root", None)
        if (options.adapter_paths or root) and not engine_options.enable_lora:
            raise OptionError("--lora-modules and --lora-root need --enable-lora. Add it.")
        adapters = ServedAdapters(AdapterCatalog(model), names, root)
        for name, path in options.adapter_paths:
            adapters.load(name, path)
        engine = EngineClient(engine_options)
        try:
            await engine.wait_until_loaded()
            sizes = {"max_model_len": model.max_model_len, "kv_cache_tokens": engine.stats["kv_cache_tokens"]}
            yield cls(Frontend(text_side, seed=engine_options.seed, **sizes), engine, names, adapters, options)
        finally:
            engine.close()

    def for_model(self, asked: str | None) -> "Service":
        """If that is an adapter, a service whose only model it is."""
        if (adapter := self.adapters.by_name.get(asked or "")) is None:
            self.model_name(asked)
            return self
        service = copy.copy(self)
        service.frontend, service.model_names = self.frontend.adapted(adapter), [adapter.ref.name]
        return service

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.model_names:
            message = (
                f"The model {show(asked)} is not served here. Use {self.model_names[0]!r} or another in /v1/models."
            )
            raise ApiError(404, message, param="model", code="model_not_found")
        return asked or self.model_names[0]

    def chat_prompt(self, conversation: Conversation) -> Prompt:
        limits.at_most("messages", len(conversation.messages), limits.MAX_MESSAGES)
        limits.at_most("tools", len(conversation.tools), limits.MAX_TOOLS)
        return self.frontend.chat_prompt(
            conversation.messages,
            tools=conversation.tools,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            chat_template_kwargs={**self.options.template_defaults, **conversation.template_variables},
        )

    def chat_job(self, conversation: Conversation, params: SamplingParams, cache_salt: str = "") -> Job:
        self.frontend.text_side.model.task.require("generate")
        toolbox = self._toolbox(conversation)
        prompt = self.chat_prompt(conversation)
        self._check_limits([prompt], params)
        grammars = _tool_grammars(toolbox, params) if toolbox else None
        generation = self.frontend.start(prompt, params, tool_grammar=grammars, cache_salt=cache_salt)
        self._check_settings(generation, 1)
        return Job([generation], lambda: ReplyParser(prompt.thinking, toolbox))

    def text_job(self, prompts: list[Prompt], params: SamplingParams, cache_salt: str = "") -> Job:
        self._check_limits(prompts, params)
        generations = (self.frontend.start(prompt, params, cache_salt=cache_salt) for prompt in prompts)
        first = next(generations)
        self._check_settings(first, len(prompts))  # before the other prompts make their copies
        return Job([first, *generations])

    def start(self, job: Job) -> "Run":
        return Run(job, self.engine, self.metrics)

    def _check_limits(self, prompts: list[Prompt], params: SamplingParams) -> None:
        _check.integer("n", params.n, 1, limits.MAX_N)
        limits.at_most("sequences (prompts times n)", len(prompts) * params.n, limits.MAX_SEQUENCES)
        limits.at_most("stop strings", len(params.stop or ()), limits.MAX_STOPS)
        limits.at_most("stop token ids", len(params.stop_token_ids or ()), limits.MAX_STOPS)
        limits.at_most("characters in a stop string", max(map(len, params.stop or [""])), limits.MAX_STOP_CHARACTERS)
        for name in ("logprobs", "prompt_logprobs"):
            _check.integer(name, getattr(params, name) or 0, 0, self.options.max_logprobs)
        if params.prompt_logprobs is not None:
            entries = (1 + params.prompt_logprobs) * params.n * sum(len(prompt.token_ids) for prompt in prompts)
            limits.at_most("prompt logprobs", entries, limits.MAX_PROMPT_LOGPROBS)

    def _check_settings(self, generation: Generation, num_prompts: int) -> None:
        first = generation.requests[0]
        each = len(first.grammar.text if first.grammar else "") + 16 * len(first.sampling.logit_bias)
        total = each * num_prompts * len(generation.requests)
        limits.at_most("bytes of grammar and logit_bias over all its sequences", total, limits.MAX_COPIED_BYTES)
        self.frontend.text_side.constraint(first)  # so that a bad grammar is refused before any event

    def _toolbox(self, conversation: Conversation) -> Toolbox | None:
        functions = {function.name: function for function in map(_function, conversation.tools)}
        if conversation.allowed_tools is not None:
            for name in conversation.allowed_tools:
                if not isinstance(name, str) or name not in functions:
                    raise RequestError(f"tool_choice names {show(name)}, which is not among the tools. Add it to them.")
            functions = {name: functions[name] for name in conversation.allowed_tools}
        required = conversation.tool_choice == "required"
        if required and not functions:
            raise RequestError("tool_choice requires a call, but there are no tools. Add some, or leave it out.")
        if not functions or conversation.tool_choice == "none":
            return None
        template = self.frontend.tokenizer.template_for(tools=True) or ""
        if "tools" not in template and "tools" not in self._warnings:
            self._warnings.add("tools")
            logger.warning("The chat template does not show tools to the model, so it calls them only when forced to.")
        return Toolbox(functions, call_form_of(template), required, conversation.parallel_tool_calls)


def _function(tool: Any) -> Function:
    match tool:
        case {"function": {"name": str(name)} as function} if name and tool.get("type", "function") == "function":
            if not name.isprintable() or "<" in name or ">" in name:
                _check.refuse("a function's name", name, "printable, and without angle brackets")
            if not isinstance(parameters := function.get("parameters") or {}, dict):
                _check.refuse(f"the parameters of {show(name)}", parameters, "a JSON schema")
            return Function(name, parameters, function.get("strict") is True)
    _check.refuse("a tool", tool, "a function with a name")


def _tool_grammars(toolbox: Toolbox, params: SamplingParams) -> Grammars | None:
    structured = params.structured_outputs
    if toolbox.required:
        return tool_grammar(toolbox)
    if structured is None:
        return tool_grammar(toolbox) if any(function.strict for function in toolbox.functions.values()) else None
    is_json = structured.json is not None or structured.json_object
    return tool_grammar(toolbox, structured_grammar(structured)) if is_json else None


class Run:
    """A job in the engine. Leaving its `with` block cancels whatever has not finished."""

    def __init__(self, job: Job, engine: EngineClient, metrics: Metrics) -> None:
        self._job = job
        self._engine = engine
        self._inbox: asyncio.Queue[Update | ApiError | None] = asyncio.Queue()
        requests = [request for generation in job.generations for request in generation.requests]
        self._clocks = {request.id: SequenceClock(metrics, request, job.arrived) for request in requests}
        engine.add(requests, self._inbox.put_nowait)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._engine.cancel(list(self._clocks))
        for clock in self._clocks.values():
            clock.stop("error" if kind is ApiError else "abort")
        self._clocks.clear()

    @property
    def finished(self) -> bool:
        return not self._clocks

    def nudge(self) -> None:
        """Makes `progress` return, with nothing if nothing has happened."""
        if self._inbox.empty():
            self._inbox.put_nowait(None)

    async def progress(self) -> AsyncIterator[Progress]:
        """Waits for an update, and yields all that have come."""
        update = await self._inbox.get()
        while True:
            if isinstance(update, ApiError):
                raise update
            if update and (step := self._job.apply(update)):
                self._clocks[update.request_id].tick(update)
                if step.delta.finish_reason:
                    self._clocks.pop(update.request_id).stop(step.delta.finish_reason)
                    self._engine.cancel([update.request_id])  # it does not know of stop strings
                yield step
            if self._inbox.empty() or self.finished:
                return
            update = self._inbox.get_nowait()

    async def finish(self) -> None:
        while not self.finished:
            async for _ in self.progress():
                pass
