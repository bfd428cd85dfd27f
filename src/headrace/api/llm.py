"""vLLM's `LLM`: the blocking interface, to an engine in this process."""

import numbers
import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.api.local_engine import LocalEngine
from headrace.api.stream import Stream
from headrace.api.training import TrainingMethods
from headrace.core.checks import Checker
from headrace.core.errors import GenerationError, RequestError
from headrace.core.indexed import map_indexed
from headrace.core.lora_request import LoRARequest
from headrace.core.metrics import Metric
from headrace.core.outputs import CompletionOutput, RequestOutput
from headrace.core.pooling import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingOutput,
    PoolingParams,
    PoolingRequestOutput,
    RewardOutput,
    ScoringOutput,
)
from headrace.core.progress import progress_bar
from headrace.core.prompts import PromptType
from headrace.core.sampling_params import SamplingParams
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.inputs import InputProcessor, tokenize_params
from headrace.frontend.labels import Labeler, is_conversation, label_variables
from headrace.frontend.outputs import Generation
from headrace.frontend.pooling import Output, Pooler, PoolingBatch
from headrace.frontend.prompts import Prompt, PromptReader
from headrace.text.tokenizer import Tokenizer, is_batch

if TYPE_CHECKING:  # few programs use these, and all would wait for their import
    from headrace.api.engine_args import EngineArgs
    from headrace.core.beam_search import BeamSearchOutput, BeamSearchParams
    from headrace.core.transcript import Transcript, TranscriptionParams

T = TypeVar("T")
Prompts = PromptType | Sequence[PromptType]
Conversation = Sequence[Mapping[str, Any]]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None
PoolingParamsInput = PoolingParams | Sequence[PoolingParams] | None
Keywords = Mapping[str, Any] | None
Reading = Callable[[PromptReader, Any, TokenizeParams], Prompt]

_check = Checker(RequestError)


