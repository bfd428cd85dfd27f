"""Turns the engine's updates into results. Detokenising, stop strings and reply parsing happen only here."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from headrace.core.batch import Sample
from headrace.core.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.core.request import Request, Update
from headrace.core.sampling_params import RequestOutputKind, SamplingParams
from headrace.frontend.reply import Choice, Edit
from headrace.text.detokenizer import Detokenizer
from headrace.text.reply_parser import ReplyParser
from headrace.text.tokenizer import Tokenizer


class Generation:
    """One prompt's `n` requests, and their result. Without a tokenizer there is no text."""

    def __init__(
        self,
        requests: list[Request],
        prompt: str | None,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        new_parser: Callable[[], ReplyParser] | None = None,
        new_detokenizer: Callable[[], Detokenizer] = Detokenizer,
    ) -> None:
        self.requests = requests
        self.params = params
        self.new_parser = new_parser
        self.error: str | None = None
        self.is_models_fault = False
        self.pooled = b""  # the result of a pooling request
        self.likelihoods: Sequence[float] = ()  # that of a request with endings
        self.began_at: float | None = None  # when the first update came, by time.monotonic
        self.keeps_logprobs = True  # in the result, as well as in each delta
        self._tokenizer = tokenizer
        self._detokenizers = [new_detokenizer() for _ in requests]
        self._pieces: list[list[str]] = [[] for _ in requests]
        self._num_unfinished = len(requests)
        outputs = [CompletionOutput(index) for index in range(len(requests))]
        if requests[0].num_logprobs is not None:
            for output in outputs:
                output.logprobs, output.cumulative_logprob = [], 0.0
        shown = requests[0].prompt_token_ids[requests[0].num_virtual_tokens :]
        self.result = RequestOutput(str(requests[0].id), prompt, shown, None, outputs)
        self.choices = [Choice(self.result, output, new_parser and new_parser()) for output in outputs]

    def apply(self, output: CompletionOutput, update: Update) -> tuple[CompletionOutput, list[Edit]]:
        """Returns what is new in that completion. A stop string or its parser may end it before the engine does."""
        index, choice = output.index, self.choices[output.index]
        self.began_at = self.began_at or time.monotonic()
        if index == 0 and update.finish_reason != "abort":
            self.result.num_cached_tokens = update.num_cached_tokens
        if update.prompt_scores is not None:
            self.result.prompt_logprobs = [None, *map(self._logprobs, update.prompt_scores)]
        if update.error and not self.error:
            self.error, self.is_models_fault = update.error, update.is_models_fault
        self.pooled, self.likelihoods = update.pooled, update.likelihoods

        delta = CompletionOutput(index, logprobs=None if output.logprobs is None else [])
        for sample in update.samples:
            if not output.finished():
                self._append(sample, output, delta)
        delta.finish_reason = output.finish_reason = output.finish_reason or update.finish_reason
        if output.finished():
            delta.text += self._detokenizers[index].flush()
        edits = choice.parse(delta)
        if choice.is_done and not output.finished():
            output.finish_reason = "stop"
        if output.finished():
            output.text = "".join(self._pieces[index]) + delta.text
            self._num_unfinished -= 1
            self.result.finished = not self._num_unfinished
        self._pieces[index].append(delta.text)
        delta.cumulative_logprob = output.cumulative_logprob
        delta.finish_reason, delta.stop_reason = output.finish_reason, output.stop_reason
        return delta, edits

    def snapshot(self, news: Sequence["Progress"]) -> RequestOutput | None:
        """What its `output_kind` shows after the progress `news`, if anything. Later progress does not alter it."""
        kind, result = self.params.output_kind, self.result
        if kind is RequestOutputKind.DELTA:
            scores = result.prompt_logprobs if any(progress.scores_prompt for progress in news) else None
            return replace(result, outputs=_joined([progress.delta for progress in news]), prompt_logprobs=scores)
        if result.finished:
            return result
        if kind is RequestOutputKind.FINAL_ONLY:
            return None
        outputs = [_copy(output, "".join(self._pieces[output.index])) for output in result.outputs]
        return replace(result, outputs=outputs)

    def _append(self, sample: Sample, output: CompletionOutput, delta: CompletionOutput) -> None:
        params, token = self.params, sample.token_id
        output.token_ids.append(token)
        delta.token_ids.append(token)
        if output.logprobs is not None and delta.logprobs is not None:
            delta.logprobs.append(self._logprobs(sample))
            if self.keeps_logprobs:
                output.logprobs.append(delta.logprobs[-1])
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + sample.logprob
        if token in self.requests[0].end_ids:
            output.finish_reason = "stop"
            output.stop_reason = token if token in (params.stop_token_ids or ()) else None
            if not params.include_stop_str_in_output:
                return
        if self._tokenizer is not None:
            detokenizer = self._detokenizers[output.index]
            spelled = self._tokenizer.token_bytes(token, params.skip_special_tokens)
            may_stop = len(output.token_ids) > params.min_tokens and not self.choices[output.index].is_in_call
            delta.text += detokenizer.push(spelled, may_stop=may_stop)
            if detokenizer.stopped_by:
                output.finish_reason, output.stop_reason = "stop", detokenizer.stopped_by
            elif detokenizer.is_at_limit:
                output.finish_reason = "length"

    def _logprobs(self, sample: Sample) -> dict[int, Logprob]:
        entries = {sample.token_id: Logprob(sample.logprob, sample.rank)}
        for rank, (token, logprob) in enumerate(sample.top, 1):
            entries[token] = Logprob(logprob, rank)
        for token, logprob, rank in sample.listed:
            entries[token] = Logprob(logprob, rank)
        if self._tokenizer is not None:
            for token, entry in entries.items():
                entry.decoded_token = self._tokenizer.token_bytes(token).decode(errors="replace")
        return entries


