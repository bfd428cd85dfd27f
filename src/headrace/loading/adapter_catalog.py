"""Checks adapters against the model, before any request with one reaches the engine."""

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from headrace.core.adapters import AdapterRef
from headrace.core.checks import show
from headrace.core.errors import ModelError, RequestError
from headrace.core.locks import ForkSafeLock
from headrace.loading.model_facts import ModelFacts
from headrace.weights.adapters.folder import AdapterFiles
from headrace.weights.adapters.modules import Targets

_MAX_REMEMBERED = 1024


@dataclass(frozen=True)
class Adapter:
    ref: AdapterRef
    has_deltas: bool  # and so needs a slot
    virtual_tokens: bytes  # float32 rows
    num_virtual_tokens: int


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Makes any fault in reading an adapter that of the request that wants it."""
    try:
        yield
    except (ModelError, OSError) as error:
        reason = str(error).encode(errors="replace").decode()  # a path need not be Unicode
        raise RequestError(f"The adapter {show(name)} cannot be used. {reason}") from None
    except MemoryError:
        raise RequestError(
            f"There is no memory for the adapter {show(name)}. Lower max_loras or kv_cache_tokens."
        ) from None


class AdapterCatalog:
    """For any number of threads. A folder is read again when its files change, and a hub name is looked up once."""

    def __init__(self, model: ModelFacts) -> None:
        self._model = model
        self._known: OrderedDict[str, Adapter] = OrderedDict()
        self._lock = ForkSafeLock()

    def open(self, name: str, path: str) -> Adapter:
        if (targets := self._model.adapter_targets) is None:
            raise RequestError(
                f"The adapter {show(name)} needs an engine with enable_lora=True. Load the model with it."
            )
        path = os.path.expanduser(path)
        key = os.path.abspath(path)
        with self._lock:
            adapter = self._known.get(key)
        with blaming(name):
            if not adapter or os.path.exists(path):  # one whose folder has gone may still be in its slot
                files = AdapterFiles.find(path, self._model.options.download_dir, self._model.options.hf_token)
                if not adapter or adapter.ref.version != files.version():
                    adapter = self._read(name, files, targets)
        with self._lock:
            self._known[key] = adapter
            self._known.move_to_end(key)
            if len(self._known) > _MAX_REMEMBERED:
                self._known.popitem(last=False)
        return replace(adapter, ref=replace(adapter.ref, name=name))

    def _read(self, name: str, files: AdapterFiles, targets: Targets) -> Adapter:
        contents = files.read(targets)
        head = list(targets.shapes)[-1]
        if self._model.lacks_head and (head not in contents.deltas or contents.deltas[head].weight is None):
            raise ModelError(
                f"It brings no {head}.weight, and this checkpoint has none. Save it with task_type SEQ_CLS."
            )
        virtual = contents.virtual_tokens
        ref = AdapterRef(name, os.fsencode(files.config.path.absolute().parent), files.version(), files.digest())
        return Adapter(
            ref, bool(contents.deltas), *((b"", 0) if virtual is None else (virtual.tobytes(), len(virtual)))
        )
