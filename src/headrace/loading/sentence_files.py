"""Reads the files that sentence-transformers saves beside a model."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

import numpy as np

from headrace.core.checks import show
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.options import MAX_TOKENS
from headrace.core.text_files import read_json, read_json_object
from headrace.core.weight import FLOAT_FORMATS
from headrace.loading.sentence_layers import ACTIVATIONS, Dense, Layer, LayerNorm, Normalize
from headrace.models.config import Fields
from headrace.text.vocabulary_files import FindFile
from headrace.weights import pytorch, safetensors
from headrace.weights.floats import Floats
from headrace.weights.stored import StoredFile

# Our name for each mode, and the end of its flag's name. Results are joined in this order.
POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_MODULES = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_TRANSFORMER_FILES = (  # its first versions had a name for each family
    *("sentence_bert_config.json", "sentence_roberta_config.json", "sentence_distilbert_config.json"),
    *("sentence_camembert_config.json", "sentence_xlm-roberta_config.json"),
)
_TASKS = ("feature-extraction", "sequence-classification", "text-generation", "any-to-any")
_LOGITS, _POOLED = "causal_logits", ("sentence_embedding", "scores")  # what a module may read
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# Keys of a module's config that change no result here.
_HARMLESS = {
    *("word_embedding_dimension", "embedding_dimension", "module_output_name", "unpad_inputs"),
    *("__version__", "requirements", "keep_in_fp32_modules"),
    *(f"pooling_mode_{flag}" for flag in POOLING_FLAGS.values()),
}
# And those among the keywords that it passes to transformers.
_HARMLESS_KEYWORDS = {
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache", "add_pooling_layer"),
    *("padding", "padding_side", "pad_to_multiple_of", "return_tensors", "truncation", "use_fast"),
}


@dataclass(frozen=True)
class Messages:
    """How texts go through the model's chat template."""

    variables: Mapping[str, Any]
    has_parts: bool  # whether a message's content is a list of parts, and not a string


@dataclass(frozen=True, kw_only=True)
class SentenceFiles:
    """The defaults are those of a model that has no such files."""

    is_present: bool = False
    is_cross_encoder: bool = False
    # Before the model.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lowers_case: bool = False
    max_length: int | None = None
    truncation_side: str = "right"
    messages: Messages | None = None
    # After it.
    modes: tuple[str, ...] = ()
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()  # without a last Normalize, which a request may turn off
    normalize: bool = False
    dimensions: int | None = None  # that are kept, after normalising
    similarity: str = "cosine"
    label_ids: tuple[int, ...] = ()  # of a language model that scores: any token for no, then that for yes
    activation: str | None = None  # of a cross-encoder's scores

    @property
    def digest(self) -> str:
        """Of all that changes results but for `modes` and `normalize`. It is empty if nothing does."""
        usual, hasher = vars(SentenceFiles()), hashlib.sha256()
        left_out = ("is_present", "modes", "normalize", "layers")
        changed = {name: value for name, value in vars(self).items() if name not in left_out and value != usual[name]}
        hasher.update(json.dumps(changed, sort_keys=True, default=vars).encode())
        for layer in self.layers:
            for name, part in vars(layer).items():
                if name != "origin":
                    hasher.update(part.tobytes() if isinstance(part, np.ndarray) else json.dumps(part).encode())
            hasher.update(b"\n")
        return hasher.hexdigest() if changed or self.layers else ""


def read_sentence_files(find: FindFile) -> SentenceFiles:
    if not (path := find("modules.json")):
        return SentenceFiles()
    modules = read_json(path, ModelError)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ModelError(f"{path} must hold a list of modules. Download it again.")
    files = _with_model_settings(with_tokenizer_settings(SentenceFiles(is_present=True), find), find)
    for module in modules:
        files = _Module(path, module, find).added_to(files)
    if files.layers and isinstance(files.layers[-1], Normalize):
        return replace(files, layers=files.layers[:-1], normalize=True)
    return files


def with_tokenizer_settings(files: SentenceFiles, find: FindFile) -> SentenceFiles:
    """Since its sixth version, sentence-transformers keeps a model's length only with its tokenizer."""
    return _with_lengths(files, _settings(find, "tokenizer_config.json"))


