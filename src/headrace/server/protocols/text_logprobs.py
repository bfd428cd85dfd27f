"""The logprobs of a reply's text, without those of its thoughts, calls and markers."""

from collections import defaultdict

from headrace.core.outputs import CompletionOutput, Logprob
from headrace.frontend.outputs import Generation
from headrace.frontend.reply import Block, Choice
from headrace.server.protocols.common import Json, finite
from headrace.text.detokenizer import Detokenizer
from headrace.text.tokenizer import Tokenizer


class TextLogprobs:
    """It parses the reply again, one token at a time, so that the result does not depend on how many came in a step."""

    def __init__(self, generation: Generation, tokenizer: Tokenizer) -> None:
        (self._choice,) = generation.choices
        self._generation = generation
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer()
        parser = generation.new_parser and generation.new_parser()
        self._replay = Choice(generation.result, CompletionOutput(0), parser)
        self._lengths: list[int] = []  # the characters that each token so far has added
        self._num_placed = 0  # tokens whose text the parser has passed on or dropped
        self._by_block: defaultdict[int, list[Json]] = defaultdict(list)
        self._has_ended = False

    def of(self, block: Block) -> list[Json]:
        """So far. Later calls only add to the list."""
        output, skips = self._choice.output, self._generation.params.skip_special_tokens
        for token in output.token_ids[len(self._lengths) :]:
            if token in self._generation.requests[0].end_ids:
                break
            text = self._detokenizer.push(self._tokenizer.token_bytes(token, skips))
            self._lengths.append(len(text))
            self._parse(CompletionOutput(0, text=text))
        if output.finished() and not self._has_ended:
            self._has_ended = True
            self._parse(CompletionOutput(0, text=self._detokenizer.flush(), finish_reason=output.finish_reason))
        return self._by_block[block.index]

    def _parse(self, delta: CompletionOutput) -> None:
        """Text that the parser passes on is that of the latest tokens. Any that it held before them were a marker."""
        end, output = len(self._lengths), self._choice.output
        edits = self._replay.parse(delta)
        for block, _, text in (edit for edit in edits if edit.block.kind == "content"):
            start, length = end, 0
            while start > self._num_placed and (length < len(text) or not self._lengths[start - 1]):
                start -= 1
                length += self._lengths[start]
            steps = zip(output.token_ids[start:end], (output.logprobs or [])[start:end], strict=True)
            count = self._generation.params.logprobs or 0
            self._by_block[block.index] += [token_entry(self._tokenizer, *step, count) for step in steps]
            self._num_placed = end
        if edits:
            self._num_placed = end


def token_entry(tokenizer: Tokenizer, token: int, step: dict[int, Logprob], num_alternatives: int) -> Json:
    """A negative number of alternatives is all of them."""

    def shown(one: int) -> Json:
        spelled = tokenizer.token_bytes(one)
        return {"token": spelled.decode(errors="replace"), "logprob": finite(step[one].logprob), "bytes": [*spelled]}

    best = sorted(step, key=lambda other: (-step[other].logprob, other))
    return shown(token) | {"top_logprobs": list(map(shown, best if num_alternatives < 0 else best[:num_alternatives]))}
