"""The requests and results of embedding, classifying, scoring and rewarding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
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
from headrace.frontend.prompts import Prompt

Output = TypeVar("Output")
Other = TypeVar("Other")
Vector = NDArray[np.float64]

_check = Checker(RequestError)


class PoolingBatch(Generic[Output]):
    """Run `generations` to their end, and then ask for `results`. Each result is made from one group of them."""

    def __init__(self, groups: Sequence[Sequence[Generation]], finish: Callable[..., Output]) -> None:
        self._groups = groups
        self._finish = finish
        self.generations = list(dict.fromkeys(generation for group in groups for generation in group))

    def converted(self, convert: Callable[[Output], Other]) -> "PoolingBatch[Other]":
        return PoolingBatch(self._groups, lambda *rows: convert(self._finish(*rows)))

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
        self._tokenize_params = TokenizeParams.of(tokenization_kwargs, self._params.truncate_prompt_tokens)
        self._width = self._model.output_width

    @property
    def labels(self) -> list[str]:
        names = self._model.fields.section("id2label")
        return list(self._task.label_tokens) or [str(names.get(str(i), f"LABEL_{i}")) for i in range(self._width)]

    def embed(self, prompts: Sequence[Any]) -> PoolingBatch[EmbeddingOutput]:
        self._task.require("embed")
        return PoolingBatch(
            [[self._start(one)] for one in prompts], lambda row: EmbeddingOutput(_floats(self._embedding(row)))
        )

    def classify(self, prompts: Sequence[Any]) -> PoolingBatch[ClassificationOutput]:
        self._task.require("classify")
        return PoolingBatch(
            [[self._start(one)] for one in prompts], lambda row: ClassificationOutput(_floats(self._probs(row)))
        )

    def reward(self, prompts: Sequence[Any]) -> PoolingBatch[RewardOutput]:
        """A raw score for each token, or for a process reward model the probabilities at each step's marker."""
        self._task.require("reward")

        def finish(values: Vector) -> RewardOutput:
            rows = values.reshape(-1, self._width)
            return RewardOutput(
                np.array(rows if self._task.head == "reward" else list(map(self._probs, rows)), np.float32)
            )

        return PoolingBatch([[self._start(one, every_row=True)] for one in prompts], finish)

    def encode(self, prompts: Sequence[Any], task: str | None = None) -> PoolingBatch[PoolingOutput]:
        """Any task's result as an array. Without a task, the parameters' or else the model's own."""
        head = self._task.head
        own = "token_classify" if "reward" in head else "classify" if head in ("classify", "yes_no") else "embed"
        if token_type(self._config) and head == "embed":
            own = "token_embed"
        if task and self._params.task not in (None, task):
            _check.refuse("pooling_task", task, f"that of pooling_params, {self._params.task!r}")
        match _check.choice("pooling_task", task or self._params.task or self._config.task or own, POOLING_TASKS):
            case "embed":
                return self.embed(prompts).converted(lambda output: _array(output.embedding))
            case "classify":
                return self.classify(prompts).converted(lambda output: _array(output.probs))
            case "token_classify":
                return self.reward(prompts).converted(lambda output: _array(output.data))
        self._task.require("embed")
        groups = [[self._start(prompt, every_row=True)] for prompt in prompts]
        return PoolingBatch(groups, lambda rows: _array(list(map(self._embedding, rows.reshape(-1, self._width)))))

    def score(self, queries: Any, documents: Any, instruction: str | None = None) -> PoolingBatch[ScoringOutput]:
        """One query against each document, or each against its own."""
        self._task.require("score")
        queries, documents = _texts("the queries", queries), _texts("the documents", documents)
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Give one query, or one for each."
            )
        pairs = list(zip(queries * (len(documents) if len(queries) == 1 else 1), documents, strict=True))
        if self._task.head == "embed":
            if instruction:  # each embedder has its own wording for one, which its files do not give
                _check.refuse("instruction", instruction, "left out for an embedder, and written into the query")
            started = {text: self._start(text) for text in dict.fromkeys((*queries, *documents))}
            return PoolingBatch([[started[text] for text in pair] for pair in pairs], self._cosine)
        if self._width > 2:
            raise RequestError(f"This model cannot score, since it has {self._width} labels: it can classify.")
        groups = [[self._start_pair(*pair, instruction)] for pair in pairs]
        return PoolingBatch(groups, lambda row: ScoringOutput(_floats(self._probs(row))[-1]))

    def _start_pair(self, query: str, document: str, instruction: str | None) -> Generation:
        if (reranker := self._task.reranker) and not query.startswith(reranker.opening):
            values = {"instruction": instruction or reranker.instruction, "query": query, "document": document}
            return self._generation(self._inputs.prompts.read_form(reranker.prompt, values, self._tokenize_params))
        if instruction:
            _check.refuse("instruction", instruction, "left out for this model and query")
        return self._start(query + document)

    def _start(self, given: Any, *, every_row: bool = False) -> Generation:
        return self._generation(self._inputs.prompts.read(given, self._tokenize_params), every_row)

    def _generation(self, prompt: Prompt, every_row: bool = False) -> Generation:
        if self._cache_salt:
            prompt = replace(prompt, cache_salt=self._cache_salt)
        if self._params.dimensions is not None:
            if self._task.head != "embed":
                _check.refuse("dimensions", self._params.dimensions, "left out, since this model does not embed")
            _check.integer("dimensions", self._params.dimensions, 1, self._width * len(self._task.modes))
        request = self._inputs.request(prompt, pooling=self._pooling(prompt, every_row))
        return Generation([request], prompt.text, SamplingParams(), None)

    def _pooling(self, prompt: Prompt, every_row: bool) -> Pooling:
        tokens, head, modes = prompt.token_ids, self._task.head, self._task.modes
        own_type = "STEP" if head == "step_reward" else "ALL"
        if every_row:
            return Pooling(self._steps(tokens) if (token_type(self._config) or own_type) == "STEP" else ())
        if modes != ("lasttoken",):  # a classifier's head is linear, so pooling after it is pooling before it
            return Pooling((), modes)
        if head == "step_reward":
            return Pooling(self._steps(tokens)[-1:])
        last = len(tokens) - 1
        skips_padding = head not in ("embed", "yes_no") and prompt.has_token_ids
        while skips_padding and last > 0 and tokens[last] == self._model.fields.get("pad_token_id"):
            last -= 1
        return Pooling((last,), modes)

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

    def _embedding(self, row: Vector) -> Vector:
        row = row[: self._params.dimensions]
        return (
            _unit(row) if (self._task.normalize if self._params.normalize is None else self._params.normalize) else row
        )

    def _cosine(self, a: Vector, b: Vector) -> ScoringOutput:
        return ScoringOutput(float(np.float32(math.fsum(_unit(self._embedding(a)) * _unit(self._embedding(b))))))

    def _probs(self, row: Vector) -> Vector:
        problem, wanted = self._model.fields.get("problem_type"), self._params.use_activation
        row = (row - (self._config.logit_mean or 0.0)) / (self._config.logit_sigma or 1.0)
        if wanted is False or (wanted is None and problem == "regression"):
            return row
        if len(row) == 1 or problem == "multi_label_classification":
            return np.exp(-np.logaddexp(0, -row))
        weights = np.exp(row - row.max())
        return np.asarray(weights / math.fsum(weights))


def _unit(row: Vector) -> Vector:
    return row / max(math.sqrt(math.fsum(row * row)), 1e-12)


def _array(values: Any) -> PoolingOutput:
    return PoolingOutput(np.asarray(values, np.float32))


def _floats(row: Vector) -> list[float]:
    return list(row.astype(np.float32).tolist())


def _texts(name: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not texts:
        _check.refuse(name, given, "a string or a list of strings")
    return [_check.text(f"each of {name}", text) for text in texts]