class LLM(TrainingMethods):
    """A loaded model. Its methods may be called from several threads, whose requests are then batched together.

    `model` is a hub name, a folder or a transformers model. The keywords are the engine options of docs/options.md.
    """

    def __init__(self, model: str | os.PathLike[str] | Any, **options: Any) -> None:
        self._engine = LocalEngine(model, options)
        self._inputs = self._engine.inputs

    @classmethod
    def from_engine_args(cls, engine_args: "EngineArgs") -> "LLM":
        from headrace.api.engine_args import keywords_of

        return cls(**keywords_of(engine_args))

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Keywords = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. All prompts are checked before any runs."""
        listed = _as_list(prompts)
        generations = self._generations(
            PromptReader.read, listed, sampling_params, lora_request, tokenization_kwargs, priority
        )
        return self._finish(generations, "Generating", use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Keywords = None,
        tokenization_kwargs: Keywords = None,
        mm_processor_kwargs: Keywords = None,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or a list of them, through the model's chat template."""
        read = partial(
            PromptReader.read_chat,
            tools=tools,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        listed = messages if is_batch(messages) else [messages]
        generations = self._generations(read, listed, sampling_params, lora_request, tokenization_kwargs, priority)
        return self._finish(generations, "Generating", use_tqdm)

    def stream(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> Generator[CompletionOutput, None, None]:
        """Yields what each step adds to a completion. Dropping the iterator, or `close` on any thread, cancels it."""
        (generation,) = self._generations(
            PromptReader.read, [prompt], [sampling_params], [lora_request], None, [priority]
        )
        return Stream(self._engine, generation)

    def stream_chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **template_options: Any,
    ) -> Generator[CompletionOutput, None, None]:
        """`stream` for a conversation. It takes the template keywords of `chat`."""
        read = partial(PromptReader.read_chat, **template_options)
        (generation,) = self._generations(read, [messages], [sampling_params], [lora_request], None, [priority])
        return Stream(self._engine, generation)

    def beam_search(
        self,
        prompts: Prompts,
        params: "BeamSearchParams",
        lora_request: Adapters = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list["BeamSearchOutput"]:
        """The best `beam_width` sequences for each prompt. At most `concurrency_limit` prompts are searched at once."""
        from headrace.api.beam_search import BeamSearch
        from headrace.core.beam_search import BeamSearchParams

        if not isinstance(params, BeamSearchParams):
            _check.refuse("params", params, "a headrace.BeamSearchParams")
        if concurrency_limit is None:  # the beams of further prompts would only push these out of the cache
            concurrency_limit = max(1, self._inputs.model.options.max_num_seqs // params.beam_width)
        _check.integer("concurrency_limit", concurrency_limit, 1)
        listed = _as_list(prompts)
        adapted = self._adapted(lora_request, len(listed))
        searches = map_indexed(
            lambda i: BeamSearch(adapted[i], adapted[i].prompts.read(listed[i]), params), range(len(listed))
        )
        with (
            self._engine.controls.same_weights(),
            progress_bar("Searching", len(searches), enabled=bool(use_tqdm and searches)) as advance,
        ):
            for first in range(0, len(searches), concurrency_limit):
                group = searches[first : first + concurrency_limit]
                while steps := [(search, step) for search in group if (step := search.generations())]:
                    self._finish([generation for _, step in steps for generation in step], "", False)
                    for search, step in steps:
                        search.advance(step)
                advance(len(group))
        return [search.result() for search in searches]

    def transcribe(
        self, audio: Any, params: "TranscriptionParams | None" = None, *, use_tqdm: bool = True
    ) -> list["Transcript"]:
        """One transcript for each sound, which is a path, a file's bytes or (samples, rate), of any length."""
        from headrace.api.transcribing import transcribe

        return transcribe(self._engine, audio, params, show_progress=bool(use_tqdm))

    def encode(
        self,
        prompts: Prompts,
        pooling_params: PoolingParamsInput = None,
        *,
        pooling_task: str | None = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Keywords = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Each result has the array `outputs.data`, for that task or else the model's own."""
        keywords = _with_limit(tokenization_kwargs, truncate_prompt_tokens)
        encode = partial(Pooler.encode, task=pooling_task)
        return self._pool_each(encode, prompts, pooling_params, lora_request, keywords, use_tqdm)

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParamsInput = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Keywords = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Each result has `outputs.embedding`."""
        keywords = _with_limit(tokenization_kwargs, truncate_prompt_tokens)
        return self._pool_each(Pooler.embed, prompts, pooling_params, lora_request, keywords, use_tqdm)

    def classify(
        self,
        prompts: Prompts | Conversation | Sequence[Conversation],
        *,
        labels: Sequence[str] | None = None,
        pooling_params: PoolingParamsInput = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Keywords = None,
        chat_template: str | None = None,
        chat_template_kwargs: Keywords = None,
        continue_final_message: bool = False,
        mm_processor_kwargs: Keywords = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Each result has `outputs.probs`, one for each of a classifier's own labels.

        A generating model needs `labels`, whose likelihoods it compares. It also takes conversations, as `chat` does.
        """
        keywords = _with_limit(tokenization_kwargs, truncate_prompt_tokens)
        listed: list[Any] = [prompts] if is_conversation(prompts) else _as_list(prompts)
        if labels is None:
            if self._inputs.model.task.head == "generate":
                raise RequestError("This model generates, so it can classify only with labels. Add a list of them.")
            if chat_template or chat_template_kwargs or continue_final_message or any(map(is_conversation, listed)):
                raise RequestError("Conversations are classified only with labels. Give this model texts.")
            return self._pool_each(Pooler.classify, listed, pooling_params, lora_request, keywords, use_tqdm)

        def new_labeler(inputs: InputProcessor, params: object) -> Labeler:
            read_chat = partial(
                inputs.prompts.read_chat,
                chat_template=chat_template,
                chat_template_kwargs=label_variables(chat_template_kwargs),
                mm_processor_kwargs=mm_processor_kwargs,
            )
            return Labeler(inputs, labels, read_chat, params, keywords, continues=continue_final_message)

        each = _for_each("pooling_params", pooling_params, len(listed))
        labeler_for = _once_each(lambda inputs: _once_each(partial(new_labeler, inputs)))
        adapted = self._adapted(lora_request, len(listed))
        labelers = [labeler_for(inputs)(params) for inputs, params in zip(adapted, each, strict=True)]
        generations = map_indexed(lambda index: labelers[index].generation(listed[index]), range(len(listed)))
        self._finish(generations, "Reading", use_tqdm)
        return [labeler.result(generation) for labeler, generation in zip(labelers, generations, strict=True)]

    def reward(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParamsInput = None,
        lora_request: Adapters = None,
        use_tqdm: bool = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Keywords = None,
    ) -> list[PoolingRequestOutput[RewardOutput]]:
        """Each result has `outputs.data`, with a row for each token, or for each step of a process reward model."""
        keywords = _with_limit(tokenization_kwargs, truncate_prompt_tokens)
        return self._pool_each(Pooler.reward, prompts, pooling_params, lora_request, keywords, use_tqdm)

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
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Keywords = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """`outputs.score` for one query and each document, or for each pair. `instruction` is for yes/no rerankers."""
        keywords = _with_limit(tokenization_kwargs, truncate_prompt_tokens)
        pooler = Pooler(self._inputs.for_lora_request(lora_request), pooling_params, keywords)
        return self._pool([pooler.score(queries, documents, instruction)], use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._inputs.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """With the values that this model's generation config and `override_generation_config` set."""
        defaults = self._inputs.tokenization.sampling_defaults | self._inputs.tokenization.other_defaults
        usual_limit = max(SamplingParams.max_tokens or 0, defaults.get("min_tokens", 0))
        return SamplingParams(**{"max_tokens": usual_limit, **defaults})

    def get_metrics(self) -> list[Metric]:
        """What a server shows at /metrics."""
        return self._engine.metrics()

    def reset_prefix_cache(self, *, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """It always succeeds. Running requests keep their blocks either way: computing them again changes nothing.

        With `reset_connector`, this model's entries in `prefix_cache_dir` are deleted too.
        """
        self._engine.call("reset_prefix_cache", reset_connector)
        return True

    def stats(self) -> dict[str, Any]:
        """What the engine chose, and what it has counted since it started."""
        return dict(self._engine.call("stats"))

    def close(self) -> None:
        """Frees the weights, cache and threads now, as dropping the last reference would."""
        self._engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _adapted(self, adapters: Adapters, count: int) -> list[InputProcessor]:
        return list(map(_once_each(self._inputs.for_lora_request), _for_each("lora_requests", adapters, count)))

    def _generations(
        self,
        read: Reading,
        prompts: Sequence[Any],
        params: object,
        adapters: Adapters,
        keywords: Keywords,
        priority: object,
    ) -> list[Generation]:
        self._inputs.model.task.require("generate")
        each, adapted = _for_each("sampling_params", params, len(prompts)), self._adapted(adapters, len(prompts))
        if isinstance(priority, Iterable) and not isinstance(priority, str):
            priority = list(priority)
        priorities = _for_each("priorities", priority, len(prompts))
        settings_of = _once_each(
            lambda one: self._inputs.settings(self.get_default_sampling_params() if one is None else one)
        )

        def generation(index: int) -> Generation:
            inputs, settings = adapted[index].with_priority(priorities[index]), settings_of(each[index])
            return inputs.generation(
                read(inputs.prompts, prompts[index], tokenize_params(settings, keywords)), settings
            )

        return map_indexed(generation, range(len(prompts)))

    def _pool_each(
        self,
        ability: Callable[[Pooler, Sequence[Any]], PoolingBatch[Output]],
        prompts: Prompts,
        params: PoolingParamsInput,
        adapters: Adapters,
        keywords: Keywords,
        show_progress: bool,
    ) -> list[PoolingRequestOutput[Output]]:
        listed = _as_list(prompts)
        if not isinstance(params, list | tuple) and not isinstance(adapters, list | tuple):
            pooler = Pooler(self._inputs.for_lora_request(adapters), params, keywords)  # which tokenises in batches
            return self._pool([ability(pooler, listed)], show_progress)
        each, adapted = _for_each("pooling_params", params, len(listed)), self._adapted(adapters, len(listed))
        batches = map_indexed(lambda i: ability(Pooler(adapted[i], each[i], keywords), [listed[i]]), range(len(listed)))
        return self._pool(batches, show_progress)

    def _pool(self, batches: list[PoolingBatch[Output]], show_progress: bool) -> list[PoolingRequestOutput[Output]]:
        self._finish([generation for batch in batches for generation in batch.generations], "Reading", show_progress)
        return [result for batch in batches for result in batch.results()]

    def _finish(self, generations: list[Generation], activity: str, show_progress: bool) -> list[RequestOutput]:
        submission = self._engine.submission(generations)
        total, started, num_tokens = len(submission.outputs.requests), time.perf_counter(), 0
        try:
            submission.begin()
            with progress_bar(activity, total, enabled=bool(show_progress and total)) as advance:
                while progress := self._engine.next_progress(submission):
                    generation, delta = progress.generation, progress.delta
                    is_reading = generation.pooled or generation.likelihoods
                    num_tokens += len(generation.result.prompt_token_ids if is_reading else delta.token_ids)
                    if delta.finished() or num_tokens % 16 == 0:
                        advance(delta.finished(), f"{num_tokens / (time.perf_counter() - started):.0f} tokens/s")
        finally:
            submission.cancel()
        results = [generation.result for generation in generations]
        for index, generation in enumerate(generations):
            if generation.error:
                raise GenerationError(f"Prompt {index} failed. {generation.error}", results)
        return results


def _once_each(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Caches by identity, so the caller must keep the arguments alive."""
    results: dict[int, T] = {}

    def cached(argument: Any) -> T:
        if id(argument) not in results:
            results[id(argument)] = function(argument)
        return results[id(argument)]

    return cached


def _with_limit(keywords: Keywords, truncate_prompt_tokens: int | None) -> Keywords:
    if truncate_prompt_tokens is None or not isinstance(keywords, Mapping | None):
        return keywords
    return {**(keywords or {}), "truncate_prompt_tokens": truncate_prompt_tokens}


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
