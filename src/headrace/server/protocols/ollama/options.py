"""A request's `options`. Each is honoured, refused by name, or passed over if it cannot change the result."""

from typing import Annotated, Any

import pydantic

from headrace.core.checks import Range, show
from headrace.core.log import log_rarely
from headrace.core.sampling_params import RANGES
from headrace.core.schema import Schema, Within
from headrace.server.errors import ApiError
from headrace.server.protocols import fields
from headrace.server.protocols.common import Json
from headrace.server.served_model import ServedModel

_USUAL_REPEAT_LAST_N = 64
_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0}
_PENALTIES = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # and what asks for none
_SHARED_NAMES = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_OUR_NAMES = {name: name for name in (*_SHARED_NAMES, "repeat_last_n")} | {"repeat_penalty": "repetition_penalty"}
_OF_HARDWARE = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "numa", "low_vram", "f16_kv"),
    *("draft_num_predict", "logits_all", "vocab_only", "embedding_only"),
)


def _whole(value: Any) -> Any:
    """A client that keeps its settings as floats sends 8192.0 for an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


class OllamaOptions(Schema):
    """Null means omitted."""

    num_ctx: Annotated[int, Within(Range(int, -1))] | None = None
    num_keep: Annotated[int, Within(Range(int, -1))] = 4
    num_predict: int | None = None
    temperature: Annotated[float, Within(RANGES["temperature"])] | None = None
    top_p: Annotated[float, Within(Range(float, 0, 1))] | None = None
    top_k: Annotated[int, Within(RANGES["top_k"])] | None = None
    min_p: Annotated[float, Within(RANGES["min_p"])] | None = None
    repeat_penalty: Annotated[float, Within(RANGES["repetition_penalty"])] | None = None
    repeat_last_n: Annotated[int, Within(RANGES["repeat_last_n"])] | None = None
    presence_penalty: Annotated[float, Within(RANGES["presence_penalty"])] | None = None
    frequency_penalty: Annotated[float, Within(RANGES["frequency_penalty"])] | None = None
    seed: Annotated[int, Within(RANGES["seed"])] | None = None
    stop: fields.Stop | fields.Stops | None = None
    typical_p: float = 1

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        options = {name: _whole(value) for name, value in given.items() if value is not None}
        others = options.keys() - cls.model_fields.keys()
        if of_hardware := sorted(others.intersection(_OF_HARDWARE)):
            log_rarely("Ignoring the options %s: the server's flags say how a model is run.", show(of_hardware))
        if unknown := sorted(others.difference(_OF_HARDWARE)):  # such as mirostat and tfs_z, which Ollama has dropped
            log_rarely("A request has options that Ollama does not have, which are ignored: %s.", show(unknown))
        return options

    def context_length(self, served: ServedModel) -> int:
        """A model is never loaded again for a request, so `num_ctx` can only shorten its context."""
        length = served.inputs.prompts.max_length
        if self.num_ctx is None or self.num_ctx <= 0:
            return length
        if self.num_ctx > length:
            log_rarely("num_ctx is %s, but the model's context is %s tokens, which holds.", show(self.num_ctx), length)
        return min(self.num_ctx, length)

    def sampling_fields(self, served: ServedModel) -> Json:
        """As `GenerationBody` names them."""
        if 0 < self.typical_p < 1:
            message = f"options.typical_p is not supported, but is {show(self.typical_p)}. Leave it out."
            raise ApiError(400, message, param="options")
        penalizes = any(getattr(self, name) not in (None, neutral) for name, neutral in _PENALTIES.items())
        tokenization = served.inputs.tokenization
        values = {ours: value for name, ours in _OUR_NAMES.items() if (value := getattr(self, name)) is not None}
        has_own_way = not _USUAL_SAMPLING.keys().isdisjoint((*values, *tokenization.sampling_defaults))
        if not has_own_way and tokenization.model.options.generation_config == "auto":
            values |= _USUAL_SAMPLING  # without a filter, a small model soon drifts into nonsense
        if penalizes and "repeat_last_n" not in tokenization.sampling_defaults:
            values.setdefault("repeat_last_n", _USUAL_REPEAT_LAST_N)
        stops, tokenizer = [self.stop] if isinstance(self.stop, str) else self.stop or (), served.inputs.tokenizer
        # Ollama finds a stop in special tokens too, which leave no text here. Editors end their completions so.
        ids = tokenizer.convert_tokens_to_ids([stop for stop in stops if tokenizer.has_added_token(stop)])
        if hidden := list(filter(tokenizer.is_hidden, ids)):
            values["stop_token_ids"] = hidden
        if self.top_p == 0:  # which keeps only the likeliest token
            values |= {"top_p": 1.0, "top_k": 1}
        if self.num_predict is not None and self.num_predict > 0:
            values["max_tokens"] = self.num_predict
        elif self.num_predict is not None and "max_tokens" in tokenization.other_defaults:
            values["max_tokens"] = served.inputs.max_length
        return values
