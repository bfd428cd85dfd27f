"""Reads the texts and pairs of a model that pools, as sentence-transformers would."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from headrace.core.checks import Checker
from headrace.core.errors import RequestError
from headrace.core.indexed import map_indexed
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.prompts import Prompt
from headrace.text.tokenizer import encode_each

_check = Checker(RequestError)

_BATCH_TEXTS = 1024  # that are tokenised at once, on all cores


@dataclass(frozen=True)
class Reading:
    prompt: Prompt
    num_unpooled: int = 0  # the leading tokens that pooling leaves out
    pair_start: int = 0  # the position from which a pair's tokens have the second type, or 0


@dataclass(frozen=True)
class _PairLayout:
    """The tokens that a tokenizer puts round two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    num_first_between: int | None  # of those between, the ones of the first type. None if there is one type


class PoolingReader:
    """`prefix` is the model's prompt. It goes before each text, or before a pair's first."""

    def __init__(self, inputs: InputProcessor, params: TokenizeParams, prefix: str) -> None:
        self._inputs, self._prompts, self._model = inputs, inputs.prompts, inputs.model
        self._files = self._model.task.files
        self._params = replace(params, truncation_side=params.truncation_side or self._files.truncation_side)
        self._prefix = prefix

    def read(self, given: Sequence[Any], noun: str = "Prompt") -> list[Reading]:
        """Each is a prompt in any form, or two texts."""
        texts = map_indexed(self._plain_text, given, noun)
        encoded = self._encoded([text for text in texts if text is not None], self._params.add_special_tokens)

        def read(index: int) -> Reading:
            if (text := texts[index]) is None:
                return self._read_other(given[index])
            return Reading(self._cut(Prompt(next(encoded), text)), self._num_unpooled)

        return map_indexed(read, range(len(given)), noun)

    def read_pairs(self, pairs: Sequence[tuple[str, str]], instruction: str | None) -> list[Reading]:
        """Each is a query and a document."""
        if self._has_form or not self._separates_pairs:
            return map_indexed(partial(self._read_joined, instruction), pairs, "Document")
        if instruction:
            _check.refuse("instruction", instruction, "left out for this model")
        pairs = [(self._prefix + query, document) for query, document in pairs]
        map_indexed(lambda pair: self._prompts.check_text("".join(pair), self._params), pairs, "Document")
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        token_ids = dict(zip(texts, self._encoded(texts, add_special_tokens=False), strict=True))
        return map_indexed(lambda pair: self._paired(token_ids[pair[0]], token_ids[pair[1]]), pairs, "Document")

    def shortened(self, text: str, max_tokens: int) -> str:
        """The beginning of the text, if `max_tokens` is not 0."""
        if not 0 < max_tokens <= len(text.encode()):
            return text
        offsets = self._inputs.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets
        return text[: offsets[max_tokens - 1][1]] if len(offsets) > max_tokens else text

    def _plain_text(self, given: Any) -> str | None:
        """With the prefix, if it is a text that needs no template."""
        if not isinstance(given, str) or self._wraps_texts:
            return None
        self._prompts.check_text(text := self._prefix + given, self._params)
        return text

    def _read_other(self, given: Any) -> Reading:
        if isinstance(given, Prompt):  # a conversation that has been read
            return Reading(given)
        if isinstance(given, str):
            return Reading(self._read_messages([("system", self._prefix), ("user", given)], {}))
        if isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(text, str) for text in given):
            return self.read_pairs([(given[0], given[1])], None)[0]
        keys = {key for key, value in given.items() if value is not None} if isinstance(given, Mapping) else set()
        if keys - {"cache_salt"} == {"prompt"}:
            (reading,) = self.read([_check.text("prompt", given["prompt"])])
            salt = _check.text("cache_salt", given["cache_salt"]) if "cache_salt" in keys else ""
            return replace(reading, prompt=replace(reading.prompt, cache_salt=salt))
        return Reading(self._prompts.read(given, self._params))

    def _read_joined(self, instruction: str | None, pair: tuple[str, str]) -> Reading:
        """For a model that reads both texts as one."""
        query, document = pair
        reranker, has_own_template = self._model.task.reranker, bool(self._model.options.chat_template)
        is_wrapped = reranker is not None and query.startswith(reranker.opening) and not has_own_template
        if not is_wrapped and (has_own_template or self._files.messages):
            variables = {"instruction": instruction} if instruction else {}
            turns = [("system", instruction or self._prefix), ("query", query), ("document", document)]
            return Reading(self._read_messages(turns, variables))
        if not is_wrapped and reranker:
            instruction = instruction or self._prefix or reranker.instruction
            values = {"instruction": instruction, "query": query, "document": document}
            return Reading(self._prompts.read_form(reranker.prompt, values, self._params))
        if instruction:
            _check.refuse("instruction", instruction, "left out for this model and query")
        return Reading(self._prompts.read(("" if is_wrapped else self._prefix) + query + document, self._params))

    def _read_messages(self, turns: list[tuple[str, str]], variables: Mapping[str, Any]) -> Prompt:
        """Truncation keeps what the template writes after the last text."""
        tokenizer, saved = self._inputs.tokenizer, self._files.messages
        template = tokenizer.choose_template(None, tools=False)
        write = partial(tokenizer.write_chat, template)
        is_saved = saved is not None and not self._model.options.chat_template

        def data(turns: list[tuple[str, str]]) -> dict[str, Any]:
            has_parts = is_saved and saved and saved.has_parts
            messages = [
                {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text}
                for role, text in turns
                if text or role != "system"
            ]
            return {**(saved.variables if saved else {}), **variables, "messages": messages}

        mark, last_role = uuid.uuid4().hex, turns[-1][0]
        _, found, tail = write(data([*turns[:-1], (last_role, mark)])).rpartition(mark)
        if not found:
            raise RequestError(
                f"The chat template leaves out a message with the role {last_role!r}. "
                "Give a chat_template that shows it, or none."
            )
        rendered, token_ids = self._prompts.render(template, write, data(turns), self._params)
        leading, trailing = ([], []) if is_saved else self._added_ids  # vLLM adds them, and sentence-transformers not
        prompt = Prompt([*leading, *token_ids, *trailing], rendered.text)
        num_trailing = len(trailing) + len(tokenizer.encode(tail, False))
        return self._prompts.truncate(prompt, self._params, len(leading), num_trailing)

    def _paired(self, first: list[int], second: list[int]) -> Reading:
        """The longer text is cut first, until neither has more than half of the room."""
        layout = self._pair_layout
        if (limit := self._params.num_kept(self._prompts.max_length)) is not None:
            num_added = len(layout.before) + len(layout.between) + len(layout.after)
            if (room := limit - num_added) < 0:
                _check.refuse("truncate_prompt_tokens", limit, f"at least {num_added} for a pair")
            num_shorter = min(len(first), len(second), room // 2)
            num_first = num_shorter if len(first) <= len(second) else room - num_shorter
            first, second = self._kept(first, num_first), self._kept(second, room - num_first)
        token_ids = [*layout.before, *first, *layout.between, *second, *layout.after]
        num_between = layout.num_first_between
        start = 0 if num_between is None else len(layout.before) + len(first) + num_between
        return Reading(Prompt(token_ids), pair_start=start)

    def _kept(self, token_ids: list[int], count: int) -> list[int]:
        is_cut_left = self._params.truncation_side == "left"
        return token_ids[max(0, len(token_ids) - count) :] if is_cut_left else token_ids[:count]

    def _cut(self, prompt: Prompt) -> Prompt:
        if self._params.truncate_prompt_tokens is None:
            return prompt
        return self._prompts.truncate(prompt, self._params, *map(len, self._added_ids))

    def _encoded(self, texts: list[str], add_special_tokens: bool) -> Iterator[list[int]]:
        for first in range(0, len(texts), _BATCH_TEXTS):
            backend = self._inputs.tokenizer.backend_tokenizer
            yield from encode_each(backend, texts[first : first + _BATCH_TEXTS], add_special_tokens)

    @property
    def _wraps_texts(self) -> bool:
        return self._files.messages is not None and not self._files.is_cross_encoder

    @property
    def _has_form(self) -> bool:
        return bool(self._model.options.chat_template or self._files.messages or self._model.task.reranker)

    @property
    def _separates_pairs(self) -> bool:
        return self._model.family.is_encoder or self._files.is_cross_encoder

    @cached_property
    def _added_ids(self) -> tuple[list[int], list[int]]:
        return self._prompts.added_ids if self._params.add_special_tokens else ([], [])

    @cached_property
    def _num_unpooled(self) -> int:
        """The prefix's tokens as it has them alone, with those that begin a text."""
        if self._files.pools_prompt or not self._prefix:
            return 0
        tokenizer = self._inputs.tokenizer
        token_ids = tokenizer.encode(self._prefix, self._params.add_special_tokens)
        return len(token_ids) - any(
            last in (*tokenizer.all_special_ids, *self._added_ids[1]) for last in token_ids[-1:]
        )

    @cached_property
    def _pair_layout(self) -> _PairLayout:
        backend = self._inputs.tokenizer.backend_tokenizer
        sample = backend.encode("a", "a", add_special_tokens=self._params.add_special_tokens)
        size = len(backend.encode("a", add_special_tokens=False))
        own = [position for position, is_added in enumerate(sample.special_tokens_mask) if not is_added]
        if not size or len(own) != 2 * size:
            raise RequestError("This model's tokenizer cannot join two texts. Name another tokenizer.")
        between = slice(own[size - 1] + 1, own[size])
        reads_types = self._model.family.is_encoder and self._model.fields.get("type_vocab_size") != 1
        has_types = reads_types and sample.type_ids[own[size]] > sample.type_ids[own[0]]
        num_first = sample.type_ids[between].count(0) if has_types else None
        return _PairLayout(sample.ids[: own[0]], sample.ids[between], sample.ids[own[-1] + 1 :], num_first)
