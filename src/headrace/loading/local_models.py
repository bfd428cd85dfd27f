"""The models on this machine: those in the hub's cache, and those that Ollama has downloaded."""

import contextlib
import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from headrace.core.errors import HeadraceError, ModelError
from headrace.core.weight import Quantized
from headrace.loading import hub_cache
from headrace.loading.download_fit import count_weights
from headrace.loading.readers import Folder, GgufFiles, OllamaFiles, open_origin
from headrace.loading.towers import tower_families
from headrace.models.config import Fields
from headrace.models.registry import build_program, declared_head, family_of, language_fields, outer_type
from headrace.weights import ollama, weight_files
from headrace.weights.gguf.locate import type_in
from headrace.weights.hub import hub_name
from headrace.weights.stored import Version
from headrace.weights.tensor import Tensors

Task = Literal["generate", "embed", "classify", "transcribe"]

_UNFINISHED = "Its download is unfinished. `headrace pull` resumes it."
_FLOAT_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


@dataclass(frozen=True, kw_only=True)
class LocalModel:
    name: str
    source: Literal["hub", "ollama", "path"]
    path: Path  # a checkpoint's folder, or a GGUF file
    location: str  # as the model option, this loads it without the network
    num_bytes: int  # on disk
    modified: float
    digest: str
    problem: str = ""  # why it cannot run. The fields below are known only without one.
    family: str = ""
    format: str = ""  # gguf, safetensors or pytorch
    quantization: str = ""
    task: Task = "generate"  # as far as the config tells
    num_parameters: int = 0
    context_length: int = 0
    has_tower: bool = False

    @property
    def is_unfinished(self) -> bool:
        return self.problem == _UNFINISHED


def local_models(download_dir: str | None = None) -> list[LocalModel]:
    """Those that are whole and can run, the newest first."""
    return [model for model in all_downloads(download_dir) if not model.problem]


def all_downloads(download_dir: str | None = None) -> list[LocalModel]:
    return sorted([*_of_hub(download_dir), *_of_ollama()], key=lambda model: (-model.modified, model.name))


def find_local(name: str, download_dir: str | None = None) -> LocalModel | None:
    """The one model that can run under this name, in any spelling of it."""
    manifest = ollama.find_manifest(name)
    cached = [model for one in hub_cache.scan(download_dir)[1] for model in one.named(hub_name(name))]
    found = [model for model in map(describe_cached, cached) if not model.problem]
    if manifest and (":" in name or not found):
        found = [model for model in _of_ollama(manifest) if not model.problem]
    return found[0] if len(found) == 1 else None


def describe_model(path: Path, name: str) -> LocalModel:
    """Of a checkpoint's folder or a GGUF file, wherever it lies. The digest is of its files' names and versions."""
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    versions = {file.name: Version.of(file) for file in files}
    model = LocalModel(
        name=name,
        source="path",
        path=path,
        location=str(path.absolute()),
        num_bytes=sum(version.num_bytes for version in versions.values()),
        modified=max((version.modified_ns / 1e9 for version in versions.values()), default=0),
        digest=hashlib.sha256(repr(versions).encode()).hexdigest(),
    )
    return _described(model)


def describe_cached(model: hub_cache.CachedModel) -> LocalModel:
    """At the first of its revisions that is whole."""
    repository, files = model.repository, model.files
    unfinished = LocalModel(
        name=model.name,
        source="hub",
        path=repository.folder,
        location=model.name,
        num_bytes=model.num_bytes,
        modified=max((file.blob_last_modified for file in files), default=repository.folder.stat().st_mtime),
        digest="",
        problem=_UNFINISHED,
    )
    tried = []
    for revision in repository.revisions:
        own = {files[file]: file for file in revision.files if file in files}
        if own and (path := revision.snapshot_path / model.entry).exists():
            blobs = sorted((name, file.blob_path.name, file.size_on_disk) for name, file in own.items())
            digest = hashlib.sha256(repr(blobs).encode()).hexdigest()
            tried.append(_described(replace(unfinished, path=path, location=str(path), digest=digest)))
            if not tried[-1].problem:
                return tried[-1]
    return tried[0] if tried and not model.partial_files else unfinished


