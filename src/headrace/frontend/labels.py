"""A generating model's probability for each of some labels: the likelihood of its tokens after the prompt."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from headrace.core.checks import Checker, show
from headrace.core.errors import RequestError
from headrace.core.pooling import ClassificationOutput, PoolingParams, PoolingRequestOutput
from headrace.core.sampling_params import SamplingParams
from headrace.core.tokenize_params import TokenizeParams
from headrace.frontend.inputs import InputProcessor
from headrace.frontend.outputs import Generation
from headrace.frontend.prompts import Prompt

MAX_LABELS, MAX_LABEL_CHARACTERS = 4096, 4096
_TAIL_TOKENS = 12  # of the prompt, which are tokenised again with each label
_STAND_IN = "x"  # for the label, in a conversation that a template renders
_THOUGHTLESS = {"enable_thinking": False}

Endings = tuple[tuple[int, ...], ...]

_check = Checker(RequestError)


class ChatReader(Protocol):
    def __call__(
        self, messages: list[Any], params: TokenizeParams, *, add_generation_prompt: bool, continue_final_message: bool
    ) -> Prompt:
        """The template gets `label_variables`."""


class _Turn(NamedTuple):
    """How a template writes a reply."""

    # Whether a label follows the generation prompt. Otherwise it is rendered as the reply's text, which the template
    # may put after a space, an empty thought or the name of a channel.
    follows_opening: bool
    end: tuple[int, ...]  # up to the token at which the model would stop


def checked_labels(given: Any) -> list[str]:
    labels = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(labels, list | tuple) or not labels:
        _check.refuse("labels", given, "a list of at least one string")
    _check.integer("the number of labels", len(labels), 1, MAX_LABELS)
    for label in labels:
        if not _check.text("each of labels", label).strip():
            _check.refuse("each of labels", label, "a text that is not empty or blank")
        _check.integer("the length of each of labels", len(label), 1, MAX_LABEL_CHARACTERS)
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise RequestError(f"labels has {show(repeated[0])} more than once. Give each label once.")
    return list(labels)


def is_conversation(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping) and "role" in given[0]


def label_variables(given: Any) -> Any:
    """For the chat template. A label is the whole reply, so no thought comes before it."""
    return {**_THOUGHTLESS, **(given or {})} if isinstance(given, Mapping | None) else given


class Labeler:
    """Makes each prompt's request, and then its result. With `continues`, labels go on from the last message."""

    def __init__(
        self,
        inputs: InputProcessor,
        labels: Any,
        read_chat: ChatReader,
        params: object = None,
        tokenization_kwargs: object = None,
        *,
        cache_salt: str = "",
        continues: bool = False,
    ) -> None:
        if inputs.model.task.head != "generate":
            _check.refuse("labels", labels, "left out, since this model does not generate")
        if not isinstance(params := params or PoolingParams(), PoolingParams):
            _check.refuse("pooling_params", params, "a headrace.PoolingParams")
        for name in ("dimensions", "prompt_name"):
            if getattr(params, name) is not None:
                _check.refuse(name, getattr(params, name), "left out with labels")
        self.labels = checked_labels(labels)
        self._inputs, self._read_chat = inputs, read_chat
        self._cache_salt, self._continues = cache_salt, continues
        self._normalizes = params.use_activation is not False
        self._alone = tuple(tuple(inputs.tokenizer.encode(label, False)) for label in self.labels)
        room = max(map(len, self._alone)) + 2  # for a token that joins it to the prompt, and the end of the turn
        self._tokenizing = TokenizeParams.of(tokenization_kwargs, params.truncate_prompt_tokens, room)
        self._turns: dict[bool, _Turn] = {}  # by whether the conversation has a system message

    def generation(self, given: Any) -> Generation:
        """For a prompt or a conversation."""
        prompt, endings = self._read_conversation(given) if is_conversation(given) else self._read_prompt(given)
        self._check_endings(endings)
        request = self._inputs.request(replace(prompt, cache_salt=self._cache_salt or prompt.cache_salt))
        length = len(request.prompt_token_ids) + max(map(len, endings))
        self._inputs.prompts.check_context(length, " with its longest label")
        if length > self._inputs.max_length:
            raise RequestError(
                f"The prompt has {length} tokens with its longest label, but this model's maximum context length is "
                f"{self._inputs.max_length} tokens with this KV cache. Shorten the prompt, or raise kv_cache_tokens.",
                code="context_length_exceeded",
            )
        return Generation([replace(request, endings=endings)], prompt.text, SamplingParams(), None)

    def result(self, generation: Generation) -> PoolingRequestOutput[ClassificationOutput]:
        scores, result = list(generation.likelihoods), generation.result
        if self._normalizes:
            best = max(scores)
            weights = [math.exp(score - best) for score in scores]
            total = math.fsum(weights)
            scores = [weight / total for weight in weights]
        output = ClassificationOutput(scores)
        return PoolingRequestOutput(result.request_id, output, result.prompt_token_ids, result.num_cached_tokens)

    def _read_prompt(self, given: Any) -> tuple[Prompt, Endings]:
        prompts = self._inputs.prompts
        prompt = prompts.read(given, self._tokenizing)
        text = given.get("prompt") if isinstance(given, Mapping) and given.get("prompt_token_ids") is None else given
        is_text = isinstance(text, str) and not (prompt.embeddings or prompt.coordinates)
        if is_text and self._tokenizing.add_special_tokens and (trailing := prompts.added_ids[1]):
            prompt = replace(prompt, token_ids=prompt.token_ids[: -len(trailing)])  # the text has not ended
        return self._join(prompt, may_merge=is_text) or (prompt, self._alone)

    def _read_conversation(self, messages: Sequence[Any]) -> tuple[Prompt, Endings]:
        if self._tokenizing.truncation_side == "right":
            _check.refuse("truncation_side", "right", "'left' or left out for labels after a conversation")
        turn = self._turn(has_system=messages[0]["role"] in ("system", "developer"))
        opens = turn.follows_opening and not self._continues
        stand_in = "" if opens or self._continues else _STAND_IN
        prompt = self._read_chat(
            [*messages, _reply()] if stand_in else list(messages),
            self._tokenizing,
            add_generation_prompt=opens,
            continue_final_message=not opens,
        )
        if not (joined := self._join(prompt, stand_in)):
            joined = replace(prompt, token_ids=prompt.token_ids[: -1 if stand_in else None]), self._alone
        return joined[0], tuple(ending + turn.end for ending in joined[1])

    def _join(self, prompt: Prompt, stand_in: str = "", *, may_merge: bool = True) -> tuple[Prompt, Endings] | None:
        """Tokenises each label as part of the text. None if the prompt's own tokens cannot be found in that text.

        Where a label merges with the prompt's last tokens, as with a space, those move to the endings.
        """
        tokenizer, token_ids = self._inputs.tokenizer, prompt.token_ids
        tail = tokenizer.decode(token_ids[-_TAIL_TOKENS:]) if prompt.has_token_ids else ""
        own = tokenizer.encode(tail, False)
        joined = [tokenizer.encode(tail.removesuffix(stand_in) + label, False) for label in self.labels]
        # Every ending must have a token, and the stand-in's must go.
        num_common = min(len(own) - bool(stand_in), *(min(_num_common(own, one), len(one) - 1) for one in joined))
        num_kept = len(token_ids) - (len(own) - num_common)
        is_same = num_common >= 0 and num_kept > 0 and token_ids[num_kept:] == own[num_common:]
        if not is_same or (num_kept < len(token_ids) and not may_merge):
            return None
        return replace(prompt, token_ids=token_ids[:num_kept]), tuple(tuple(one[num_common:]) for one in joined)

    def _turn(self, *, has_system: bool) -> _Turn:
        if has_system not in self._turns:
            asked = [{"role": role, "content": _STAND_IN} for role in ("system", "user")[not has_system :]]
            read = partial(self._read_chat, params=TokenizeParams(), add_generation_prompt=False)
            opened = read(asked, add_generation_prompt=True, continue_final_message=False)
            unclosed, closed = (read([*asked, _reply()], continue_final_message=flag) for flag in (True, False))
            closing = closed.token_ids[_num_common(unclosed.token_ids, closed.token_ids) :]
            end_ids = self._inputs.tokenization.chat_end_ids | self._inputs.tokenization.end_ids
            length = next((index + 1 for index, token in enumerate(closing) if token in end_ids), 1)
            follows_opening = opened.thinking == "none" and not (unclosed.text or "").startswith(opened.text or "")
            self._turns[has_system] = _Turn(follows_opening, tuple(closing[:length] or sorted(end_ids)[:1]))
        return self._turns[has_system]

    def _check_endings(self, endings: Endings) -> None:
        seen: dict[tuple[int, ...], str] = {}
        for label, ending in zip(self.labels, endings, strict=True):
            if not self._inputs.prompts.token_ids(ending, "labels"):
                _check.refuse("each of labels", label, "a text that has a token")
            if (other := seen.setdefault(ending, label)) != label:
                raise RequestError(
                    f"The labels {show(other)} and {show(label)} have the same tokens. Give each label once."
                )


def _reply() -> dict[str, str]:
    return {"role": "assistant", "content": _STAND_IN}


def _num_common(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
