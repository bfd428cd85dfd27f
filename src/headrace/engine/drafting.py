"""Sets up speculative decoding: the draft model, if there is one, and what a step is expected to cost."""

import math
from dataclasses import replace

from headrace.core.errors import OptionError
from headrace.core.speculation import Speculation
from headrace.core.weight import ROTATED_FORMATS
from headrace.loading.model import Model
from headrace.program import ops
from headrace.program.program import Program, multiply_adds
from headrace.scheduler.ngram import NgramDrafter
from headrace.scheduler.speculation import Drafter, Speculator, StepCost

# Estimated for two AVX2 cores: the multiply-adds that fit in a step's fixed time, and StepCost.ridge by format.
_OVERHEAD_PRODUCTS = 2e7
_INTEGER_RIDGE, _FLOAT_RIDGE = 2.6, 5.0
# The user has chosen the draft model, so even a costly one is used while it is nearly always right.
_MAX_DRAFT_COST = 0.35


def open_draft_model(target: Model, speculation: Speculation) -> Model | None:
    options = target.options
    if target.task.head != "generate":
        raise OptionError(f"{options.model} does not generate, so it cannot speculate. Leave speculative_config out.")
    if speculation.model is None:
        return None
    draft = Model(
        replace(
            options,
            model=speculation.model,
            revision=speculation.revision,
            quantization=speculation.quantization
            or (options.quantization if options.quantization in ROTATED_FORMATS else None),
            load_format="dummy" if options.load_format == "dummy" else "auto",
            runner="generate",
            tokenizer=None,
            tokenizer_revision=None,
            hf_overrides=None,
            enable_lora=False,
            max_model_len=speculation.max_model_len,
        )
    )
    if draft.tokenizer is not None and target.tokenizer is not None:
        common = range(min(draft.tokenizer.vocab_size, target.tokenizer.vocab_size))
        sample = common[:: max(1, len(common) // 1000)]
        if draft.tokenizer.convert_ids_to_tokens(sample) != target.tokenizer.convert_ids_to_tokens(sample):
            raise OptionError(
                f"The draft model {speculation.model} has another vocabulary than {options.model}. "
                "Name a smaller model of the same family in speculative_config, or use the method 'ngram'."
            )
    return draft


def new_speculator(speculation: Speculation, model: Drafter | None, program: Program, num_threads: int) -> Speculator:
    lengths = speculation.num_speculative_tokens, speculation.prompt_lookup_min, speculation.prompt_lookup_max
    return Speculator(
        model or NgramDrafter(*lengths), _step_cost(program, num_threads), speculation.disable_by_batch_size
    )


def _step_cost(program: Program, num_threads: int) -> StepCost:
    shared = [op.weight for op in program.ops if isinstance(op, ops.Linear)]
    # Another row mostly needs other experts, so reading theirs hides no arithmetic.
    ridge = sum(math.prod(weight.shape) * (_INTEGER_RIDGE if weight.is_integer else _FLOAT_RIDGE) for weight in shared)
    total, crowding = (
        multiply_adds(program.ops),
        max(1.0, math.sqrt(num_threads / 2)),
    )  # cores outgrow memory's bandwidth
    return StepCost(_OVERHEAD_PRODUCTS / total, crowding * ridge / total, feeds_twice=program.state_bytes > 0)


def draft_cost(draft: Program, target: Program, num_threads: int) -> float:
    ours, theirs = (_step_cost(program, num_threads)(1) * multiply_adds(program.ops) for program in (draft, target))
    return min(_MAX_DRAFT_COST, ours / theirs)
