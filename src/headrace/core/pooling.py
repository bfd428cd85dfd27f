"""The parameters and results of embedding, classifying and scoring, in vLLM's shapes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from headrace.core.checks import Checker, Range
from headrace.core.errors import RequestError
from headrace.core.tokenize_params import check_truncation

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Output = TypeVar("Output")

POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")
DIMENSIONS_RANGE = Range(int, 1)


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    dimensions: int | None = None  # keeps an embedding's leading values, before it is normalised
    normalize: bool | None = None  # an embedding, to length 1. None leaves it to the model
    use_activation: bool | None = None  # False gives raw scores, and embeddings that are not normalised
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None  # one of the prompts in the model's sentence-transformers files
    task: str | None = None  # for `encode`: one of POOLING_TASKS. None is the model's own

    def __post_init__(self) -> None:
        check = Checker(RequestError)
        check_truncation(self.truncate_prompt_tokens)
        if self.task is not None:
            check.choice("the pooling task", self.task, POOLING_TASKS)
        if self.prompt_name is not None:
            check.text("prompt_name", self.prompt_name)
        if self.dimensions is not None:
            check.within("dimensions", self.dimensions, DIMENSIONS_RANGE)
        for name in ("normalize", "use_activation"):
            if getattr(self, name) is not None:
                check.flag(name, getattr(self, name))


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class RewardOutput:
    data: "NDArray[np.float32]"  # [tokens or steps, labels]


@dataclass
class PoolingOutput:
    data: "NDArray[np.float32]"  # one vector, or a row for each token


@dataclass
class PoolingRequestOutput(Generic[Output]):
    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
