"""Decodes a request's media, and has the model's tower cut them into items."""

import json
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.locks import ForkSafeLock
from headrace.core.media import MediaItem
from headrace.frontend.media_slots import Medium
from headrace.loading.model_facts import ModelFacts
from headrace.media.limits import MediaLimits

if TYPE_CHECKING:
    from headrace.loading.model import Model
    from headrace.loading.towers import ModelTower

MODALITIES = ("image", "video", "audio")

_check = Checker(RequestError)


class GivenMedium(NamedTuple):
    name: str  # for messages
    modality: str
    source: Any


class MediaReader:
    """For any thread. Nothing is opened or imported until a request has media.

    `model` spares it reading the config again, if the engine is in this process.
    """

    def __init__(self, facts: ModelFacts, model: "Model | None" = None) -> None:
        self._options, self._model = facts.options, model
        self._found: ModelTower | None = None
        self._lock = ForkSafeLock()
        self.limits = MediaLimits()

    @property
    def found(self) -> "ModelTower":
        """It raises RequestError if the model takes no media."""
        from headrace.loading.model import Model
        from headrace.loading.towers import ModelTower

        with self._lock:
            if self._found is None:
                self._model = self._model or Model(self._options)
                self._found = ModelTower(self._model)
            return self._found

    def read(self, given: Sequence[GivenMedium], keywords: object = None) -> list[Medium]:
        """`keywords` are the request's mm_processor_kwargs. The items have their digests, but not yet their starts."""
        if not given:
            return []
        tower = self.found.tower
        for one in given:
            if one.modality not in tower.placeholders:
                raise RequestError(
                    f"{one.name}: {self._options.model} takes no {one.modality}, only text and "
                    f"{' and '.join(tower.placeholders)}. Leave it out."
                )
        options = self._tower_options(keywords)
        return [self._read(one, options) for one in given]

    def decode(self, modality: str, source: Any) -> Any:
        """A medium of media/decoded.py."""
        if isinstance(source, os.PathLike):
            source = Path(source).read_bytes()
        if modality == "image":
            from headrace.media.images import read_image

            return read_image(source, self.limits)
        if modality == "video":
            from headrace.media.video import read_video

            return read_video(source, self.limits)
        from headrace.media.audio import read_audio

        return read_audio(source, self.limits)

    def named(self, item: MediaItem) -> MediaItem:
        """The item with its digest."""
        from blake3 import blake3

        data = np.ascontiguousarray(item.data)
        others = {name: value for name, value in vars(item).items() if name not in ("data", "start", "digest")}
        digest = blake3(json.dumps([self.found.identity, data.shape, data.dtype.str, others], default=repr).encode())
        digest.update(data.reshape(-1).view(np.uint8).data)
        # The caller may go on to change its own array, which must then no longer be the item's.
        return replace(item, data=data.copy(), digest=digest.digest())

    def _read(self, given: GivenMedium, options: Mapping[str, Any]) -> Medium:
        tower = self.found.tower
        try:
            expansion = tower.expand(given.modality, self.decode(given.modality, given.source), options)
        except RequestError as error:
            error.args = (f"{given.name}: {error}",)
            raise
        expansion = expansion._replace(items=[self.named(item) for item in expansion.items])
        return Medium(given.name, given.modality, tower.placeholders[given.modality], expansion)

    def _tower_options(self, keywords: object) -> dict[str, Any]:
        if not isinstance(keywords, Mapping | None):
            _check.refuse("mm_processor_kwargs", keywords, "a mapping")
        options = {name: value for name, value in (keywords or {}).items() if value is not None}
        known = self.found.tower.option_names()
        if unknown := [name for name in options if name not in known]:
            remedy = f"It takes {', '.join(known)}" if known else "Leave it out"
            raise RequestError(f"This model has no {show(unknown[0])} among its mm_processor_kwargs. {remedy}.")
        return options


def listed_media(data: object) -> list[GivenMedium]:
    """From a prompt's multi_modal_data, in which each modality has one medium or a list of them."""
    if not isinstance(data, Mapping):
        _check.refuse("multi_modal_data", data, 'a mapping such as {"image": ...}')
    listed = []
    for modality, given in data.items():
        _check.choice("each key of multi_modal_data", modality, MODALITIES)
        name = f'multi_modal_data["{modality}"]'
        if given is not None and _is_one(modality, given):
            listed.append(GivenMedium(name, modality, given))
        elif given is not None:
            listed += [GivenMedium(f"{name}[{index}]", modality, one) for index, one in enumerate(given)]
    return listed


def _is_one(modality: str, given: Any) -> bool:
    """A video may itself be a list of frames or (frames, metadata), and a sound its samples or (samples, rate)."""
    if not isinstance(given, list | tuple):
        return getattr(given, "ndim", None) != {"image": 4, "video": 5, "audio": 3}[modality]
    if not given or modality == "image":
        return False
    if modality == "audio":
        return isinstance(given[-1], numbers.Real)
    has_metadata = len(given) == 2 and (given[1] is None or isinstance(given[1], Mapping) or hasattr(given[1], "fps"))
    return has_metadata or hasattr(given[0], "getbands") or getattr(given[0], "ndim", None) in (2, 3)
