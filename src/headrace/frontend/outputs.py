"""Gathers the engine's updates for one prompt into text and results."""

from headrace.core.batch import Sample
from headrace.core.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.core.request import Request, Update
from headrace.core.sampling_params import SamplingParams
from headrace.text.detokenizer import Detokenizer
from headrace.text.tokenizer import Tokenizer


class Generation:
    """One prompt's `n` requests. Without a tokenizer there is no text."""

    def __init__(
        self, requests: list[Request], prompt: str | None, params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self.requests = requests
        self.params = params
        self.error: str | None = None
        self.pooled = b""  # the result of a pooling request
        self._tokenizer = tokenizer
        self._indices = {request.id: index for index, request in enumerate(requests)}
        self._detokenizers = [
            Detokenizer(params.stop or (), include_stop=params.include_stop_str_in_output) for _ in requests
        ]
        self._pieces: list[list[str]] = [[] for _ in requests]
        self._num_unfinished = len(requests)
        outputs = [CompletionOutput(index) for index in range(len(requests))]
        if params.logprobs is not None:
            for output in outputs:
                output.logprobs, output.cumulative_logprob = [], 0.0
        shown = requests[0].prompt_token_ids[requests[0].num_virtual_tokens :]
        self.result = RequestOutput(str(requests[0].id), prompt, shown, None, outputs)

    def apply(self, update: Update) -> CompletionOutput | None:
        """Returns what is new, or None after the completion's end. A stop string ends it before the engine does."""
        index = self._indices[update.request_id]
        output = self.result.outputs[index]
        if output.finished():
            return None
        if index == 0:
            self.result.num_cached_tokens = update.num_cached_tokens
        if update.prompt_scores is not None:
            self.result.prompt_logprobs = [None, *map(self._logprobs, update.prompt_scores)]
        self.error, self.pooled = self.error or update.error, update.pooled

        delta = CompletionOutput(index, logprobs=None if output.logprobs is None else [])
        for sample in update.samples:
            if not output.finished():
                self._append(sample, output, delta)
        output.finish_reason = output.finish_reason or update.finish_reason
        if output.finished():
            delta.text += self._detokenizers[index].flush()
            output.text = "".join(self._pieces[index]) + delta.text
            self._num_unfinished -= 1
            self.result.finished = not self._num_unfinished
        self._pieces[index].append(delta.text)
        delta.cumulative_logprob = output.cumulative_logprob
        delta.finish_reason, delta.stop_reason = output.finish_reason, output.stop_reason
        return delta

    def _append(self, sample: Sample, output: CompletionOutput, delta: CompletionOutput) -> None:
        params, token = self.params, sample.token_id
        output.token_ids.append(token)
        delta.token_ids.append(token)
        if output.logprobs is not None and delta.logprobs is not None:
            output.logprobs.append(self._logprobs(sample))
            delta.logprobs.append(output.logprobs[-1])
            output.cumulative_logprob = (output.cumulative_logprob or 0.0) + sample.logprob
        if token in self.requests[0].end_ids:
            output.finish_reason = "stop"
            output.stop_reason = token if token in (params.stop_token_ids or ()) else None
            if not params.include_stop_str_in_output:
                return
        if self._tokenizer is not None:
            detokenizer = self._detokenizers[output.index]
            spelled = self._tokenizer.token_bytes(token, params.skip_special_tokens)
            delta.text += detokenizer.push(spelled, may_stop=len(output.token_ids) > params.min_tokens)
            if detokenizer.stopped_by:
                output.finish_reason, output.stop_reason = "stop", detokenizer.stopped_by

    def _logprobs(self, sample: Sample) -> dict[int, Logprob]:
        entries = {sample.token_id: Logprob(sample.logprob, sample.rank)}
        for rank, (token, logprob) in enumerate(sample.top, 1):
            entries[token] = Logprob(logprob, rank)
        if self._tokenizer is not None:
            for token, entry in entries.items():
                entry.decoded_token = self._tokenizer.token_bytes(token).decode(errors="replace")
        return entries
