"""What a model is for: generating, or one of the tasks that pool its outputs."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.core.checks import show
from headrace.core.errors import ModelError, OptionError, RequestError
from headrace.core.options import EngineOptions
from headrace.core.pooler_config import PoolerConfig, sequence_mode
from headrace.core.text_files import read_json, read_json_object
from headrace.models.config import Fields
from headrace.models.family import Reranker
from headrace.models.heads import Head
from headrace.models.registry import DEFAULT_RERANKER, declared_head, family_of
from headrace.text.tokenizer_files import FindFile
from headrace.weights.hub import repository_of

_ABILITIES: dict[Head, tuple[str, ...]] = {
    "generate": ("generate",),
    "embed": ("embed", "score"),
    "classify": ("classify", "score"),
    "yes_no": ("score", "classify"),
    "reward": ("reward", "classify", "score"),
    "step_reward": ("reward", "classify"),
}
# sentence-transformers' flags, in the order in which it joins their results.
_POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Task:
    head: Head
    modes: tuple[str, ...] = ("lasttoken",)  # how a prompt's rows are pooled
    normalize: bool = True
    label_tokens: tuple[str, ...] = ()  # of a yes_no head
    reranker: Reranker | None = None  # whose prompt wraps each query and document

    def require(self, ability: str) -> None:
        if ability not in (abilities := _ABILITIES[self.head]):
            remedy = (
                "Load it with runner='pooling' to embed with it" if self.head == "generate" else "Use another model"
            )
            if ability == "generate" and self.head in ("embed", "yes_no"):
                remedy = "If it is a language model, load it with runner='generate'"
            raise RequestError(f"This model cannot {ability}: it can {' and '.join(abilities)}. {remedy}.")


def choose_task(options: EngineOptions, fields: Fields, find: FindFile) -> Task:
    task, config = _models_task(options, fields, find), options.pooler
    if config != PoolerConfig() and task.head == "generate":
        raise OptionError(f"{options.model} generates, so pooler_config has no use. Add runner='pooling' to embed.")
    mode = sequence_mode(config)
    if mode == "mean" and "reward" in task.head:  # the mean would have to come before the head, which is not linear
        raise OptionError("A reward model's outputs cannot be pooled by MEAN. Leave that out of pooler_config.")
    normalize = next(value for value in (config.normalize, config.use_activation, task.normalize) if value is not None)
    return replace(task, modes=(mode,) if mode else task.modes, normalize=normalize)


def _models_task(options: EngineOptions, fields: Fields, find: FindFile) -> Task:
    head, causal = declared_head(fields), fields.flag("is_causal", True)
    if options.runner == "generate":
        if head not in ("generate", "embed") or not causal:
            raise OptionError(
                f"{options.model} cannot generate: it has no causal language model's head. Leave runner out."
            )
        return Task("generate")
    if options.convert != "embed":
        if tokens := fields.get("classifier_from_token"):
            if not (isinstance(tokens, list) and len(tokens) == 2 and all(isinstance(token, str) for token in tokens)):
                fields.check.refuse("classifier_from_token", tokens, 'two tokens, such as ["no", "yes"]')
            return Task("yes_no", label_tokens=tuple(tokens))
        if head not in ("generate", "embed"):
            return Task(head)
        reranker = family_of(fields).reranker
        is_named_so = head == "generate" and reranker is not None and _has_in_name(options.model, reranker.name_part)
        if options.convert == "classify" or is_named_so:
            reranker = reranker or DEFAULT_RERANKER
            return Task("yes_no", label_tokens=reranker.label_tokens, reranker=reranker)
    if embedding := sentence_transformers_task(find):
        return embedding
    if mode := fields.get("pooling_mode"):
        return Task("embed", (fields.check.choice("pooling_mode", mode, _POOLING_FLAGS),))
    return Task("embed" if options.runner == "pooling" or options.convert == "embed" or not causal else head)


def _has_in_name(model: str, part: str) -> bool:
    """Whether `part` is in the model's own name, as against its owner's or that of a folder above it."""
    path = Path(os.path.abspath(model) if os.path.isdir(model) else model)
    if part not in str(path).lower():  # which spares other models a scan of the hub's cache
        return False
    return part in Path(repository_of(path) or path).name.lower()


def sentence_transformers_task(find: FindFile) -> Task | None:
    if not (path := find("modules.json")):
        return None
    modules = read_json(path, ModelError)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelError(f"{path} must hold a list of modules. Download it again.")
    stages = {str(module.get("type")).rpartition(".")[2]: str(module.get("path")) for module in modules}
    if unknown := stages.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"{path} has the module {show(min(unknown))}, which Headrace does not implement. Use another model."
        )
    if "Pooling" not in stages:
        return Task("embed")
    if not (config_path := find(f"{stages['Pooling']}/config.json")):
        raise ModelError(f"{path} names {show(stages['Pooling'])}, whose config.json is missing. Download it again.")
    pooling = Fields(read_json_object(config_path, ModelError), str(config_path))
    named = pooling.get("pooling_mode") or [
        mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")
    ]
    listed = named if isinstance(named, list) and named else [named]
    aliases = {flag: mode for mode, flag in _POOLING_FLAGS.items()}
    modes = [pooling.check.choice("the pooling mode", aliases.get(str(mode), mode), _POOLING_FLAGS) for mode in listed]
    return Task("embed", tuple(modes), "Normalize" in stages)
