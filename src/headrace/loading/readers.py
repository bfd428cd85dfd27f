"""Where a model's config, tokenizer and tensors come from: a transformers checkpoint or GGUF files."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.text_files import read_json_object
from headrace.loading import modelfile
from headrace.models import ollama_layouts
from headrace.models.config import Fields, Shape
from headrace.models.registry import BARE_VOCABULARIES, GGUF_ARCHITECTURES, TENSORRT_VARIANTS, family_of
from headrace.text.gguf_tokenizer import gguf_end_ids, load_gguf_tokenizer
from headrace.text.tokenizer import Tokenizer
from headrace.text.tokenizer_files import load_tokenizer
from headrace.weights import ollama, pytorch, tensorrt, weight_files
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.files import ModelFiles
from headrace.weights.gguf import locate, mmproj_files
from headrace.weights.gguf.architecture import Architecture
from headrace.weights.gguf.config import architecture_of, original_config, sampling_defaults, unknown_keys
from headrace.weights.gguf.container import Contents, architecture_in, read_contents
from headrace.weights.gguf.draft_head import head_tensors
from headrace.weights.gguf.layout import original_tensors
from headrace.weights.hub import hub_name, repository_folder
from headrace.weights.identity import Digests, digest_of_fields
from headrace.weights.quantized.scheme import Scheme, read_scheme
from headrace.weights.stored import StoredFile
from headrace.weights.tensor import Tensors
from headrace.weights.unknown_keys import pass_over

_PREVIEW_BYTES = 4096
_USUAL_TYPE = "Q4_K_M"  # which Ollama takes from a repository if its name has no tag
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": "auto-round"}
_ADAPTER_CONFIG = "adapter_config.json"
_AS_ADAPTER = "give it as a LoRARequest, or in --lora-modules"


class Folder:
    """config.json and the files beside it, here or on the hub. `module` stands in for the weight files."""

    def __init__(self, files: ModelFiles, module: Any = None) -> None:
        self.files = files
        self.find = files.find
        self.check_unchanged = files.check_unchanged
        self.tokenizer_files: dict[str, StoredFile] = {}  # what `tokenizer` has read, by name
        self.weight_files: list[StoredFile] = []  # what `checkpoint` reads, in transformers' layout
        self._module = module

    @cached_property
    def _stored_config(self) -> dict[str, Any]:
        return read_json_object(self.files.find("config.json") or _refuse_layout(self.files), ModelError)

    @property
    def is_tensorrt(self) -> bool:
        return tensorrt.is_tensorrt(self._stored_config)

    def config(self) -> dict[str, Any]:
        stored = self._stored_config
        return tensorrt.original_config(stored, TENSORRT_VARIANTS) if self.is_tensorrt else stored

    def tokenizer(self) -> Tokenizer | None:
        def find(filename: str) -> Path | None:
            if path := self.find(filename):
                self.tokenizer_files[filename] = self.files.stored(path)
            return path

        return load_tokenizer(find, BARE_VOCABULARIES)

    def generation_config(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        return self.files.json("generation_config.json")

    def checkpoint(self, fields: Fields, shape: Shape, load_format: str, digests: Digests) -> Checkpoint:
        name, hidden_size, naming = self.files.name, shape.hidden.size, family_of(fields).naming
        settings = fields.section("quantization_config") or fields.section("compression_config")
        scheme = read_scheme(settings, name)
        if self._module is not None:
            module, self._module = self._module, None  # the caller may want its memory back
            return Checkpoint(name, pytorch.from_state_dict(module.state_dict()), hidden_size, scheme, naming=naming)
        if self.is_tensorrt:
            sizes = {"vocab_size": shape.vocab.size, "hidden_size": hidden_size}
            heads = {"num_attention_heads": shape.num_heads, "num_key_value_heads": shape.num_kv_heads}
            variant = family_of(fields).tensorrt or tensorrt.Variant()
            ranks = tensorrt.Ranks(self.files, {**fields.values, **sizes, **heads}, variant)
            identify = partial(_identity, digests, ranks.files, fields.values)
            return Checkpoint(name, ranks.tensors(), hidden_size, ranks.scheme, identify)
        named, stem = fields.get("transformers_weights"), settings.get("model_file_base_name")
        tensors, self.weight_files = weight_files.read(
            self.files,
            load_format,
            named=None if named is None else fields.check.text("transformers_weights", named),
            other_stems=[stem] if isinstance(stem, str) else [],
        )
        if self.files.find(_ADAPTER_CONFIG):
            logger.warning("%s also holds an adapter, which is not applied. To apply it, %s.", name, _AS_ADAPTER)
        if not settings and any(part.endswith((".qweight", ".weight_scale", ".weight_scale_inv")) for part in tensors):
            settings = self._separate_settings()
            scheme = read_scheme(settings, name)
        identify = partial(_identity, digests, self.weight_files, settings)
        return Checkpoint(name, tensors, hidden_size, scheme, identify, naming)

    def _separate_settings(self) -> Mapping[str, Any]:
        """Some quantisers write theirs to a file of their own."""
        for filename, method in _SETTINGS_FILES.items():
            if settings := self.files.json(filename):
                return {"quant_method": method, **settings}
        nested = self.files.json("hf_quant_config.json").get("quantization")
        return {"quant_method": "modelopt", **nested} if isinstance(nested, dict) else {}


class GgufFiles:
    """Nothing is downloaded until it is read."""

    def __init__(self, name: str, located: locate.Located) -> None:
        self._name = name
        self.located = located
        self._files_read: list[StoredFile] = []

    @cached_property
    def contents(self) -> Contents:
        return self._read(self.located)

    def mtp_contents(self) -> Contents | None:
        """Of the multi-token prediction head that is published beside the model, if there is one."""
        head = self.located.mtp_head()
        return self._read(head) if head else None

    def mmproj_contents(self, named: str | None) -> Contents | None:
        """Of the file that holds the model's tower, if there is one. `named` is the user's choice."""
        found = mmproj_files.find(self.located, self.contents.metadata, named)
        return self._read(found) if found else None

    def head_tensors(self, names: Mapping[str, str]) -> Tensors:
        """Of that head, or of one in the model's own file. `names` are a `DraftHead`'s."""
        read = partial(head_tensors, architecture=self._architecture, config=self.config(), names=names)
        return read(self.contents) or (read(beside) if (beside := self.mtp_contents()) else {})

    def _read(self, located: locate.Located) -> Contents:
        contents = read_contents(located.paths())
        self._files_read += contents.files
        return contents

    @property
    def tokenizer_files(self) -> dict[str, StoredFile]:
        return {"metadata": self.contents.files[0]}

    def check_unchanged(self) -> None:
        for file in self._files_read:
            file.check_unchanged()

    def find(self, filename: str) -> Path | None:
        """What lies beside the file may belong to any model."""
        return None

    @cached_property
    def _architecture(self) -> Architecture:
        """Asked for late, since a file of any architecture can lend its tokenizer."""
        return architecture_of(self.contents, GGUF_ARCHITECTURES)

    def preview_architecture(self) -> Architecture | None:
        """Of a file that has yet to be downloaded. It raises for an unknown one."""
        files, filename = self.located.files, self.located.filename
        if (named := architecture_in(files.preview(filename, _PREVIEW_BYTES))) is None:
            return None
        check = Checker(ModelError, f"In {filename} of {files.name}, ")
        return GGUF_ARCHITECTURES[check.choice("general.architecture", named, GGUF_ARCHITECTURES)]

    def config(self) -> dict[str, Any]:
        architecture = self._architecture
        return original_config(self.contents, architecture)

    def tokenizer(self) -> Tokenizer | None:
        return load_gguf_tokenizer(self.contents.metadata, str(self.contents.files[0].path))

    def generation_config(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        metadata = self.contents.metadata
        return sampling_defaults(self.contents) | {
            "eos_token_id": gguf_end_ids(metadata, tokenizer),
            "suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens"),
        }

    def checkpoint(self, fields: Fields, shape: Shape, load_format: str, digests: Digests) -> Checkpoint:
        contents = self.contents
        for kind, count in contents.widened.items():
            logger.info(
                "%s has no kernel, so its %d tensors are widened to %s. No value changes, but they take more memory.",
                *(kind.name, count, kind.format.values),
            )
        tensors = original_tensors(contents, self._architecture, self.config())
        pass_over(unknown_keys(contents, self._architecture), contents.files[0].path)
        identify = partial(_identity, digests, contents.files, {})
        return Checkpoint(self._name, tensors, shape.hidden.size, Scheme("gguf"), identify)


class OllamaFiles(GgufFiles):
    """A model in Ollama's store, with what its Modelfile adds."""

    def __init__(self, manifest: ollama.Manifest) -> None:
        super().__init__(manifest.name, _located_blob(modelfile.weights_blob(manifest)))
        self.manifest = manifest
        self._has_own_tower = False

    @cached_property
    def contents(self) -> Contents:
        contents = self._read(self.located)
        self._has_own_tower = ollama_layouts.translate(contents)
        return contents

    def tokenizer(self) -> Tokenizer | None:
        if (tokenizer := super().tokenizer()) is not None:
            modelfile.use_template(self.manifest, tokenizer)
        return tokenizer

    def mmproj_contents(self, named: str | None) -> Contents | None:
        if not named and (blobs := self.manifest.blobs("projector")):
            return self._read(_located_blob(blobs[0]))
        if not named and self.contents and self._has_own_tower:
            raise ModelError(
                f"Ollama keeps the tower of {self.manifest.name} in a layout that Headrace does not read. Name the "
                "model's mmproj file with the option mmproj, or pull the model from the hub."
            )
        return super().mmproj_contents(named)

    def generation_config(self, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
        own, listed = (
            dict(super().generation_config(tokenizer)),
            self.contents.metadata.get("tokenizer.ggml.eos_token_ids"),
        )
        own["eos_token_id"] += listed if isinstance(listed, list) else []
        return modelfile.generation_config(self.manifest, own, tokenizer)


def _located_blob(path: Path) -> locate.Located:
    return locate.Located(ModelFiles(str(path.parent)), path.name)


def ollama_manifest(name: str, download_dir: str | None) -> ollama.Manifest | None:
    """Of the model that `name` stands for, if that is Ollama's. A path comes first, and so does a cached repository."""
    stem, colon, _ = name.partition(":")
    if os.path.exists(os.path.expanduser(name)):
        return None
    if manifest := ollama.find_manifest(name):
        return manifest if colon or not os.path.exists(repository_folder(name, download_dir)) else None
    if colon and re.fullmatch(r"\w[\w.-]*", stem) and "/" not in name and not os.path.exists(stem):
        known = ", ".join(manifest.name for manifest in ollama.manifests())
        raise ModelError(
            f"{show(name)} is an Ollama name, but Ollama has {f'only {known}' if known else 'no models'} in "
            f"{' or '.join(map(str, ollama.stores()))}. Download it with `ollama pull`, set OLLAMA_MODELS if it lies "
            "elsewhere, or name a hub model, such as Qwen/Qwen3-8B-GGUF:Q4_K_M."
            + "".join(f" {notice}" for notice in ollama.closed_stores()),
            code="model_not_found",
        )
    return None


def _identity(digests: Digests, files: Sequence[StoredFile], settings: Mapping[str, Any]) -> str:
    """`settings` are those from elsewhere that say how the files' bytes become tensors."""
    return digest_of_fields([digests.of_files(files), settings])


def open_origin(
    name: str,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    token: str | None = None,
    load_format: str = "auto",
    markers: Sequence[str] = (),
) -> Folder | GgufFiles:
    """A folder or repository stands for its only GGUF model, unless it has weights in transformers' layout.

    A caller that wants something else than weights gives the files that would show it as `markers`.
    """
    if not revision and (manifest := ollama_manifest(name, download_dir)):
        return OllamaFiles(manifest)
    is_ollamas_spelling = not os.path.exists(os.path.expanduser(name)) and name != hub_name(name)
    if is_ollamas_spelling:
        name = hub_name(name)
    if located := locate.locate(name, revision=revision, download_dir=download_dir, token=token):
        return GgufFiles(name, located)
    files = ModelFiles(name, revision=revision, download_dir=download_dir, token=token)
    if markers:
        is_folder = any(map(files.find, markers))
    elif load_format == "gguf" or not (config := files.find("config.json")):
        is_folder = False
    else:  # many repositories of GGUF files keep the original's config.json
        is_folder = load_format != "auto" or weight_files.are_beside(config, files)
    takes_usual_type = is_ollamas_spelling and not is_folder and locate.of_type(locate.models_in(files), _USUAL_TYPE)
    located = None if is_folder else locate.choose(files, _USUAL_TYPE if takes_usual_type else "")
    return GgufFiles(name, located) if located else Folder(files)


def _refuse_layout(files: ModelFiles) -> NoReturn:
    """Says what a folder without config.json holds instead."""
    names = files.names()
    if _ADAPTER_CONFIG in names:
        base = files.json(_ADAPTER_CONFIG).get("base_model_name_or_path")
        raise ModelError(
            f"{files.name} has no config.json: it is an adapter. Load its base{f', {show(base)},' * bool(base)} "
            f"with enable_lora, and {_AS_ADAPTER}."
        )
    if "params.json" in names:
        raise ModelError(
            f"{files.name} has no config.json: its params.json is of its maker's own layout. "
            "Name the model's copy in transformers' layout, or a GGUF file of it."
        )
    if folders := weight_files.folders_with(names, "config.json"):
        raise ModelError(f"{files.name} has no config.json. {weight_files.offer(files, folders)}")
    files.refuse_missing("config.json")
