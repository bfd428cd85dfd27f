"""The models in Ollama's store, which Headrace only reads. A manifest lists a model's layers, and each is a blob."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.text_files import read_json, read_json_object, read_text

_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # the user's, and that of Linux's service
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")


@dataclass(frozen=True)
class Manifest:
    path: Path  # STORE/manifests/HOST/NAMESPACE/MODEL/TAG

    @property
    def full_name(self) -> str:
        return f"{'/'.join(self.path.parts[-4:-1])}:{self.path.name}"

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        return self.full_name.removeprefix(f"{_HOST}/{_NAMESPACE}/").removeprefix(f"{_HOST}/")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    @property
    def num_bytes(self) -> int:
        return sum(size for layer in self._layers if isinstance(size := layer.get("size"), int))

    def blobs(self, kind: str) -> list[Path]:
        """The files of the layers of one kind, such as "model" or "projector"."""
        return [self._blob(layer) for layer in self._layers if layer.get("mediaType") == _LAYER + kind]

    @cached_property
    def config(self) -> dict[str, Any]:
        entry = self._listing.get("config")
        return read_json_object(self._blob(entry), ModelError) if isinstance(entry, dict) and entry.get("size") else {}

    @property
    def system(self) -> str:
        return self._text("system")

    @property
    def template(self) -> str:
        """In Go's template language."""
        return self._text("template") or self._text("prompt")

    @property
    def license(self) -> str:
        return "\n".join(read_text(path, ModelError) for path in self.blobs("license"))

    @property
    def parameters(self) -> dict[str, Any]:
        return read_json_object(paths[-1], ModelError) if (paths := self.blobs("params")) else {}

    @property
    def messages(self) -> list[dict[str, str]]:
        """Those that every conversation begins with."""
        given = read_json(paths[-1], ModelError) if (paths := self.blobs("messages")) else []
        if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
            raise self._damaged(f"its messages are {show(given)}")
        return [{key: str(message.get(key, "")) for key in ("role", "content")} for message in given]

    def _text(self, kind: str) -> str:
        return read_text(paths[-1], ModelError) if (paths := self.blobs(kind)) else ""

    @cached_property
    def _listing(self) -> dict[str, Any]:
        return read_json_object(self.path, ModelError)

    @property
    def _layers(self) -> list[dict[str, Any]]:
        layers = self._listing.get("layers") or []
        if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
            raise self._damaged(f"its layers are {show(layers)}")
        return layers

    def _blob(self, layer: dict[str, Any]) -> Path:
        if not (digest := _DIGEST.fullmatch(str(layer.get("digest")))):
            raise self._damaged(f"a layer has the digest {show(layer.get('digest'))}")
        if not os.path.isfile(path := self.path.parents[4] / "blobs" / f"sha256-{digest[1]}"):
            raise self._damaged(f"{path} is missing")
        return path

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"Ollama's copy of {self.name} is damaged: {reason}. Pull or create it again with Ollama.")


def stores() -> list[Path]:
    given = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    return [Path(os.path.expanduser(folder)).absolute() for folder in ([given] if given else _USUAL_STORES)]


def closed_stores() -> Iterator[str]:
    """A sentence for each store that this user may not read, and whose models are therefore not found."""
    for store in stores():
        try:
            os.listdir(store / "manifests")
        except PermissionError:
            yield f"You may not read {store}. For Ollama's service, join the group ollama and log in again."
        except OSError:  # it has no models
            pass


def manifests() -> Iterator[Manifest]:
    """A name that two stores have is the first one's."""
    seen = set()
    for store in stores():
        for name in sorted(glob.glob("*/*/*/*", root_dir=store / "manifests")):
            if name.lower() not in seen and os.path.isfile(path := store / "manifests" / name):
                seen.add(name.lower())
                yield Manifest(path)


def find_manifest(name: str) -> Manifest | None:
    """Ollama's names are [HOST/][NAMESPACE/]MODEL[:TAG], in either case."""
    *places, last = name.lower().rpartition("://")[2].split("/")
    places = [_HOST, _NAMESPACE][: max(0, 2 - len(places))] + places
    wanted = "/".join([*places, last if ":" in last else f"{last}:{_TAG}"])
    return next((manifest for manifest in manifests() if manifest.full_name.lower() == wanted), None)
