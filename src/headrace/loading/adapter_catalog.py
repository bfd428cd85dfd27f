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
from headrace.loading.adapter_base import report_other_base
from headrace.loading.adapter_chat import AdapterChats, chat_version
from headrace.loading.tokenization import Tokenization
from headrace.weights.adapters.folder import AdapterFiles, open_folder
from headrace.weights.adapters.modules import Targets
from headrace.weights.files import ModelFiles
from headrace.weights.unknown_keys import pass_over

_MAX_REMEMBERED = 1024


@dataclass(frozen=True)
class Adapter:
    ref: AdapterRef
    has_deltas: bool  # and so needs a slot
    changes_tower: bool  # and so serves only text
    virtual_tokens: bytes  # float32 rows
    num_virtual_tokens: int
    tokenization: Tokenization  # the base's, unless it has a chat template of its own
    identity: str  # of all that it brings to a reply
    chat_version: str  # of the files that the template is read from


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

    def __init__(self, tokenization: Tokenization) -> None:
        self._model = tokenization.model
        self._chats = AdapterChats(tokenization)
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
                folder = open_folder(path, self._model.options.download_dir, self._model.options.hf_token)
                versions = AdapterFiles.of(folder).version(), chat_version(folder)
                if not adapter or (adapter.ref.version, adapter.chat_version) != versions:
                    adapter = self._read(name, folder, targets)
        with self._lock:
            self._known[key] = adapter
            self._known.move_to_end(key)
            if len(self._known) > _MAX_REMEMBERED:
                self._known.popitem(last=False)
        return replace(adapter, ref=replace(adapter.ref, name=name))

    def _read(self, name: str, folder: ModelFiles, targets: Targets) -> Adapter:
        files = AdapterFiles.of(folder)
        contents = files.read(targets)
        head = list(targets.shapes)[-1]
        if self._model.lacks_head and (head not in contents.deltas or contents.deltas[head].weight is None):
            raise ModelError(
                f"It brings no {head}.weight, and this checkpoint has none. Save it with task_type SEQ_CLS."
            )
        virtual = contents.virtual_tokens
        ref = AdapterRef(name, os.fsencode(files.config.path.absolute().parent), files.version(), files.digest())
        tokenization, chat_digest = self._chats.read(folder)
        pass_over(contents.config.unknown_keys, files.config.path)
        report_other_base(name, contents.config.base_name, self._model)
        return Adapter(
            ref=ref,
            has_deltas=bool(contents.deltas),
            changes_tower=contents.changes_tower,
            virtual_tokens=b"" if virtual is None else virtual.tobytes(),
            num_virtual_tokens=0 if virtual is None else len(virtual),
            tokenization=tokenization,
            identity=ref.digest + chat_digest,
            chat_version=chat_version(folder),
        )