def activation_named(fields: Fields, name: str) -> str | None:
    """From a field that holds the full name of a class of PyTorch's."""
    if (given := fields.get(name)) is None:
        return None
    package, _, kind = str(given).rpartition(".")
    if not package.startswith("torch.") or kind not in ACTIVATIONS:
        fields.check.refuse(name, given, f"one of PyTorch's {', '.join(ACTIVATIONS)}")
    return kind


def _settings(find: FindFile, *filenames: str) -> Fields:
    """From the first of the files that is there."""
    path = next(filter(None, map(find, filenames)), None)
    return Fields(read_json_object(path, ModelError) if path else {}, str(path))


def _with_lengths(files: SentenceFiles, tokenizer: Fields) -> SentenceFiles:
    side = tokenizer.get("truncation_side", files.truncation_side)
    length = tokenizer.get("model_max_length")
    is_bounded = isinstance(length, int | float) and 1 <= length < MAX_TOKENS  # transformers writes 1e30 for no bound
    return replace(
        files,
        max_length=int(length) if is_bounded else files.max_length,
        truncation_side=tokenizer.check.choice("truncation_side", side, ("left", "right")),
    )


def _with_model_settings(files: SentenceFiles, find: FindFile) -> SentenceFiles:
    config = _settings(find, "config_sentence_transformers.json")
    check = config.check
    kind = check.choice(
        "model_type", config.get("model_type", "SentenceTransformer"), ("SentenceTransformer", "CrossEncoder")
    )
    prompts = {
        name: check.text(f"the prompt {show(name)}", "" if text is None else text)
        for name, text in config.section("prompts").items()
    }
    if default := config.get("default_prompt_name", ""):
        default = prompts[check.choice("default_prompt_name", default, prompts)]
    similarity = config.get("similarity_fn_name", "cosine")
    similarity = check.choice("similarity_fn_name", "dot" if similarity == "dot_product" else similarity, _SIMILARITIES)
    files = replace(
        files,
        is_cross_encoder=kind == "CrossEncoder",
        prompts=prompts,
        default_prompt=default or "",
        similarity=similarity,
        dimensions=config.size("truncate_dim") if config.get("truncate_dim") else None,
        activation=activation_named(config, "activation_fn"),
    )
    _note_unknown(config)
    return files


def _note_unknown(config: Fields) -> None:
    if unknown := sorted(config.values.keys() - config.asked - _HARMLESS):
        logger.info("Passing over %s in %s.", ", ".join(map(show, unknown)), config.origin)


def _refuse_others(config: Fields, name: str, keywords: Mapping[str, Any], honoured: Collection[str] = ()) -> None:
    for key in sorted(keywords.keys() - _HARMLESS_KEYWORDS - set(honoured)):
        config.unsupported(name, f"its {show(key)}")