class Progress(NamedTuple):
    """What one update added to one completion."""

    generation: Generation
    choice: Choice
    delta: CompletionOutput
    edits: list[Edit]
    scores_prompt: bool  # and so can take seconds to show


class OutputProcessor:
    """Follows the requests of one call. Its choices are numbered by prompt, and within a prompt by sample."""

    def __init__(self, generations: Sequence[Generation]) -> None:
        self.generations = generations
        self.arrived = time.monotonic()
        self.fingerprint = ""  # of the weights that they run on, from when an `AsyncLLM`'s engine gets them
        self.requests = [request for generation in generations for request in generation.requests]
        self.choices = [choice for generation in generations for choice in generation.choices]
        self.num_prompt_tokens = sum(len(generation.result.prompt_token_ids) for generation in generations)
        self.num_output_tokens = 0
        self._owners = {
            request.id: (generation, choice)
            for generation in generations
            for request, choice in zip(generation.requests, generation.choices, strict=True)
        }
        for index, choice in enumerate(self.choices):
            choice.index = index

    @property
    def num_cached_tokens(self) -> int:
        return sum(generation.result.num_cached_tokens for generation in self.generations)

    def process(self, update: Update) -> Progress:
        """For a completion that has not ended."""
        generation, choice = self._owners[update.request_id]
        delta, edits = generation.apply(choice.output, update)
        self.num_output_tokens += len(delta.token_ids)
        return Progress(generation, choice, delta, edits, update.prompt_scores is not None)


def _copy(output: CompletionOutput, text: str) -> CompletionOutput:
    logprobs = None if output.logprobs is None else list(output.logprobs)
    return replace(output, text=text, token_ids=list(output.token_ids), logprobs=logprobs)


def _joined(deltas: Sequence[CompletionOutput]) -> list[CompletionOutput]:
    """One for each completion that has any."""
    by_index: dict[int, list[CompletionOutput]] = {}
    for delta in deltas:
        by_index.setdefault(delta.index, []).append(delta)
    return [
        replace(
            parts[-1],
            text="".join(part.text for part in parts),
            token_ids=[token for part in parts for token in part.token_ids],
            logprobs=None if parts[0].logprobs is None else [step for part in parts for step in part.logprobs or ()],
        )
        for _, parts in sorted(by_index.items())
    ]
