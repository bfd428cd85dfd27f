"""A model's tokenizer, chat template, end tokens and sampling defaults."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from headrace.core.checks import Checker
from headrace.core.errors import OptionError, RequestError
from headrace.core.locks import ForkSafeLock
from headrace.core.request import Constraint, Request
from headrace.loading.generation_config import read_defaults
from headrace.loading.model_facts import ModelFacts
from headrace.models.config import Fields
from headrace.text.end_tokens import turn_end_tokens
from headrace.text.markers import Markers
from headrace.text.template_files import Templates, given_templates
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.loading.model import Model
    from headrace.text.constraint import GrammarCompiler

_MAX_TEMPLATES = 16  # whose markers are kept
_COMPILER_LOCK = ForkSafeLock()


@dataclass
class Tokenization:
    """All that the front end needs of a model. The engine's process sends it to `AsyncLLM` as a pickle."""

    model: ModelFacts
    tokenizer: Tokenizer | None
    vocab_size: int
    end_ids: frozenset[int]
    chat_end_ids: frozenset[int]  # further ones, for a model that was not trained to end its turn
    sampling_defaults: dict[str, Any]  # for the parameters that are None unless a request sets them
    other_defaults: dict[str, Any]  # for the other parameters
    banned_runs: tuple[tuple[int, ...], ...]  # of tokens, as the generation config gives them
    max_tokens_ceiling: int | None  # for a server's clients
    num_encoded_rows: int = 0  # with which each sequence begins, if the model has cross-attention
    # An Ollama model's: the first is for a conversation without its own, and the others go before every conversation.
    usual_system: str = ""
    opening_messages: tuple[dict[str, str], ...] = ()
    _markers: dict[str, Markers] = field(default_factory=dict, init=False)  # by template
    _compiler: "GrammarCompiler | None" = field(default=None, init=False)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                "This model has no tokenizer.json, so it can take and give only token ids. "
                "Pass prompt_token_ids, or name another model's tokenizer with the tokenizer option."
            )
        return self.tokenizer

    def opened(self, messages: Any) -> Any:
        """With the messages that the model brings. Whatever is malformed is left for their own check."""
        if not (self.usual_system or self.opening_messages) or not (isinstance(messages, list | tuple) and messages):
            return messages
        first = messages[0]
        if isinstance(first, Mapping) and first.get("role") in ("system", "developer"):
            return [first, *self.opening_messages, *messages[1:]]
        system = [{"role": "system", "content": self.usual_system}] if self.usual_system else []
        return [*system, *self.opening_messages, *messages]

    def markers(self, template: str) -> Markers:
        if (markers := self._markers.get(template)) is None:
            if len(self._markers) >= _MAX_TEMPLATES:
                self._markers.clear()
            markers = self._markers[template] = Markers(self.require_tokenizer(), template)
        return markers

    def constraint(self, request: Request) -> Constraint | None:
        return self._grammars().start(request.grammar) if request.grammar else None

    def _grammars(self) -> "GrammarCompiler":
        from headrace.text.constraint import GrammarCompiler

        with _COMPILER_LOCK:
            if self._compiler is None:
                end_ids = self.end_ids | self.chat_end_ids
                self._compiler = GrammarCompiler(self.require_tokenizer(), self.vocab_size, end_ids)
            return self._compiler


def load_tokenization(model: "Model") -> Tokenization:
    from headrace.loading.readers import OllamaFiles  # which a process that only unpickles the result need not import

    options = model.options
    tokenizer = model.tokenizer
    chat_end_ids: list[int | None] = []
    if tokenizer is not None:
        plain = model.family.plain_chat
        if plain and (plain.ends_any_template or not tokenizer.chat_template):
            chat_end_ids = tokenizer.convert_tokens_to_ids(plain.end_tokens)
        if options.chat_template:
            tokenizer.use_chat_templates(_read_templates(options.chat_template))
        elif plain and not tokenizer.chat_template:
            tokenizer.use_chat_templates({"default": plain.template})
        template = tokenizer.chat_template or ""
        used = [token for token in turn_end_tokens(tokenizer.has_added_token) if token in template]
        chat_end_ids += tokenizer.convert_tokens_to_ids(used)

    generation = Fields(model.origin.generation_config(tokenizer), model.described("generation_config.json"))
    overrides = json.loads(options.override_generation_config or "{}")
    applies = options.generation_config == "auto" and model.task.head == "generate"
    defaults = read_defaults(generation if applies else Fields({}, generation.origin), overrides)
    if overrides.get("eos_token_id") is None:
        generation_end_ids = _end_ids(generation, generation.check)
    else:
        generation_end_ids = _end_ids(overrides, Checker(OptionError, "In override_generation_config, "))
    end_ids = [
        *_end_ids(model.fields, model.fields.check),
        *generation_end_ids,
        tokenizer.eos_token_id if tokenizer is not None else None,
    ]
    vocab = range(model.shape.vocab.size)
    manifest = model.origin.manifest if isinstance(model.origin, OllamaFiles) else None
    return Tokenization(
        model=model.facts,
        tokenizer=tokenizer,
        vocab_size=len(vocab),
        end_ids=frozenset(token for token in end_ids if token is not None and token in vocab),
        chat_end_ids=frozenset(token for token in chat_end_ids if token is not None and token in vocab),
        sampling_defaults=defaults.inherited,
        other_defaults=defaults.others,
        banned_runs=tuple(run for run in defaults.banned if max(run) in vocab),
        max_tokens_ceiling=defaults.max_tokens_ceiling,
        num_encoded_rows=model.program.num_encoded_rows,
        usual_system=manifest.system if manifest else "",
        opening_messages=tuple(manifest.messages) if manifest else (),
    )


def _read_templates(given: str) -> Templates:
    from headrace.text.chat_template import compile_template

    templates = given_templates(given, OptionError)
    try:
        for name in templates.keys() & {"default", "tool_use"}:
            compile_template(templates[name])
    except RequestError as error:
        raise OptionError(str(error)) from None
    return templates


def _end_ids(config: Fields | dict[str, Any], check: Checker) -> list[int]:
    given = config.get("eos_token_id", [])
    return [check.integer("eos_token_id", token, -1) for token in (given if isinstance(given, list) else [given])]
