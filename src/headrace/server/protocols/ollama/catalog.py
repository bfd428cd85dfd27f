"""The answers of /api/tags, /api/ps and /api/show. None of them loads a model's weights."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.loading.local_models import LocalModel, describe_model, find_local
from headrace.loading.model import Model
from headrace.loading.tokenization import Tokenization, load_tokenization
from headrace.server.hosting.collection import ModelCard
from headrace.server.hosting.names import match_name
from headrace.server.protocols.common import Json
from headrace.server.protocols.ollama.abilities import writing_abilities
from headrace.server.protocols.ollama.lines import timestamp
from headrace.weights.ollama import find_manifest

_NEVER = "2999-01-01T00:00:00Z"
_OLLAMA_NAMES = {"repetition_penalty": "repeat_penalty", "max_tokens": "num_predict"}
# Continue fills in the middle only if it finds this field's name in the template.
_SUFFIX_COMMENT = "{# The model takes a suffix, as with {{ .Suffix }} in Ollama's templates. -#}\n"


class _Traits(NamedTuple):
    """What only a model's tokenizer and config tell."""

    template: str
    abilities: list[str]
    defaults: Json
    sizes: Json


class Catalog:
    """Editors ask to be shown every model, so an unloaded one's tokenizer is read only once."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, _Traits]] = {}  # by name, with the digest of the files that were read

    def tags(self, cards: Sequence[ModelCard]) -> Json:
        """The newest first."""
        entries = []
        for card in cards:
            local = _local(card)
            dated = {"modified_at": timestamp(local.modified)}
            entries += [_entry(card, local, name) | dated for name in (*card.names, *card.adapters)]
        return {"models": sorted(entries, key=lambda entry: entry["modified_at"], reverse=True)}

    def running(self, cards: Sequence[ModelCard]) -> Json:
        """The one that will stay longest first."""
        entries = []
        for card in cards:
            if card.served:
                on_gpu = card.weight_bytes if card.options.device not in ("auto", "cpu") else 0
                state = {
                    "size": on_gpu or card.memory_bytes,
                    "size_vram": on_gpu,
                    "expires_at": _NEVER if card.expires_at is None else timestamp(card.expires_at),
                    "context_length": card.served.inputs.max_length,
                }
                entries.append(_entry(card, _local(card), card.name) | state)
        return {"models": sorted(entries, key=lambda entry: entry["expires_at"], reverse=True)}

    def show(self, card: ModelCard, asked: str) -> Json:
        name = match_name(asked, [*card.names, *card.adapters]) or card.name
        local = _local(card)
        traits = self._traits(card, name, local.digest)
        length = card.served.inputs.max_length if card.served else card.max_model_len
        parameters = _parameter_lines({"num_ctx": length} | traits.defaults)
        sizes = {"context_length": length} | traits.sizes
        manifest = find_manifest(local.location) if local.source == "ollama" else None
        layers = {key: getattr(manifest, key) for key in ("system", "license", "messages")} if manifest else {}
        return {
            "modelfile": "".join([f"FROM {_tagged(name)}\n", *(f"PARAMETER {line}\n" for line in parameters)]),
            "parameters": "\n".join(parameters),
            "template": traits.template,
            **{key: layer for key, layer in layers.items() if layer},
            "details": _details(card, local, name),
            "model_info": {
                "general.architecture": local.family,
                "general.basename": name,
                "general.parameter_count": local.num_parameters,
                **{f"{local.family}.{key}": size for key, size in sizes.items()},
            },
            "capabilities": [*card.capabilities, *traits.abilities],
            "modified_at": timestamp(local.modified),
        }

    def _traits(self, card: ModelCard, name: str, digest: str) -> _Traits:
        if card.served:
            return _traits_of(card.served.for_model(name).inputs.tokenization, card)
        if card.name not in self._known or self._known[card.name][0] != digest:
            self._known[card.name] = digest, _traits_of(load_tokenization(Model(card.options)), card)
        return self._known[card.name][1]


def _traits_of(tokenization: Tokenization, card: ModelCard) -> _Traits:
    facts, tokenizer = tokenization.model, tokenization.tokenizer
    abilities = writing_abilities(tokenization) if "completion" in card.capabilities else []
    template = (tokenizer and tokenizer.chat_template) or "{{ .Prompt }}"
    defaults = tokenization.sampling_defaults | tokenization.other_defaults
    shape, embeds = facts.shape, facts.task.head == "embed"
    sizes = {
        "embedding_length": facts.task.pooled_width(facts.output_width) if embeds else shape.hidden.size,
        "block_count": shape.num_layers,
        "attention.head_count": shape.num_heads,
        "attention.head_count_kv": shape.num_kv_heads,
        "vocab_size": tokenization.vocab_size,
    }
    return _Traits(_SUFFIX_COMMENT * ("insert" in abilities) + template, abilities, defaults, sizes)


def _parameter_lines(values: dict[str, Any]) -> list[str]:
    """One for each value of a list."""
    return [
        f"{_OLLAMA_NAMES.get(name, name):30} {json.dumps(one, ensure_ascii=False)}"
        for name, value in values.items()
        for one in (value if isinstance(value, list) else [value])
    ]


def _local(card: ModelCard) -> LocalModel:
    """A model whose files are not all there, as with dummy weights, is described by its name alone."""
    location = card.options.model
    try:
        if (path := Path(location).expanduser()).exists():
            return describe_model(path, card.name)
        found = find_local(location, card.options.download_dir)
    except OSError:  # it is being removed
        found = None
    digest = _digest(location)
    return found or LocalModel(
        name=card.name, source="path", path=path, location=location, num_bytes=0, modified=0, digest=digest
    )


def _entry(card: ModelCard, local: LocalModel, name: str) -> Json:
    return {
        "name": _tagged(name),
        "model": _tagged(name),
        "size": local.num_bytes,
        "digest": _digest(f"{local.digest} {name}") if name in card.adapters else local.digest,
        "details": _details(card, local, name),
    }


def _details(card: ModelCard, local: LocalModel, name: str) -> Json:
    return {
        "parent_model": _tagged(card.name) if name in card.adapters else "",
        "format": local.format,
        "family": local.family,
        "families": [local.family],
        "parameter_size": _rounded(local.num_parameters),
        "quantization_level": local.quantization,
        "context_length": card.max_model_len,
    }


def _tagged(name: str) -> str:
    """Open WebUI adds the tag to a name that has none, and then looks for it in the list."""
    return name if ":" in name else f"{name}:latest"


def _rounded(count: int) -> str:
    scale, letter = next((unit for unit in ((1e9, "B"), (1e6, "M")) if count >= unit[0]), (1e3, "K"))
    return f"{count / scale:.1f}{letter}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
