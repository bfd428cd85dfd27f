"""The adapters that a server offers as models."""

import dataclasses
import tempfile
import threading
from collections.abc import Container

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.log import logger
from headrace.loading.adapter_catalog import Adapter, AdapterCatalog, blaming
from headrace.server import limits
from headrace.server.errors import ApiError
from headrace.weights.adapters.copies import AdapterCopies

_check = Checker(RequestError)


class ServedAdapters:
    """A name keeps the content that it was loaded with. Requests that have begun keep theirs when it is unloaded."""

    def __init__(
        self, catalog: AdapterCatalog, base_names: Container[str], root: str | None, paths: dict[str, str] | None = None
    ) -> None:
        """It keeps each adapter's path in `paths`, for a later load of the model."""
        self._catalog, self._base_names = catalog, base_names
        self._paths = {} if paths is None else paths
        self.root = root or ""
        self.by_name: dict[str, Adapter] = {}  # replaced whole, so that readers need no lock
        self._copies = AdapterCopies()
        self._lock = threading.Lock()

    def take_over(self, earlier: "ServedAdapters") -> None:
        """From an earlier load of the same model, whatever has become of the adapters' files since."""
        self.by_name, self._copies = earlier.by_name, earlier._copies

    def load(self, name: str, path: str, *, replace: bool = False) -> None:
        if not (0 < len(name) <= limits.MAX_NAME_CHARACTERS and name.isprintable()):
            _check.refuse("an adapter's name", name, f"1 to {limits.MAX_NAME_CHARACTERS} printable characters")
        adapter = self._catalog.open(name, path)
        with self._lock:
            if name in self._base_names or (name in self.by_name and not replace):
                raise RequestError(
                    f"The model {show(name)} is served already. Choose another name, or unload that adapter."
                )
            if len(self.by_name.keys() | {name}) > limits.MAX_ADAPTERS:
                raise RequestError(f"{limits.MAX_ADAPTERS} adapters are loaded, which is the limit. Unload one.")
            self.by_name = {**self.by_name, name: self._copied(adapter)}
            self._paths[name] = path

    def _copied(self, adapter: Adapter) -> Adapter:
        if not adapter.has_deltas:  # then all of it is in memory
            return adapter
        with blaming(adapter.ref.name):
            try:
                return dataclasses.replace(adapter, ref=self._copies.copy(adapter.ref))
            except OSError as error:
                logger.warning(
                    "Cannot copy the adapter %s to %s (%s), so its requests will fail if its files change. Set TMPDIR.",
                    *(show(adapter.ref.name), tempfile.tempdir or "a temporary folder", error.strerror),
                )
                return adapter

    def unload(self, name: str) -> None:
        with self._lock:
            if name not in self.by_name:
                raise ApiError(404, f"There is no adapter {show(name)}. /v1/models lists them.", param="lora_name")
            self.by_name = {other: adapter for other, adapter in self.by_name.items() if other != name}
            del self._paths[name]