class _Module:
    """One entry of modules.json."""

    def __init__(self, listing: Path, entry: Mapping[str, Any], find: FindFile) -> None:
        self._listing, self._find = listing, find
        self._folder = str(entry.get("path") or "")
        named = str(entry.get("type"))
        self._kind = named.rpartition(".")[2]
        if not named.startswith("sentence_transformers.") or self._kind not in _MODULES:
            raise ModelError(
                f"{listing} has the module {show(named)}, which Headrace does not implement. Use another model."
            )

    def added_to(self, files: SentenceFiles) -> SentenceFiles:
        if self._kind == "Dropout":
            return files
        if self._kind == "Transformer":
            config = _settings(self._find, *map(self._inside, _TRANSFORMER_FILES))
        else:
            config = _settings(self._find, self._inside("config.json"))
            if not config.values and self._kind != "Normalize":
                self._refuse_missing("config.json")
        match self._kind:
            case "Transformer":
                files = _with_transformer(files, config)
            case "Pooling":
                files = _with_pooling(files, config)
            case "LogitScore":
                names = ["false_token_id"] * (config.get("false_token_id") is not None) + ["true_token_id"]
                config.check.choice("module_input_name", config.get("module_input_name", _LOGITS), [_LOGITS])
                files = replace(files, label_ids=tuple(map(config.count, names)))
            case _ if files.modes:
                config.check.choice("module_input_name", config.get("module_input_name", _POOLED[0]), _POOLED)
                files = replace(files, layers=(*files.layers, self._layer(config)))
            case "Dense" | "LayerNorm":
                raise ModelError(
                    f"{self._listing} has a {self._kind} module before any Pooling, which Headrace does not "
                    "implement. Use another model."
                )
        _note_unknown(config)
        return files

    def _layer(self, config: Fields) -> Layer:
        if self._kind == "Normalize":
            return Normalize()
        if self._kind == "LayerNorm":
            shape = (config.size("dimension"),)
            return LayerNorm(config.origin, *self._tensors({"norm.weight": shape, "norm.bias": shape}).values())
        outputs, inputs = config.size("out_features"), config.size("in_features")
        has_residual = config.flag("use_residual", False)
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
        if config.flag("bias", True):
            shapes["linear.bias"] = (outputs,)
        if has_residual and outputs != inputs:
            shapes["residual.weight"] = (outputs, inputs)
        activation, tensors = activation_named(config, "activation_function") or "Tanh", self._tensors(shapes)
        weight, bias, residual = tensors["linear.weight"], tensors.get("linear.bias"), tensors.get("residual.weight")
        return Dense(config.origin, weight, bias, activation, has_residual, residual)

    def _tensors(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Floats]:
        if path := self._find(self._inside("model.safetensors")):
            stored = safetensors.read_file(StoredFile(path))
        elif path := self._find(self._inside("pytorch_model.bin")):
            stored = pytorch.read_file(StoredFile(path))
        else:
            self._refuse_missing("model.safetensors")
        found = {name: tensor.shape for name, tensor in stored.items()}
        if found != shapes or not all(tensor.dtype in FLOAT_FORMATS for tensor in stored.values()):
            raise ModelError(
                f"{path} has the tensors {show(found)}, but its config.json calls for floats of the shapes "
                f"{show(dict(shapes))}. Download the model again."
            )
        tensors = {name: stored[name].whole().astype(np.float32) for name in shapes}
        if not all(np.isfinite(values).all() for values in tensors.values()):
            raise ModelError(f"{path} has values that are not finite. Download the model again.")
        return tensors

    def _inside(self, filename: str) -> str:
        return str(PurePosixPath(self._folder, filename))

    def _refuse_missing(self, filename: str) -> NoReturn:
        raise ModelError(
            f"{self._listing} names {show(self._folder)} for its {self._kind} module, whose {filename} is missing. "
            "Download it again."
        )


def _with_transformer(files: SentenceFiles, config: Fields) -> SentenceFiles:
    config.check.choice("transformer_task", config.get("transformer_task", _TASKS[0]), _TASKS)
    for name in ("query_length", "document_length", "query_expansion", "tokenizer_name_or_path"):
        if config.get(name):
            config.unsupported(name, "that setting")
    for name in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        _refuse_others(config, name, config.section(name))
    if config.get("max_seq_length") is not None:
        files = replace(files, max_length=min(MAX_TOKENS, config.size("max_seq_length", high=1 << 128)))
    for name in ("tokenizer_args", "processor_kwargs"):
        _refuse_others(config, name, config.section(name), ("model_max_length", "truncation_side"))
        files = _with_lengths(files, Fields(config.section(name), config.origin))
    processing = Fields(config.section("processing_kwargs"), config.origin)
    text = {**processing.section("text"), **processing.section("common")}
    _refuse_others(config, "processing_kwargs", text, ("max_length",))
    files = _with_lengths(files, Fields({"model_max_length": text.get("max_length")}, config.origin))
    modalities = Fields(config.section("modality_config"), config.origin)
    if message := modalities.section("message"):
        files = replace(
            files, messages=Messages(processing.section("chat_template"), message.get("format") == "structured")
        )
    return replace(files, lowers_case=config.flag("do_lower_case", False))


def _with_pooling(files: SentenceFiles, config: Fields) -> SentenceFiles:
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    aliases = {flag: mode for mode, flag in POOLING_FLAGS.items()}
    modes = [
        config.check.choice("the pooling mode", aliases.get(str(mode), mode), POOLING_FLAGS)
        for mode in (named if isinstance(named, list) else [named])
    ]
    return replace(files, modes=tuple(modes), pools_prompt=config.flag("include_prompt", True))
