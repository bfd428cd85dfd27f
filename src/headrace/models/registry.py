"""Finds the families, and goes from a config to a program."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from headrace import models
from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.models.blocks import Trunk
from headrace.models.config import Fields
from headrace.models.family import Family
from headrace.models.heads import Head, add_head
from headrace.models.qwen3 import RERANKER
from headrace.program.builder import Builder
from headrace.program.program import Program


def _declared_families() -> list[Family]:
    """Those in the FAMILIES of each file beside this one."""
    names = (module.name for module in pkgutil.iter_modules(models.__path__, f"{models.__name__}."))
    return [family for name in names for family in getattr(importlib.import_module(name), "FAMILIES", ())]


_DECLARED = _declared_families()
BY_MODEL_TYPE = {model_type: family for family in _DECLARED for model_type in family.model_types}
GGUF_ARCHITECTURES = {architecture.name: architecture for family in _DECLARED for architecture in family.gguf}
TENSORRT_VARIANTS = {family.model_types[0]: family.tensorrt for family in _DECLARED if family.tensorrt}
BARE_VOCABULARIES = [family.vocabulary for family in _DECLARED if family.vocabulary]
DEFAULT_RERANKER = RERANKER  # for a model that is told to classify, if its family has none
_WRAPPERS = {wrapper: family.model_types[0] for family in _DECLARED for wrapper in family.wrappers}
_OTHER_PARTS = (
    "visual.*",
    "vision_tower.*",
    "vision_model.*",
    "connector.*",
    "audio_tower.*",
    "multi_modal_projector.*",
    "image_newline",
    "mtp.*",
)
# By the end of a class name under `architectures`, the longest first.
_HEADS: dict[str, Head] = {
    "ForSequenceClassification": "classify",
    "ForConditionalGeneration": "generate",
    "ForTokenClassification": "token_classify",
    "ForProcessRewardModel": "step_reward",
    "ForRewardModel": "reward",
    "ForPreTraining": "embed",
    "ForMaskedLM": "embed",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "Model": "embed",
}


def language_fields(config: Mapping[str, Any], origin: str) -> Fields:
    """The language model's fields, wherever the config nests them, with `model_type` a key of BY_MODEL_TYPE."""
    outer = Fields(config, origin)
    text = outer.section("text_config")
    named = config.get("model_type") or _type_of_class(outer)
    if str(named) in _WRAPPERS:
        named = text.get("model_type", _WRAPPERS[str(named)])
    if (model_type := str(named).removesuffix("_text")) not in BY_MODEL_TYPE:
        _refuse(outer)
    tied = outer.flag("tie_word_embeddings", False) or text.get("tie_word_embeddings")
    if tied is None and config.get("tie_word_embeddings") is None and BY_MODEL_TYPE[model_type].ties_embeddings:
        tied = True
    shared = {"model_type": model_type, "tie_word_embeddings": tied, "architectures": config.get("architectures")}
    labels = {name: config[name] for name in ("id2label", "num_labels", "problem_type") if config.get(name)}
    return Fields({**config, **text, **labels, **shared}, origin)


def outer_type(config: Mapping[str, Any]) -> str:
    """Of the whole model, which for a multimodal one is not its language model's."""
    return str(config.get("model_type"))


def family_of(fields: Fields) -> Family:
    """`fields` come from `language_fields`."""
    return BY_MODEL_TYPE[fields.get("model_type")]


def declared_head(fields: Fields) -> Head:
    for name in _class_names(fields):
        for ending, head in _HEADS.items():
            if name.endswith(ending):
                return head
    return _refuse(fields) if _class_names(fields) else "generate"


def build_program(fields: Fields, head: Head = "generate", label_ids: Sequence[int] = ()) -> tuple[Program, Trunk]:
    if fields.get("rope_interleaved"):
        fields.unsupported("rope_interleaved", "rotating neighbouring dimensions")
    family = family_of(fields)
    g = Builder(cache_type=family.cache_type)
    g.skip(*_OTHER_PARTS, *(f"model.{pattern}" for pattern in _OTHER_PARTS))
    trunk = family.network(fields).build(g)
    return g.finish(add_head(g, trunk, fields, head, label_ids)), trunk


def _class_names(fields: Fields) -> list[str]:
    if not isinstance(names := fields.get("architectures", []), list):
        fields.check.refuse("architectures", names, "a list")
    return list(map(str, names))


def _type_of_class(fields: Fields) -> str | None:
    stems = {name.partition("For")[0].lower().replace("_", "") for name in _class_names(fields)}
    return next((model_type for model_type in BY_MODEL_TYPE if model_type.replace("_", "") in stems), None)


def _refuse(fields: Fields) -> NoReturn:
    raise ModelError(
        f"{fields.origin} has model_type {show(fields.get('model_type'))} and architectures "
        f"{show(fields.get('architectures'))}, which Headrace does not run. It runs "
        f"{', '.join([*BY_MODEL_TYPE, *_WRAPPERS])}, as language models (such as Qwen2ForCausalLM), "
        "embedders, classifiers and reward models."
    )