def _of_hub(download_dir: str | None) -> Iterator[LocalModel]:
    for repository in hub_cache.scan(download_dir)[1]:
        for model in repository.models():
            if model.files or model.partial_files:
                yield describe_cached(model)


def _of_ollama(only: ollama.Manifest | None = None) -> Iterator[LocalModel]:
    for manifest in [only] if only else ollama.manifests():
        with contextlib.suppress(OSError):  # Ollama is removing it
            model = LocalModel(
                name=manifest.name,
                source="ollama",
                path=manifest.path,
                location=manifest.full_name,
                num_bytes=0,
                modified=manifest.path.stat().st_mtime,
                digest=manifest.digest,
            )
            try:
                model = replace(model, num_bytes=manifest.num_bytes)
                yield _described(replace(model, path=(*manifest.blobs("model"), manifest.path)[0]))
            except ModelError as error:
                yield replace(model, problem=str(error))


@lru_cache(maxsize=1024)
def _described(model: LocalModel) -> LocalModel:
    """Reading a GGUF file's header takes up to a tenth of a second. The argument changes whenever the files do."""
    try:
        origin = open_origin(model.location)
        config = origin.config()
        config = {**Fields(config, model.name).section("thinker_config"), **config}
        fields = language_fields(config, model.name)
        task = _task(model.name, fields, origin)
        program, trunk = build_program(fields, "generate" if task in ("generate", "transcribe") else "embed")
        if (
            model.source == "hub"
            and isinstance(origin, Folder)
            and not any(map(hub_cache.is_weights, origin.files.names()))
        ):
            return replace(model, problem=_UNFINISHED)
        stored = _about_gguf(origin) if isinstance(origin, GgufFiles) else _about_folder(origin, fields, config)
    except (HeadraceError, OSError) as error:
        return replace(model, problem=str(error).replace(model.location, model.name))
    return replace(
        model,
        problem="",
        family=outer_type(fields.values),
        task=task,
        num_parameters=count_weights(program),
        context_length=trunk.rotary.context_length,
        **stored,
    )


def _task(name: str, fields: Fields, origin: Folder | GgufFiles) -> Task:
    family, head = family_of(fields), declared_head(fields)
    if family.only_transcribes:
        return "transcribe"
    if head not in ("generate", "embed") or (family.reranker and family.reranker.name_part in name.lower()):
        return "classify"
    pools = family.is_encoder or fields.get("pooling_mode") or origin.find("modules.json")
    return "embed" if pools or head == "embed" else "generate"


def _about_gguf(origin: GgufFiles) -> dict[str, Any]:
    named = origin.manifest.config.get("file_type") if isinstance(origin, OllamaFiles) else None
    named = named or type_in(origin.located.filename)
    is_named = isinstance(named, str) and named not in ("", "unknown")
    has_tower = False
    with contextlib.suppress(ModelError):  # which a request with media is told
        has_tower = origin.mmproj_contents(None) is not None
    kind = str(named).upper() if is_named else _commonest_type(origin.contents.tensors)
    return {"format": "gguf", "quantization": kind, "has_tower": has_tower}


def _about_folder(origin: Folder, fields: Fields, config: dict[str, Any]) -> dict[str, Any]:
    tensors, files = weight_files.read(origin.files, "auto", named=fields.get("transformers_weights"))
    method = fields.section("quantization_config").get("quant_method")
    return {
        "format": "safetensors" if files[0].path.suffix == ".safetensors" else "pytorch",
        "quantization": str(method).upper() if method else _commonest_type(tensors),
        "has_tower": outer_type(config) in tower_families(),
    }


def _commonest_type(tensors: Tensors) -> str:
    counts = Counter[str]()
    for tensor in tensors.values():
        dtype = tensor.dtype
        name = str(dtype.blocks) if isinstance(dtype, Quantized) else _FLOAT_NAMES.get(dtype, dtype.upper())
        counts[name] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]
