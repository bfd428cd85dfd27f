"""The requests and results of embedding, classifying, scoring and rewarding."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

import numpy as np

from headrace.core.checks import Checker
from headrace.core.collector import collector_paused
from headrace.core.errors import RequestError
from headrace.core.indexed import map_indexed
from headrace.core.pooler_config import token_type
from headrace.core.pooling import (
    POOLING_TASKS,
    ClassificationOutput,
    EmbeddingOutput,
    PoolingOutput,
    PoolingParams,
    PoolingRequestOutput,
    RewardOutput,
    ScoringOutput,
)
from headrace.core.request import Pooling
from headrace.core.sampling_params import SamplingParams
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.outputs import Generation
from headrace.frontend.pooling_prompts import PoolingReader, Reading
from headrace.frontend.prompts import Prompt, PromptTooLong
from headrace.loading.sentence_layers import ACTIVATIONS, Vector, unit

Output = TypeVar("Output")
Other = TypeVar("Other")

_check = Checker(RequestError)

_NO_SAMPLING = SamplingParams()
_OWN_TASKS = {
    **dict.fromkeys(("classify", "classify_pooled", "yes_no"), "classify"),
    **dict.fromkeys(("reward", "step_reward", "token_classify"), "token_classify"),
}


class PoolingBatch(Generic[Output]):
    """Run `generations` to their end, and then ask for `results`. Each result is made from one group of them."""

    def __init__(self, groups: Sequence[Sequence[Generation]], finish: Callable[..., Output]) -> None:
        self._groups = groups
        self._finish = finish
        self.generations = list(dict.fromkeys(generation for group in groups for generation in group))

    def converted(self, convert: Callable[[Output], Other]) -> "PoolingBatch[Other]":
        return PoolingBatch(self._groups, lambda *rows: convert(self._finish(*rows)))

    @collector_paused()
    def results(self) -> list[PoolingRequestOutput[Output]]:
        return [
            PoolingRequestOutput(
                group[-1].result.request_id,
                self._finish(*(np.frombuffer(one.pooled, np.float32).astype(np.float64) for one in group)),
                [token for one in group for token in one.result.prompt_token_ids],
                sum(one.result.num_cached_tokens for one in group),
            )
            for group in self._groups
        ]


class Pooler:
    def __init__(
        self, inputs: InputProcessor, params: object, tokenization_kwargs: object = None, *, cache_salt: str = ""
    ) -> None:
        if not isinstance(params, PoolingParams | None):
            _check.refuse("pooling_params", params, "a headrace.PoolingParams")
        self._inputs = inputs
        self._cache_salt = cache_salt
        self._model = inputs.model
        self._task = self._model.task
        self._config = config = self._model.pooler_config
        given = params or PoolingParams()
        self._params = replace(
            given,
            dimensions=given.dimensions or config.dimensions,
            normalize=given.use_activation if given.normalize is None else given.normalize,
            use_activation=config.use_activation if given.use_activation is None else given.use_activation,
        )
        limit = self._params.truncate_prompt_tokens or config.truncate_prompt_tokens
        self._tokenize_params = TokenizeParams.of(tokenization_kwargs, limit)
        self._row_width = self._model.output_width
        self._width = self._task.pooled_width(self._row_width)
        self._reader = PoolingReader(inputs, self._tokenize_params, self._prefix(self._params.prompt_name))

    @property
    def labels(self) -> list[str]:
        names, tokens = self._model.fields.section("id2label"), self._task.label_tokens
        spelled = [one if isinstance(one, str) else self._inputs.tokenizer.decode(one) for one in tokens]
        return spelled or [str(names.get(str(i), f"LABEL_{i}")) for i in range(self._width)]

    def embed(self, prompts: Sequence[Any]) -> PoolingBatch[EmbeddingOutput]:
        self._task.require("embed")
        return PoolingBatch(self._start(prompts), lambda row: EmbeddingOutput(_floats(self._embedding(row))))

    def classify(self, prompts: Sequence[Any]) -> PoolingBatch[ClassificationOutput]:
        self._task.require("classify")
        return PoolingBatch(self._start(prompts), lambda row: ClassificationOutput(_floats(self._probs(row))))

    def reward(self, prompts: Sequence[Any]) -> PoolingBatch[RewardOutput]:
        """A raw score for each token, or for a process reward model the probabilities at each step's marker."""
        self._task.require("reward")
        return self._classify_tokens(prompts).converted(lambda output: RewardOutput(output.data))

    def encode(self, prompts: Sequence[Any], task: str | None = None) -> PoolingBatch[PoolingOutput]:
        """Any task's result as an array. Without a task, the parameters' or else the model's own."""
        own = _OWN_TASKS.get(self._task.head, "token_embed" if token_type(self._config) else "embed")
        if task and self._params.task not in (None, task):
            _check.refuse("pooling_task", task, f"that of pooling_params, {self._params.task!r}")
        match _check.choice("pooling_task", task or self._params.task or self._config.task or own, POOLING_TASKS):
            case "embed":
                return self.embed(prompts).converted(lambda output: _array(output.embedding))
            case "classify":
                return self.classify(prompts).converted(lambda output: _array(output.probs))
            case "token_classify":
                self._task.require("classify tokens" if self._task.head == "token_classify" else "reward")
                return self._classify_tokens(prompts)
        self._task.require("embed")
        groups = self._start(prompts, every_row=True)
        return PoolingBatch(groups, lambda rows: _array(list(map(self._shortened, rows.reshape(-1, self._row_width)))))

    def score(
        self,
        queries: Any,
        documents: Any,
        instruction: str | None = None,
        *,
        max_tokens_per_query: int = 0,
        max_tokens_per_doc: int = 0,
    ) -> PoolingBatch[ScoringOutput]:
        """One query against each document, or each against its own."""
        self._task.require("score")
        queries = [self._reader.shortened(text, max_tokens_per_query) for text in _texts("the queries", queries)]
        documents = [self._reader.shortened(text, max_tokens_per_doc) for text in _texts("the documents", documents)]
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Give one query, or one for each."
            )
        repeats = len(documents) // len(queries)
        if self._task.head == "embed":
            if instruction:  # each embedder has its own wording for one, which its files do not give
                _check.refuse("instruction", instruction, "left out for an embedder, and written into the query")
            return PoolingBatch(self._start_apart(queries, documents, repeats), self._similarity)
        if self._width > 2:
            raise RequestError(f"This model cannot score, since it has {self._width} labels: it can classify.")
        self._check_dimensions(self._width)
        with self._offering_truncation(), collector_paused():
            readings = self._reader.read_pairs(list(zip(queries * repeats, documents, strict=True)), instruction)
            groups = map_indexed(lambda reading: [self._generation(reading)], readings, "Document")
        return PoolingBatch(groups, self._score)

    def _prefix(self, prompt_name: str | None) -> str:
        prompts = self._task.files.prompts
        if prompt_name is None:
            return self._task.files.default_prompt
        if not prompts:
            _check.refuse("prompt_name", prompt_name, "left out, since this model's files name no prompts")
        return prompts[_check.choice("prompt_name", prompt_name, prompts)]

    def _classify_tokens(self, prompts: Sequence[Any]) -> PoolingBatch[PoolingOutput]:
        def finish(values: Vector) -> PoolingOutput:
            rows = values.reshape(-1, self._row_width)
            return _array(rows if self._task.head == "reward" else list(map(self._activated, rows)))

        return PoolingBatch(self._start(prompts, every_row=True), finish)

    def _start(self, prompts: Sequence[Any], *, every_row: bool = False) -> list[list[Generation]]:
        self._check_dimensions(self._row_width if every_row else self._width)
        with self._offering_truncation(), collector_paused():
            return map_indexed(lambda reading: [self._generation(reading, every_row)], self._reader.read(prompts))

    def _start_apart(self, queries: list[str], documents: list[str], repeats: int) -> list[tuple[Generation, ...]]:
        """An embedder reads each text once, however many pairs it is in. `prompt_name` is for the queries."""
        self._check_dimensions(self._width)
        started: dict[object, Generation] = {}

        def start(reading: Reading) -> Generation:
            if (key := (reading.num_unpooled, reading.prompt.media, *reading.prompt.token_ids)) not in started:
                started[key] = self._generation(reading)
            return started[key]

        plain_reader = PoolingReader(self._inputs, self._tokenize_params, self._prefix(None))
        with self._offering_truncation():
            firsts = map_indexed(start, self._reader.read(queries, "Query"), "Query")
            seconds = map_indexed(start, plain_reader.read(documents, "Document"), "Document")
        return list(zip(firsts * repeats, seconds, strict=True))

    @contextlib.contextmanager
    def _offering_truncation(self) -> Iterator[None]:
        try:
            yield
        except PromptTooLong as error:
            remedy = "To have it cut, set truncate_prompt_tokens=-1 in the request or in pooler_config."
            if (limit := self._tokenize_params.truncate_prompt_tokens) and limit > 0:
                remedy = f"truncate_prompt_tokens is {limit}, which keeps more than fits. Set it to -1, or lower it."
            error.args = (f"{error} {remedy}",)
            raise

    def _check_dimensions(self, width: int) -> None:
        if self._params.dimensions is not None:
            if self._task.head != "embed":
                _check.refuse("dimensions", self._params.dimensions, "left out, since this model does not embed")
            _check.integer("dimensions", self._params.dimensions, 1, width)

    def _generation(self, reading: Reading, every_row: bool = False) -> Generation:
        prompt = replace(reading.prompt, cache_salt=self._cache_salt) if self._cache_salt else reading.prompt
        if every_row:
            own_type = "STEP" if self._task.head == "step_reward" else "ALL"
            positions = self._steps(prompt.token_ids) if (token_type(self._config) or own_type) == "STEP" else ()
        else:
            positions = self._pooled_positions(prompt, reading.num_unpooled)
        pooling = Pooling(positions, () if every_row else self._task.modes, reading.pair_start)
        request = self._inputs.request(prompt, pooling=pooling)
        if request.num_virtual_tokens and self._task.head == "classify" and self._model.family.is_encoder:
            request = replace(request, pooling=pooling)  # in PEFT, the head reads the first of the virtual tokens
        return Generation([request], prompt.text, _NO_SAMPLING, None)

    def _pooled_positions(self, prompt: Prompt, num_unpooled: int) -> tuple[int, ...]:
        """Empty for all of them. A decoder's classifier is linear, so pooling after it is pooling before it."""
        tokens, head, modes = prompt.token_ids, self._task.head, self._task.modes
        last = len(tokens) - 1
        first = max(0, min(num_unpooled, last))
        if modes == ("cls",):
            return (first,)
        if modes != ("lasttoken",):
            return tuple(range(first, len(tokens))) if first else ()
        if head == "step_reward":
            return self._steps(tokens)[-1:]
        skips_padding = head in ("classify", "reward") and prompt.has_token_ids
        while skips_padding and last > 0 and tokens[last] == self._model.fields.get("pad_token_id"):
            last -= 1
        return (last,)

    def _steps(self, tokens: list[int]) -> tuple[int, ...]:
        """The positions of the marker that ends each step of an argument."""
        marker, spelled = self._config.step_tag_id, self._model.family.step_marker
        marker = self._model.fields.get("step_tag_id") if marker is None else marker
        marker = self._inputs.tokenizer.convert_tokens_to_ids(spelled) if marker is None else marker
        if marker is None:
            raise RequestError(f"The tokenizer lacks {spelled}, which ends a step. Set step_tag_id in pooler_config.")
        steps = tuple(index for index, token in enumerate(tokens) if token == marker)
        if tokens and not steps:
            raise RequestError(f"The prompt has no step to judge. End each step with {spelled}, token {marker}.")
        return steps

    def _through_layers(self, row: Vector) -> Vector:
        for layer in self._task.files.layers:
            row = layer(row)
        return row

    def _embedding(self, row: Vector) -> Vector:
        """As in sentence-transformers, what a model's own `truncate_dim` keeps is not normalised again."""
        row = self._shortened(self._through_layers(row))
        return row if self._params.dimensions else row[: self._task.files.dimensions]

    def _shortened(self, row: Vector) -> Vector:
        row = row[: self._params.dimensions]
        normalize = self._task.normalize if self._params.normalize is None else self._params.normalize
        return unit(row) if normalize else row

    def _similarity(self, query: Vector, document: Vector) -> ScoringOutput:
        a, b = self._embedding(query), self._embedding(document)
        match self._task.files.similarity:
            case "cosine":
                score = math.fsum(unit(a) * unit(b))
            case "dot":
                score = math.fsum(a * b)
            case "euclidean":
                score = -math.sqrt(math.fsum((a - b) ** 2))
            case _:
                score = -math.fsum(abs(a - b))
        return ScoringOutput(float(np.float32(score)))

    def _score(self, row: Vector) -> ScoringOutput:
        """Where there are logits for no and yes, their difference is what a sigmoid makes the probability of yes."""
        is_softmax = self._activation(len(row)) == "Softmax"
        if self._task.head == "yes_no" and len(row) == 2 and not is_softmax:
            row = row[1:] - row[0]
        return ScoringOutput(_floats(self._probs(row))[-1])

    def _probs(self, row: Vector) -> Vector:
        return self._activated(self._through_layers(row))

    def _activated(self, row: Vector) -> Vector:
        row = (row - (self._config.logit_mean or 0.0)) / (self._config.logit_sigma or 1.0)
        return ACTIVATIONS[self._activation(len(row))](row)

    def _activation(self, num_labels: int) -> str:
        """A request that asks for an activation gets probabilities, even from a model that has none by default."""
        problem, wanted = self._model.fields.get("problem_type"), self._params.use_activation
        own = self._task.activation or ("Identity" if problem == "regression" else None)
        if wanted is False:
            return "Identity"
        if own and not (wanted and own == "Identity"):
            return own
        return "Sigmoid" if num_labels == 1 or problem == "multi_label_classification" else "Softmax"


def _array(values: Any) -> PoolingOutput:
    return PoolingOutput(np.asarray(values, np.float32))


def _floats(row: Vector) -> list[float]:
    return cast(list[float], row.astype(np.float32).tolist())


def _texts(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(texts, list | tuple) or not texts:
        _check.refuse(name, given, "a string or a list of strings")
    return [_check.text(f"each of {name}", text) for text in texts]
