"""Fetches and decodes a request's media, and has the model's tower cut them into items."""

import contextlib
import json
import numbers
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from blake3 import blake3

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError, RequestError
from headrace.core.locks import ForkSafeLock
from headrace.core.log import logger
from headrace.core.media import MODALITIES, GivenMedium, MediaItem
from headrace.core.media_options import media_counts
from headrace.frontend.media_cache import ExpansionCache, num_bytes_of
from headrace.frontend.media_slots import Medium
from headrace.loading.model_facts import ModelFacts
from headrace.media.fetch import MediaSources, check_bytes, has_frames, read_file
from headrace.media.limits import MediaLimits

if TYPE_CHECKING:
    from headrace.loading.model import Model
    from headrace.loading.towers import ModelTower
    from headrace.models.towers.tower import Expansion

_MAX_CACHED_BYTES = 128 << 20
# These bound the requests of others, as a server's are. The last two are for all of one request's media.
_MAX_DECODERS = 2
_MAX_SECONDS = 120
_MAX_DECODED_BYTES = 1 << 30

_check = Checker(RequestError)


class MediaReader:
    """For any thread. Nothing is opened or imported until a request has media.

    With `own_model` the engine is in this process, and the requests are its user's own, who may name any file or URL.
    """

    def __init__(self, facts: ModelFacts, own_model: "Model | None" = None) -> None:
        options = self._options = facts.options
        self._model, self._is_own = own_model, own_model is not None
        self._found: ModelTower | str | None = None  # or why the model takes no media
        self._lock = ForkSafeLock()
        self._decoders = contextlib.nullcontext() if self._is_own else threading.Semaphore(_MAX_DECODERS)
        self._cache = ExpansionCache(min(_MAX_CACHED_BYTES, int(options.encoder_cache_gb * 10**9)))
        self._max_counts = media_counts(options)
        self._has_shrunk = False
        self.limits = MediaLimits(**{field.name: getattr(options, field.name) for field in fields(MediaLimits)})
        self.sources = MediaSources(
            is_own=self._is_own,
            allowed_domains=options.allowed_media_domains,
            allowed_path=options.allowed_local_media_path,
            max_bytes=options.max_media_bytes,
        )

    @property
    def found(self) -> "ModelTower":
        """It raises RequestError if the model takes no media."""
        with self._lock:
            self._found = self._found or self._open()
        if isinstance(self._found, str):
            raise RequestError(self._found)
        return self._found

    def takes(self, modality: str) -> bool:
        try:
            return modality in self.found.tower.placeholders and self._max_counts[modality] > 0
        except RequestError:
            return False

    def check(self, given: Sequence[GivenMedium]) -> None:
        """All that can be refused before anything is fetched."""
        for one in given:
            with _naming(one):
                if one.modality not in (known := self.found.tower.placeholders):
                    raise RequestError(
                        f"This model takes no {one.modality}, only text and {' and '.join(known)}. Leave it out."
                    )
        for modality, count in Counter(one.modality for one in given).items():
            if count > (limit := self._max_counts[modality]):
                raise RequestError(
                    f"The prompt has {count} of the modality {modality}, but the limit is {limit}. "
                    "Send fewer, or raise limit_mm_per_prompt."
                )
        for one in given:
            if one.source is None:
                raise RequestError(f"{one.name} has no {one.modality}. Give its URL, which may be a data URL.")

    def read(self, given: Sequence[GivenMedium], keywords: object = None, cache_salt: str = "") -> Iterator[Medium]:
        """`keywords` are the request's mm_processor_kwargs. The items have their digests, but not yet their starts."""
        self.check(given)
        deadline, num_bytes = self._deadline(), 0
        for one in given:
            tower, options = self.found.tower, self._tower_options(keywords, one.detail)
            with _naming(one):
                expansion = self._expand(one.modality, self._fetched(one.source, deadline), options, cache_salt)
            num_bytes += num_bytes_of(expansion)
            if num_bytes > _MAX_DECODED_BYTES and not self._is_own:
                raise RequestError(f"The request's media come to over {_MAX_DECODED_BYTES} bytes decoded. Send fewer.")
            yield Medium(one.name, one.modality, tower.placeholders[one.modality], expansion)

    def decode(self, modality: str, source: Any) -> Any:
        """A medium of media/decoded.py, from a URL, a path, bytes or a Python object."""
        source = self._fetched(source, self._deadline())
        with self._decoders:
            return self._decode(modality, source)

    def named(self, item: MediaItem) -> MediaItem:
        """The item with its digest."""
        data = np.ascontiguousarray(item.data)
        others = {name: value for name, value in vars(item).items() if name not in ("data", "start", "digest")}
        digest = blake3(json.dumps([self.found.identity, data.shape, data.dtype.str, others], default=repr).encode())
        digest.update(data.reshape(-1).view(np.uint8).data)
        # The caller may go on to change its own array, which must then no longer be the item's.
        return replace(item, data=data.copy(), digest=digest.digest())

    def _open(self) -> "ModelTower | str":
        from headrace.loading.model import Model
        from headrace.loading.towers import ModelTower

        try:
            found = ModelTower(self._model or Model(self._options))
        except RequestError as error:
            return str(error)
        except ModelError as error:  # which may pass, so the next request tries again
            raise RequestError(f"The model's settings for media cannot be read. {error}") from None
        options = json.loads(self._options.mm_processor_kwargs or "{}")
        if budget := options.get("max_pixels") or getattr(found.tower, "max_pixels", None):
            logger.info("The pixel budget is %s for each image. max_pixels in mm_processor_kwargs sets it.", budget)
        return found

    def _deadline(self) -> float:
        return np.inf if self._is_own else time.monotonic() + _MAX_SECONDS

    def _fetched(self, source: Any, deadline: float) -> Any:
        """With bytes in place of each name, also among a video's frames. Only Python can give a path as an object."""
        if time.monotonic() > deadline:
            raise RequestError(f"The media before it took over {_MAX_SECONDS} seconds to read. Send fewer.")
        if isinstance(source, os.PathLike):
            return read_file(Path(source).expanduser())
        if isinstance(source, str):
            if has_frames(source):
                self.limits.check_frames(source.count(","))
            return self.sources.read(source)
        if not isinstance(source, list | tuple) or not source or isinstance(source[0], numbers.Real):
            return source
        if any(isinstance(one, str) for one in source):
            self.limits.check_frames(len(source))
        fetched, num_bytes = [], 0
        for one in source:
            fetched.append(self._fetched(one, deadline))
            num_bytes += len(fetched[-1]) if isinstance(one, str) and not self._is_own else 0
            check_bytes(num_bytes, self._options.max_media_bytes)
        return fetched if isinstance(source, list) else tuple(fetched)

    def _decode(self, modality: str, source: Any) -> Any:
        if modality == "image":
            from headrace.media.images import read_image

            return read_image(source, self.limits)
        if modality == "video":
            from headrace.media.video import read_video

            return read_video(source, self.limits)
        from headrace.media.audio import read_audio

        return read_audio(source, self.limits)

    def _expand(self, modality: str, source: Any, options: Mapping[str, Any], cache_salt: str) -> "Expansion":
        """Only requests with the same salt share what was decoded, since a quick answer shows what was sent before."""
        key = b""
        if isinstance(source, bytes):
            settings = json.dumps([modality, options, cache_salt], sort_keys=True, default=repr)
            key = blake3(settings.encode()).update(source).digest()
            if expansion := self._cache.get(key):
                return expansion
        with self._decoders:
            try:
                medium = self._decode(modality, source)
                expansion = self.found.tower.expand(modality, medium, options)
                expansion = expansion._replace(items=[self.named(item) for item in expansion.items])
            except MemoryError:
                raise RequestError("There is no memory to decode it. Send a smaller one.") from None
        if modality == "image":
            self._note_shrinking(medium.shape[0], medium.shape[1], options)
        if key:
            self._cache.put(key, expansion)
        return expansion

    def _note_shrinking(self, height: int, width: int, options: Mapping[str, Any]) -> None:
        budget = options.get("max_pixels") or getattr(self.found.tower, "max_pixels", None)
        if budget and height * width > budget and not self._has_shrunk:
            self._has_shrunk = True
            logger.info(
                "An image of %d by %d pixels is shrunk to the budget of %d. For finer detail, at a cost in time, give "
                'the engine or the request mm_processor_kwargs={"max_pixels": %d}.',
                *(width, height, budget, min(height * width, 4 * budget)),
            )

    def _tower_options(self, keywords: object, detail: str | None) -> dict[str, Any]:
        if not isinstance(keywords, Mapping | None):
            _check.refuse("mm_processor_kwargs", keywords, "a mapping")
        options = json.loads(self._options.mm_processor_kwargs or "{}") | dict(keywords or {})
        options = {name: value for name, value in options.items() if value is not None and name != "use_fast"}
        known = self.found.tower.option_names()
        if unknown := [name for name in options if name not in known]:
            remedy = f"It takes {', '.join(known)}" if known else "Leave it out"
            raise RequestError(f"This model has no {show(unknown[0])} among its mm_processor_kwargs. {remedy}.")
        return options | {"detail": detail} if detail and "detail" in known else options


@contextlib.contextmanager
def _naming(given: GivenMedium) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.args = (f"{given.name}: {error}",)
        raise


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
