"""What the front end needs to know of a model. It holds no file and no program, and can be pickled."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.core.options import EngineOptions
from headrace.core.pooler_config import PoolerConfig
from headrace.loading.model_task import Task
from headrace.models.config import Fields, Shape
from headrace.models.family import Family
from headrace.models.registry import family_of
from headrace.models.rope import Rotary

if TYPE_CHECKING:
    from headrace.weights.adapters.modules import Targets


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    options: EngineOptions
    fields: Fields  # of its config
    task: Task
    shape: Shape
    rotary: Rotary
    pooler_config: PoolerConfig
    max_model_len: int
    output_width: int  # the vocabulary, the embedding's size or the number of labels
    lacks_head: bool  # a classifier whose head comes with each request's adapter
    adapter_targets: "Targets | None"  # None without enable_lora

    @property
    def family(self) -> Family:
        """Looked up each time, since a record cannot be pickled."""
        return family_of(self.fields)
