"""What a model is for: generating, or one of the tasks that pool its outputs."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from headrace.core.errors import OptionError, RequestError
from headrace.core.options import EngineOptions
from headrace.core.pooler_config import PoolerConfig, sequence_mode
from headrace.loading.sentence_files import (
    POOLING_FLAGS,
    SentenceFiles,
    activation_named,
    read_sentence_files,
    with_tokenizer_settings,
)
from headrace.models.config import Fields
from headrace.models.family import Reranker
from headrace.models.heads import Head
from headrace.models.registry import DEFAULT_RERANKER, declared_head, family_of
from headrace.text.vocabulary_files import FindFile
from headrace.weights.hub import repository_of

_ABILITIES: dict[Head, tuple[str, ...]] = {
    "generate": ("generate",),
    "embed": ("embed", "score"),
    "classify": ("classify", "score"),
    "classify_pooled": ("classify", "score"),
    "token_classify": ("classify tokens",),
    "yes_no": ("score", "classify"),
    "reward": ("reward", "classify", "score"),
    "step_reward": ("reward", "classify"),
}


@dataclass(frozen=True)
class Task:
    head: Head
    modes: tuple[str, ...] = ("lasttoken",)  # how a prompt's rows are pooled
    normalize: bool = True
    label_tokens: tuple[str | int, ...] = ()  # of a yes_no head: as they are spelled, or their ids
    reranker: Reranker | None = None  # whose prompt wraps each query and document
    activation: str | None = None  # of a classifier's scores, if its files name one
    files: SentenceFiles = field(default_factory=SentenceFiles)

    def require(self, ability: str) -> None:
        if ability not in (abilities := _ABILITIES[self.head]):
            remedy = (
                "Load it with runner='pooling' to embed with it" if self.head == "generate" else "Use another model"
            )
            if ability == "generate" and self.head in ("embed", "yes_no"):
                remedy = "If it is a language model, load it with runner='generate'"
            if self.head == "token_classify":
                remedy = "Call encode, or /pooling"
            raise RequestError(f"This model cannot {ability}: it can {' and '.join(abilities)}. {remedy}.")

    def pooled_width(self, row_width: int) -> int:
        """That of a prompt's one result, where each row of the model's output has `row_width` values."""
        width = row_width * len(self.modes)
        for layer in self.files.layers:
            width = layer.width_after(width)
        return width


def choose_task(options: EngineOptions, fields: Fields, find: FindFile) -> Task:
    task, config = _models_task(options, fields, find), options.pooler
    if family_of(fields).only_transcribes:
        _check_transcriber(options)
        task = Task("generate")
    if config != PoolerConfig() and task.head == "generate":
        raise OptionError(f"{options.model} generates, so pooler_config has no use. Add runner='pooling' to embed.")
    mode = sequence_mode(config)
    # The mean would have to come before the head, which is not linear.
    if mode == "mean" and "reward" in task.head:
        raise OptionError("A reward model's outputs cannot be pooled by MEAN. Leave that out of pooler_config.")
    if mode == "mean" and task.head == "classify" and family_of(fields).is_encoder:
        raise OptionError("This classifier's outputs cannot be pooled by MEAN. Leave that out of pooler_config.")
    normalize = next(value for value in (config.normalize, config.use_activation, task.normalize) if value is not None)
    return replace(task, modes=(mode,) if mode else task.modes, normalize=normalize)


def _check_transcriber(options: EngineOptions) -> None:
    speculation = options.speculation
    conflicts = {
        "runner and convert": options.runner == "pooling" or options.convert in ("embed", "classify"),
        "speculative_config, since a draft model would not hear the sound": speculation and speculation.model,
        "enable_lora, and merge the adapter into the model, whose encoder takes none": options.enable_lora,
    }
    for name in (name for name, is_given in conflicts.items() if is_given):
        raise OptionError(f"{options.model} can only transcribe. Leave out {name}.")


def _models_task(options: EngineOptions, fields: Fields, find: FindFile) -> Task:
    head, is_encoder = declared_head(fields), family_of(fields).is_encoder
    causal = not is_encoder and fields.flag("is_causal", True)
    if options.runner == "generate":
        if head not in ("generate", "embed") or not causal:
            raise OptionError(
                f"{options.model} cannot generate: it has no causal language model's head. Leave runner out."
            )
        return Task("generate")
    files = read_sentence_files(find)
    if is_encoder and not files.is_present:
        files = with_tokenizer_settings(files, find)
    if options.convert != "embed" and (scorer := _scoring_task(options, fields, head, files)):
        return scorer
    if files.is_cross_encoder:  # which is being converted, so what it does with its scores does not apply
        files = replace(files, modes=(), layers=(), prompts={}, default_prompt="", messages=None)
    if files.modes:
        return Task("embed", files.modes, files.normalize, files=files)
    if mode := fields.get("pooling_mode"):
        return Task("embed", (fields.check.choice("pooling_mode", mode, POOLING_FLAGS),), files=files)
    if is_encoder:  # as sentence-transformers does with a model that it has no files for
        return Task("embed", ("mean",), normalize=False, files=files)
    pools = files.is_present or options.runner == "pooling" or options.convert == "embed" or not causal
    return Task("embed" if pools else head, files=files)


def _scoring_task(options: EngineOptions, fields: Fields, head: Head, files: SentenceFiles) -> Task | None:
    family = family_of(fields)
    activation = (
        files.activation
        or activation_named(Fields(fields.section("sentence_transformers"), fields.origin), "activation_fn")
        or activation_named(fields, "sbert_ce_default_activation_function")
    )
    if files.is_cross_encoder and files.modes:
        return Task("classify_pooled", files.modes, activation=activation, files=files)
    if not files.is_cross_encoder:  # any files are those of the embedder that it was trained from
        files = SentenceFiles(max_length=files.max_length) if files.is_present else files
    reranker = family.reranker or DEFAULT_RERANKER
    is_original = fields.flag("is_original_qwen3_reranker", False)
    if tokens := fields.get("classifier_from_token"):
        if not (isinstance(tokens, list) and len(tokens) == 2 and all(isinstance(token, str) for token in tokens)):
            fields.check.refuse("classifier_from_token", tokens, 'two tokens, such as ["no", "yes"]')
        if not family.is_encoder:
            return Task("yes_no", label_tokens=tuple(tokens), reranker=reranker if is_original else None, files=files)
        fields.check.refuse("classifier_from_token", tokens, "left out for an encoder")
    if head not in ("generate", "embed"):
        return Task(head, ("cls",) if family.is_encoder else ("lasttoken",), activation=activation, files=files)
    if family.is_encoder:
        if options.convert == "classify":
            raise OptionError(f"{options.model} has no classifier's head. Leave convert out, and it will embed.")
        return None
    is_named_so = head == "generate" and family.reranker and _has_in_name(options.model, reranker.name_part)
    if files.label_ids and not is_named_so:
        return Task("yes_no", label_tokens=files.label_ids, activation=activation, files=files)
    if options.convert == "classify" or is_named_so or is_original:
        return Task("yes_no", label_tokens=reranker.label_tokens, reranker=reranker, files=files)
    return None


def _has_in_name(model: str, part: str) -> bool:
    """Whether `part` is in the model's own name, as against its owner's or that of a folder above it."""
    path = Path(os.path.abspath(model) if os.path.isdir(model) else model)
    if part not in str(path).lower():  # which spares other models a scan of the hub's cache
        return False
    return part in Path(repository_of(path) or path).name.lower()
