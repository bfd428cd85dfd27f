"""From a config to a program."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.models.blocks import Trunk
from headrace.models.config import Fields
from headrace.models.gpt_neox import GptNeox
from headrace.models.heads import Head, add_head
from headrace.models.llama import Llama
from headrace.models.qwen import Qwen
from headrace.models.qwen2 import Qwen2
from headrace.models.qwen3 import Qwen3
from headrace.models.qwen3_next import Qwen3Next, Qwen35, Qwen35Moe
from headrace.models.qwen_moe import Qwen2Moe, Qwen3Moe
from headrace.models.qwen_vl import Qwen2Vl, Qwen3Vl, Qwen3VlMoe
from headrace.program.builder import Builder
from headrace.program.program import Program


class Family(Protocol):
    def build(self, g: Builder) -> Trunk: ...


# By model_type.
FAMILIES: dict[str, Callable[[Fields], Family]] = {
    "gpt_neox": GptNeox,
    "llama": Llama,
    "qwen": Qwen,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen2_vl": Qwen2Vl,
    "qwen2_5_vl": Qwen2Vl,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3VlMoe,
    "qwen3_next": Qwen3Next,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
}
_WRAPPERS = ("llava_onevision", "qwen2_audio")  # whose text_config names the family
_OTHER_PARTS = ("visual.*", "vision_tower.*", "audio_tower.*", "multi_modal_projector.*", "image_newline", "mtp.*")
# By the end of a class name under `architectures`, the longest first.
_HEADS: dict[str, Head] = {
    "ForSequenceClassification": "classify",
    "ForConditionalGeneration": "generate",
    "ForProcessRewardModel": "step_reward",
    "ForRewardModel": "reward",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "Model": "embed",
}


def language_fields(config: Mapping[str, Any], origin: str) -> Fields:
    """The language model's fields, wherever the config nests them, with `model_type` one of FAMILIES."""
    outer = Fields(config, origin)
    text = outer.section("text_config")
    named = config.get("model_type") or _type_of_class(outer)
    family = str(text.get("model_type", "qwen2") if named in _WRAPPERS else named).removesuffix("_text")
    if family not in FAMILIES:
        _refuse(outer)
    tied = outer.flag("tie_word_embeddings", False) or text.get("tie_word_embeddings")
    shared = {"model_type": family, "tie_word_embeddings": tied, "architectures": config.get("architectures")}
    labels = {name: config[name] for name in ("id2label", "num_labels", "problem_type") if config.get(name)}
    return Fields({**config, **text, **labels, **shared}, origin)


def declared_head(fields: Fields) -> Head:
    for name in _class_names(fields):
        for ending, head in _HEADS.items():
            if name.endswith(ending):
                return head
    return _refuse(fields) if _class_names(fields) else "generate"


def build_program(fields: Fields, head: Head = "generate", label_ids: Sequence[int] = ()) -> tuple[Program, Trunk]:
    if fields.get("rope_interleaved"):
        fields.unsupported("rope_interleaved", "rotating neighbouring dimensions")
    g = Builder()
    g.skip(*_OTHER_PARTS, *(f"model.{pattern}" for pattern in _OTHER_PARTS))
    trunk = FAMILIES[fields.get("model_type")](fields).build(g)
    return g.finish(add_head(g, trunk, fields, head, label_ids)), trunk


def _class_names(fields: Fields) -> list[str]:
    if not isinstance(names := fields.get("architectures", []), list):
        fields.check.refuse("architectures", names, "a list")
    return list(map(str, names))


def _type_of_class(fields: Fields) -> str | None:
    stems = {name.partition("For")[0].lower().replace("_", "") for name in _class_names(fields)}
    return next((family for family in FAMILIES if family.replace("_", "") in stems), None)


def _refuse(fields: Fields) -> NoReturn:
    raise ModelError(
        f"{fields.origin} has model_type {show(fields.get('model_type'))} and architectures "
        f"{show(fields.get('architectures'))}, which Headrace does not run. It runs "
        f"{', '.join([*FAMILIES, *_WRAPPERS])}, as language models (such as Qwen2ForCausalLM), "
        "embedders, sequence classifiers and reward models."
    )
