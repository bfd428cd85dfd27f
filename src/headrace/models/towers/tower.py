"""What a multimodal family says of its tower: how media enter a prompt, and how they become rows of the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.core.media import MediaItem
from headrace.core.options import MAX_TOKENS
from headrace.core.weight import Weight
from headrace.models.config import Fields
from headrace.program.builder import Builder
from headrace.program.ops import CacheNumber, Value
from headrace.weights.floats import Floats
from headrace.weights.gguf.projector import Projector
from headrace.weights.tensor import Tensors


@dataclass(frozen=True)
class Pass:
    """One run of one of a tower's programs. It gives a row for each row of `inputs`."""

    program: str
    inputs: Floats  # [rows, columns]
    lengths: Sequence[int] = ()  # of the sequences, each with its own positions and attention. Empty for one
    coordinates: NDArray[np.integer] | None = None  # [rows, 3], in place of the positions
    windows: Sequence[int] = ()  # the lengths of all the spans, none of which crosses from a sequence to the next


# It yields each pass and is sent the result. It returns an item's rows.
Encoding = Generator[Pass, Floats, Floats]


class Expansion(NamedTuple):
    """What takes the place of one placeholder in a prompt, before that is tokenised."""

    text: str
    slot: str  # the token in `text` for each row of the items, which take those tokens in order
    items: Sequence[MediaItem]
    # For positions on three axes: each item's [rows, 3], from 0. What follows an item goes on from the largest.
    coordinates: Sequence[NDArray[np.integer]] = ()


@dataclass(frozen=True)
class TowerFiles:
    fields: Fields  # the whole config, with the language model's fields at its top level
    # preprocessor_config.json and its like, by "image", "video", "audio" or "processor". Any of them may be empty.
    settings: Mapping[str, Fields] = field(default_factory=dict)
    max_model_len: int = MAX_TOKENS
    is_on_cpu: bool = True  # where the default budgets are low


class Tower(ABC):
    """Making one reads no weights. The front end uses the first two methods, and the engine the rest."""

    cache_type: ClassVar[CacheNumber] = "float16"
    skipped: ClassVar[tuple[str, ...]] = ()  # patterns of its own tensors that change no result
    max_rows: int  # of one sequence of a pass
    # By modality: the text that stands for one medium in a prompt, as its chat template writes it.
    placeholders: Mapping[str, str]

    @abstractmethod
    def expand(self, modality: str, medium: Any, options: Mapping[str, Any]) -> Expansion:
        """`medium` is of media/decoded.py. `options` are the request's mm_processor_kwargs, over the engine's."""

    @abstractmethod
    def option_names(self) -> Sequence[str]:
        """The `options` that it honours. Others are refused."""

    @abstractmethod
    def programs(self) -> Mapping[str, Callable[[Builder], Value]]:
        """Each begins with `g.input`. A tower has several where the count of rows changes between them."""

    @abstractmethod
    def tensors(self, stored: Tensors) -> Tensors:
        """Its own among a checkpoint's tensors, with the names and shapes that it asks for, and any constants."""

    def tables(self) -> Mapping[str, Weight]:
        """The weights that `encode` reads itself."""
        return {}

    @abstractmethod
    def encode(self, item: MediaItem, tables: Mapping[str, Floats]) -> Encoding:
        """Its own arithmetic must round alike everywhere: single +, -, *, / and maxima, but no sum, product of
        matrices or function of NumPy's. Those belong in a program.
        """


@dataclass(frozen=True, kw_only=True)
class TowerFamily:
    """A file in this folder lists its own in TOWERS."""

    model_types: tuple[str, ...]  # of the whole config
    tower: Callable[[TowerFiles], Tower]
    projectors: tuple[Projector, ...] = ()  # the kinds of mmproj file that hold it
