"""Sets up speculative decoding: with a draft model, with the model's own head, or with n-grams."""

from dataclasses import replace

from headrace.core.checks import show
from headrace.core.errors import OptionError
from headrace.core.speculation import DEFAULT_SPECULATION
from headrace.core.weight import ROTATED_FORMATS
from headrace.loading.model import Model
from headrace.scheduler.best_drafter import BestDrafter
from headrace.scheduler.cost import StepCost, Work
from headrace.scheduler.ngram import NgramDrafter
from headrace.scheduler.recent_text import RecentText
from headrace.scheduler.speculation import Drafter, Speculator, StateReader

# Where the user has chosen a draft model or a head, even a costly one is used while it is nearly always right.
MAX_DRAFT_COST = 0.35


def open_draft_model(target: Model) -> Model | None:
    options = target.options
    if not (speculation := options.speculation):
        return None
    if target.task.head != "generate":
        raise OptionError(f"{options.model} does not generate, so it cannot speculate. Leave speculative_config out.")
    if speculation.method == "mtp" and speculation.model not in (None, options.model):
        raise OptionError(
            f"The method 'mtp' uses the head of {options.model}, but speculative_config names the model "
            f"{show(speculation.model)}. Leave that out."
        )
    if speculation.method != "draft_model" or speculation.model is None:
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


def drafts_unasked(target: Model) -> bool:
    """Only the CPU back end does, since only its results do not depend on a step's other rows."""
    options = target.options
    return options.speculative_config in (None, "{}") and options.backend == "cpu" and target.task.head == "generate"


def new_speculator(target: Model, loaded: Drafter | None, cost: StepCost) -> Speculator | None:
    """`loaded` is a draft model or a head. Unasked, n-grams draft beside a head, since they copy passages for free."""
    options, is_unasked = target.options, drafts_unasked(target)
    if not (speculation := DEFAULT_SPECULATION if is_unasked else options.speculation):
        return None
    drafter = loaded
    if is_unasked or not drafter:
        ngrams = NgramDrafter(
            speculation.num_speculative_tokens,
            speculation.prompt_lookup_min,
            speculation.prompt_lookup_max,
            RecentText() if options.enable_prefix_caching else None,
        )
        drafter = BestDrafter(ngrams, loaded) if loaded else ngrams
    return Speculator(
        drafter,
        cost,
        max_sequences=speculation.disable_by_batch_size,
        feeds_twice=target.program.state_bytes > 0,
        reader=loaded if isinstance(loaded, StateReader) else None,
    )


def step_share(draft: StepCost, target: StepCost) -> float:
    return draft.seconds(Work(1, 1)) / target.seconds(Work(1, 1))
