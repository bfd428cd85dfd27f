"""/v1/completions"""

import codecs

from headrace.core.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.core.schema import OrEmpty
from headrace.frontend.outputs import Progress
from headrace.frontend.reply import Choice
from headrace.server.job import Job
from headrace.server.protocols.choices import ChoicesBody, ChoicesReply
from headrace.server.protocols.common import Json, check, finite
from headrace.server.protocols.fields import NumAlternatives, Prompts, prompts_of
from headrace.server.served_model import ServedModel


class CompletionBody(ChoicesBody):
    prompt: Prompts
    suffix: OrEmpty[str] = None
    echo: bool = False
    logprobs: NumAlternatives | None = None
    add_special_tokens: bool = True

    @classmethod
    def read(cls, data: Json) -> "CompletionBody":
        if data.get("suffix") and data.get("prompt") == "":  # only here may it be empty: the gap begins the file
            return super().read(data | {"prompt": " "}).model_copy(update={"prompt": ""})
        return super().read(data)


def prepare(served: ServedModel, body: CompletionBody) -> "CompletionReply":
    prompts = prompts_of(body.prompt)
    if body.suffix:
        if body.echo:
            check.refuse("echo", True, "false or left out with a suffix")
        prompts = [({"prompt": one} if isinstance(one, str) else one) | {"suffix": body.suffix} for one in prompts]
    num_logprobs = 0 if body.logprobs is None and body.logprob_token_ids else body.logprobs
    echoed = num_logprobs if body.echo else None
    params = body.sampling_params(
        body.response_format,
        n=body.n,
        max_tokens=body.token_limit(16),
        logprobs=num_logprobs,
        logprob_token_ids=body.logprob_token_ids,
        prompt_logprobs=echoed if body.prompt_logprobs is None else body.prompt_logprobs,
    )
    params = served.with_overrides(params, body)
    tokenizing = body.tokenize_params(params, add_special_tokens=body.add_special_tokens)
    job = served.text_job(prompts, params, tokenizing, body.cache_salt)
    return CompletionReply(job, served, body)


class _Offsets:
    """Where each token's text begins. The tokens of one character share its offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def advance(self, token: bytes) -> int:
        offset = self._length
        self._length += len(self._decoder.decode(token))
        return offset


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, job: Job, served: ServedModel, body: CompletionBody) -> None:
        super().__init__(job, served, body)
        self._echo = body.echo
        self._offsets = [_Offsets() for _ in job.choices]

    def whole_fields(self, choice: Choice) -> Json:
        return self._fields(choice, choice.output, echo=self._echo)

    def chunk_fields(self, progress: Progress, *, first: bool) -> Json | None:
        fields = self._fields(progress.choice, progress.delta, echo=self._echo and first)
        wanted = (
            first or fields["text"] or fields["logprobs"] or progress.delta.finished() or self.body.return_token_ids
        )
        return fields if wanted else None

    def _fields(self, choice: Choice, output: CompletionOutput, *, echo: bool) -> Json:
        result, text = choice.result, output.text
        if echo and result.prompt is None:
            text = b"".join(self._spell_prompt(result)).decode(errors="replace") + text
        elif echo:
            text = f"{result.prompt}{text}"
        return {
            "text": text,
            "logprobs": None if output.logprobs is None else self._logprobs(choice, output, echo=echo),
        }

    def _spell_prompt(self, result: RequestOutput) -> list[bytes]:
        """A BOS that the tokenizer added is not in the text."""
        first, *rest = map(self.token_bytes, result.prompt_token_ids)
        added = result.prompt is not None and not result.prompt.encode().startswith(first)
        return [self.token_bytes(result.prompt_token_ids[0], added), *rest]

    def _logprobs(self, choice: Choice, output: CompletionOutput, *, echo: bool) -> Json:
        result, token_ids = choice.result, output.token_ids
        steps: list[dict[int, Logprob] | None] = list(output.logprobs or ())
        spelled = [self.token_bytes(token, self.body.skip_special_tokens) for token in token_ids]
        if echo:
            token_ids, steps = result.prompt_token_ids + token_ids, [*(result.prompt_logprobs or ()), *steps]
            spelled = self._spell_prompt(result) + spelled
        return {
            "tokens": list(map(self.token_text, token_ids)),
            "token_logprobs": [
                step and finite(step[token].logprob) for token, step in zip(token_ids, steps, strict=True)
            ],
            "top_logprobs": [step and self._alternatives(step) for step in steps],
            "text_offset": list(map(self._offsets[choice.index].advance, spelled)),
        }

    def _alternatives(self, step: dict[int, Logprob]) -> dict[str, float]:
        """Of tokens with one text, such as parts of characters, the likeliest stands: lm-eval takes the maximum."""
        alternatives: dict[str, float] = {}
        for token, entry in sorted(step.items(), key=lambda item: item[1].rank):
            alternatives.setdefault(self.token_text(token), finite(entry.logprob))
        return alternatives
