"""All that is known of a model without reading its weights."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import normalizers

from headrace.core.checks import show
from headrace.core.errors import ModelError, OptionError
from headrace.core.options import MAX_TOKENS, QUANTIZATION_METHODS, EngineOptions
from headrace.core.weight import Weight
from headrace.loading import download_fit
from headrace.loading.hf_overrides import apply_overrides, check_override_names
from headrace.loading.model_facts import ModelFacts
from headrace.loading.model_task import choose_task
from headrace.loading.readers import Folder, GgufFiles, open_origin
from headrace.models.config import Fields
from headrace.models.heads import HEAD_SCOPES
from headrace.models.registry import build_program, family_of, language_fields, outer_type
from headrace.program import ops
from headrace.program.passes import without_spans
from headrace.text.tokenizer import Tokenizer
from headrace.weights.cache import WeightCache
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.files import ModelFiles
from headrace.weights.identity import Digests
from headrace.weights.tensor import Tensor

if TYPE_CHECKING:
    from headrace.weights.adapters.modules import Targets
    from headrace.weights.snapshot import Snapshot

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


class Model:
    """A checkpoint's files, config and program. `module` is a transformers model that stands in for the files."""

    def __init__(self, options: EngineOptions, module: Any = None, *, digests: Digests | None = None) -> None:
        self.options = options
        self.digests = digests or Digests(WeightCache.of(options))
        self.has_weight_files = module is None and options.load_format != "dummy"
        self.snapshot: Snapshot | None = None  # whose weights take the place of its own
        self._original: Model | None = None  # if it has a snapshot
        if module is None:
            self.origin = open_origin(
                options.model,
                revision=options.revision,
                download_dir=options.download_dir,
                token=options.hf_token,
                load_format=options.load_format,
            )
        elif options.num_ranks * options.data_parallel_size > 1 or options.distributed_executor_backend == "ray":
            raise OptionError(
                "Ranks and replicas cannot read a model that is in this process's memory. Save it, and name its folder."
            )
        else:
            self.origin = Folder(ModelFiles(options.model), module)
        self._tokenizer_origin = self.origin
        if isinstance(self.origin, GgufFiles):  # whose config is in the same file as its weights
            download_fit.check_gguf(self.origin, options)
        outer = Fields(self.origin.config(), self.described("config.json"))
        original = {**outer.section("thinker_config"), **outer.values}  # Some nest the whole model one level down.
        overrides = json.loads(options.hf_overrides or "{}")
        config = apply_overrides(original, overrides)
        self.fields = language_fields(config, outer.origin)
        self.outer_type = outer_type(config)
        self.family = family_of(self.fields)
        self.task = choose_task(options, self.fields, self.origin.find)
        # A language model that hf_overrides have made a classifier gets its head from each request's adapter.
        was_classifier = "SequenceClassification" in str(original.get("architectures"))
        self.lacks_head = options.enable_lora and self.task.head == "classify" and not was_classifier
        self._build()
        check_override_names(overrides, original, self.fields.asked)
        self.task.pooled_width(self.program.output.width)  # which checks that any layers after the pooling fit
        usual_length = min(self.rotary.context_length, self.task.files.max_length or MAX_TOKENS)
        self.max_model_len = options.max_model_len or usual_length
        if self.max_model_len <= self.program.num_encoded_rows:  # vLLM's users count only the decoder's own tokens
            self.max_model_len += self.program.num_encoded_rows
        if self.max_model_len > (MAX_TOKENS if self.rotary.extends else self.rotary.context_length):
            remedy = "" if self.family.is_encoder else ", or add a rope scaling with hf_overrides"
            raise OptionError(
                f"max_model_len is {self.max_model_len}, but the context of {options.model} is "
                f"{self.rotary.context_length} tokens. Lower it{remedy}."
            )

    def _build(self) -> None:
        label_ids = list(map(self.token_id, self.task.label_tokens))
        program, trunk = build_program(self.fields, self.task.head, label_ids)
        self.program = without_spans(program) if self.options.language_model_only else program
        self.shape, self.rotary = trunk.shape, trunk.rotary

    def with_weights(self, snapshot: "Snapshot | None") -> "Model":
        """The same model, tokenizer and task. A snapshot's config may differ in what the front end does not know of."""
        if self._original:
            return self._original.with_weights(snapshot)
        if snapshot is None:
            return self
        other = copy.copy(self)
        other.snapshot, other._original, other.has_weight_files = snapshot, self, True
        other.options = replace(self.options, load_format="auto")
        if (config := snapshot.description.config) is not None:
            other.fields = Fields(config, f"the config of {snapshot.description.name}")
            other._build()
            ours, theirs = self._outline(), other._outline()
            if differing := [name for name in ours if ours[name] != theirs[name]]:
                raise ModelError(
                    f"{snapshot.description.name} differs from {self.options.model} in its {differing[0]}. "
                    "Give weights of the same architecture, or load that model anew."
                )
        return other

    def _outline(self) -> dict[str, object]:
        length = self.max_model_len
        return {
            "family": self.family.model_types,
            "tensors' names or shapes": {weight.name: weight.stored_shape for weight in self.program.weights},
            "kinds of attention": (self.program.block_groups, self.program.is_causal),
            "context length": min(length, self.rotary.context_length),
            "rope scaling": self.rotary.for_prompt(length),
        }

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts(
            options=self.options,
            fields=self.fields,
            task=self.task,
            shape=self.shape,
            rotary=self.rotary,
            pooler_config=self.options.pooler,
            max_model_len=self.max_model_len,
            output_width=self.program.output.width,
            lacks_head=self.lacks_head,
            adapter_targets=self.adapter_targets if self.options.enable_lora else None,
        )

    @cached_property
    def adapter_targets(self) -> "Targets":
        from headrace.weights.adapters.modules import Targets

        program = self.program
        return Targets(
            {module: weight.stored_shape for op in program.ops for module, weight in op.modules.items()},
            next(op.module for op in program.ops if isinstance(op, ops.Embed)),
            frozenset(op.module for op in program.ops if isinstance(op, ops.Linear) and op.bias),
            program.skipped,
            self.options.max_lora_rank,
            self.family.naming,
        )

    def described(self, filename: str) -> str:
        """Where settings that such a file holds have come from."""
        return f"{filename if isinstance(self.origin, Folder) else 'the metadata'} of {self.options.model}"

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        tokenizer = self._read_tokenizer()
        if tokenizer is not None and self.task.files.lowers_case:
            backend = tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return tokenizer

    def _read_tokenizer(self) -> Tokenizer | None:
        options = self.options
        if not (options.tokenizer or options.tokenizer_revision):
            return self.origin.tokenizer()
        name = options.tokenizer or options.model
        origin = self._tokenizer_origin = open_origin(
            name,
            revision=options.tokenizer_revision or (options.revision if name == options.model else None),
            download_dir=options.download_dir,
            token=options.hf_token,
            markers=_TOKENIZER_FILES,
        )
        if (tokenizer := origin.tokenizer()) is not None:
            return tokenizer
        if isinstance(origin, Folder):
            origin.files.refuse_missing("tokenizer.json")
        raise ModelError(f"{name} holds no tokenizer. Name another.")

    @property
    def tokenizer_identity(self) -> dict[str, str]:
        """A digest of each file that the tokenizer was read from."""
        files = {} if self.tokenizer is None else self._tokenizer_origin.tokenizer_files
        return {name: self.digests.of_files([file]) for name, file in files.items()}

    @cached_property
    def text_fields(self) -> dict[str, object]:
        """What the fingerprint has of its text. They are kept, since a trainer may later write over the files.

        Empty if the files are damaged. Only tools that measure a model on token ids get this far with such files.
        """
        try:
            generation_config = self.origin.generation_config(self.tokenizer)
        except ModelError:
            return {}
        overrides = json.loads(self.options.override_generation_config or "{}")
        return {
            "tokenizer": self.tokenizer_identity,
            "end_tokens": [config.get("eos_token_id") for config in (generation_config, overrides)],
        }

    def check_unchanged(self) -> None:
        """Call it after the last read. It raises unless all that was read is of one version of the model."""
        if self.snapshot:
            return
        self.origin.check_unchanged()
        self._tokenizer_origin.check_unchanged()

    def token_id(self, token: str | int) -> int:
        token_id = token if isinstance(token, int) else None
        if isinstance(token, str) and self.tokenizer is not None:
            token_id = self.tokenizer.convert_tokens_to_ids(token)
        if token_id is None or token_id >= self.fields.size("vocab_size", MAX_TOKENS):
            raise ModelError(
                f"{self.options.model} needs the token {show(token)}, which its tokenizer lacks. Name another."
            )
        return int(token_id)

    def check_token_ids(self, sequences: Iterable[Sequence[int]]) -> None:
        if (largest := max(map(max, sequences))) >= self.shape.vocab.size:
            raise ModelError(
                f"The tokenizer gives the id {largest}, but {self.options.model} has {self.shape.vocab.size} tokens. "
                "Use the model's own tokenizer."
            )

    @property
    def absent_weights(self) -> list[Weight]:
        """Those that its checkpoint need not have, since each request's adapter brings them."""
        return [weight for weight in self.program.weights if weight.name.startswith(HEAD_SCOPES)] * self.lacks_head

    def open_checkpoint(self) -> Checkpoint:
        options = self.options
        if self.snapshot:
            return with_zeros(self.snapshot.open(), self.absent_weights)
        if isinstance(self.origin, Folder) and self.has_weight_files:
            download_fit.check_checkpoint(self.origin.files, self.fields, self.program, options)
        checkpoint = self.origin.checkpoint(self.fields, self.shape, options.load_format, self.digests)
        checkpoint = with_zeros(checkpoint, self.absent_weights)
        found = checkpoint.scheme.method
        if QUANTIZATION_METHODS.get(options.quantization or "", found) != found:
            remedy = (
                "Leave it out" if found else "Use 'int8' or 'int4', or make such a checkpoint with `headrace quantize`"
            )
            raise OptionError(
                f"quantization is {show(options.quantization)}, but {options.model} is "
                f"{f'a {found} checkpoint' if found else 'not quantised'}. {remedy}."
            )
        return checkpoint


def with_zeros(checkpoint: Checkpoint, weights: Iterable[Weight]) -> Checkpoint:
    """For those of them that it lacks."""
    for weight in weights:
        checkpoint.tensors.setdefault(weight.name, _zeros(weight.stored_shape))
    return checkpoint


def _zeros(shape: tuple[int, ...]) -> Tensor:
    return Tensor("float32", shape, lambda _, count: np.zeros((count, *shape[1:]), np.float32))
