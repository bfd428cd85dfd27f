"""The Python interface."""

import numbers
import os
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from headrace.core.checks import Checker
from headrace.core.errors import GenerationError, RequestError
from headrace.core.lora_request import LoRARequest
from headrace.core.outputs import CompletionOutput, RequestOutput
from headrace.core.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingParams,
    PoolingRequestOutput,
    RewardOutput,
    ScoringOutput,
)
from headrace.core.progress import progress_bar
from headrace.core.sampling_params import SamplingParams
from headrace.engine.build import load_engine
from headrace.engine.local_client import Driver
from headrace.frontend.inputs import Frontend, Prompt
from headrace.frontend.outputs import Generation
from headrace.frontend.pooling import Output, Pooler, PoolingBatch
from headrace.loading.from_transformers import describe
from headrace.loading.tokenization import TextSide, load_text_side
from headrace.text.tokenizer import Tokenizer, is_batch

PromptInput = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None

_check = Checker(RequestError)


class LLM:
    """A loaded model. Its methods may be called from several threads, whose requests are then batched together.

    `model` is a hub name, a folder or a transformers model. The keywords are the engine options of docs/options.md.
    """

    def __init__(self, model: str | os.PathLike[str] | Any, **options: Any) -> None:
        text_sides: list[TextSide] = []
        with describe(model, options) as described:
            engine = load_engine(described, meanwhile=lambda: text_sides.append(load_text_side(described)))
        (text_side,) = text_sides
        self._driver = Driver(engine, text_side.constraint)
        self._frontend = Frontend(
            text_side,
            max_model_len=described.max_model_len,
            kv_cache_tokens=engine.stats()["kv_cache_tokens"],
            seed=described.options.seed,
        )

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. All prompts are checked before any runs."""
        return self._run(self._frontend.prompt, _as_list(prompts), sampling_params, use_tqdm, lora_request)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the model's chat template."""
        self._frontend.text_side.model.task.require("generate")
        read = partial(
            self._frontend.chat_prompt,
            tools=tools,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._run(read, messages if is_batch(messages) else [messages], sampling_params, use_tqdm, lora_request)

    def stream(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Generator[CompletionOutput, None, None]:
        """Yields what each step adds to a completion. Closing or dropping the iterator cancels the request."""
        return self._deltas(_start(self._adapted(lora_request), self._frontend.prompt(prompt), sampling_params))

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **template_options: Any,
    ) -> Generator[CompletionOutput, None, None]:
        """`stream` for a conversation. It takes the template keywords of `chat`."""
        prompt = self._frontend.chat_prompt(messages, **template_options)
        return self._deltas(_start(self._adapted(lora_request), prompt, sampling_params))

    def embed(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Each result has `outputs.embedding`."""
        return self._pool_each(Pooler.embed, prompts, pooling_params, lora_request, use_tqdm)

    def classify(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Each result has `outputs.probs`, one for each label."""
        return self._pool_each(Pooler.classify, prompts, pooling_params, lora_request, use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        instruction: str | None = None,
        pooling_params: PoolingParams | None = None,
        lora_request: LoRARequest | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """`outputs.score` for one query and each document, or for each pair. `instruction` is Qwen3-Reranker's."""
        pooler = Pooler(self._adapted(lora_request), pooling_params)
        return self._pool([pooler.score(queries, documents, instruction)], use_tqdm)

    def reward(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[RewardOutput]]:
        """Each result has `outputs.data`, with a row for each token, or for each step of a process reward model."""
        return self._pool_each(Pooler.reward, prompts, pooling_params, lora_request, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._frontend.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values that this model's generation config sets."""
        return SamplingParams(**self._frontend.text_side.sampling_defaults)

    def reset_prefix_cache(self) -> None:
        self._driver.run(lambda engine: engine.scheduler.forget_prefixes())

    def stats(self) -> dict[str, Any]:
        """What the engine chose, and what it has counted since it started."""
        return self._driver.run(lambda engine: engine.stats())

    def close(self) -> None:
        """Frees the weights, cache and threads now, as dropping the last reference would."""
        self._driver.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _adapted(self, request: LoRARequest | None) -> Frontend:
        if request is None:
            return self._frontend
        if not isinstance(request, LoRARequest):
            _check.refuse("lora_request", request, "a headrace.LoRARequest")
        return self._frontend.adapted(self._frontend.adapters.open(request.lora_name, os.fspath(request.lora_path)))

    def _frontends(self, adapters: Adapters, count: int) -> list[Frontend]:
        each = _for_each("lora_requests", adapters, count)
        distinct = {id(one): self._adapted(one) for one in {id(one): one for one in each}.values()}
        return [distinct[id(one)] for one in each]

    def _deltas(self, generation: Generation) -> Generator[CompletionOutput, None, None]:
        with closing(self._driver.events([generation])) as events:
            for _, delta in events:
                if generation.error:
                    raise GenerationError(generation.error, [generation.result])
                yield delta

    def _run(
        self,
        read: Callable[[Any], Prompt],
        prompts: Sequence[Any],
        params: Params,
        show_progress: bool,
        adapters: Adapters,
    ) -> list[RequestOutput]:
        each, generations = _for_each("sampling_params", params, len(prompts)), []
        for index, frontend in enumerate(self._frontends(adapters, len(prompts))):
            try:
                generations.append(_start(frontend, read(prompts[index]), each[index]))
            except RequestError as error:
                raise RequestError(f"Prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
        return self._finish(generations, "Generating", show_progress)

    def _pool_each(
        self,
        ability: Callable[[Pooler, Sequence[Any]], PoolingBatch[Output]],
        prompts: Any,
        params: PoolingParams | None,
        adapters: Adapters,
        show_progress: bool,
    ) -> list[PoolingRequestOutput[Output]]:
        listed = _as_list(prompts)
        pairs = zip(self._frontends(adapters, len(listed)), listed, strict=True)
        return self._pool([ability(Pooler(frontend, params), [prompt]) for frontend, prompt in pairs], show_progress)

    def _pool(self, batches: list[PoolingBatch[Output]], show_progress: bool) -> list[PoolingRequestOutput[Output]]:
        self._finish([generation for batch in batches for generation in batch.generations], "Reading", show_progress)
        return [result for batch in batches for result in batch.results()]

    def _finish(self, generations: list[Generation], activity: str, show_progress: bool) -> list[RequestOutput]:
        total = sum(len(generation.requests) for generation in generations)
        started, num_tokens = time.perf_counter(), 0
        bar = progress_bar(activity, total, enabled=bool(show_progress and total))
        with bar as advance, closing(self._driver.events(generations)) as events:
            for generation, delta in events:
                num_tokens += len(generation.result.prompt_token_ids if generation.pooled else delta.token_ids)
                if delta.finished() or num_tokens % 16 == 0:
                    advance(delta.finished(), f"{num_tokens / (time.perf_counter() - started):.0f} tokens/s")
        results = [generation.result for generation in generations]
        for index, generation in enumerate(generations):
            if generation.error:
                raise GenerationError(f"Prompt {index} failed. {generation.error}", results)
        return results


def _start(frontend: Frontend, prompt: Prompt, params: SamplingParams | None) -> Generation:
    return frontend.start(prompt, SamplingParams() if params is None else params)


def _for_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"There are {count} prompts but {len(given)} {name}. Give one, or one for each.")
    return given


def _as_list(prompts: Any) -> list[Any]:
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    is_list = isinstance(prompts, Sequence) and not isinstance(prompts, str | bytes)
    return list(prompts) if is_list and not (prompts and isinstance(prompts[0], numbers.Integral)) else [prompts]
