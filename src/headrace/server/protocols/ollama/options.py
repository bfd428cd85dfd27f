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
_PENALTIES = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # and what asks for none
_SHARED_NAMES = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop")
_OUR_NAMES = {name: name for name in (*_SHARED_NAMES, "repeat_last_n")} | {"repeat_penalty": "repetition_penalty"}
# Samplers that Headrace lacks, each with the values that turn it off.
_MISSING_SAMPLERS = {"mirostat": (0,), "typical_p": (1, 0), "tfs_z": (1, 0)}
_OF_MIROSTAT = ("mirostat_tau", "mirostat_eta")
_OF_HARDWARE = (
    *("num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap", "use_mlock", "numa", "low_vram", "f16_kv"),
    *("draft_num_predict", "logits_all", "vocab_only", "embedding_only"),
)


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
    mirostat: int = 0
    typical_p: float = 1
    tfs_z: float = 1
    penalize_newline: bool = True

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        options = {name: value for name, value in given.items() if value is not None}
        others = options.keys() - cls.model_fields.keys() - {*_OF_MIROSTAT}
        if of_hardware := sorted(others.intersection(_OF_HARDWARE)):
            log_rarely("Ignoring the options %s: the server's flags say how a model is run.", show(of_hardware))
        if unknown := sorted(others.difference(_OF_HARDWARE)):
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
        penalizes = any(getattr(self, name) not in (None, neutral) for name, neutral in _PENALTIES.items())
        lacking = _MISSING_SAMPLERS | ({"penalize_newline": (True,)} if penalizes else {})
        for name, neutral in lacking.items():
            if (value := getattr(self, name)) not in neutral:
                message = f"options.{name} is not supported, but is {show(value)}. Leave it out."
                raise ApiError(400, message, param="options")
        tokenization = served.inputs.tokenization
        values = {ours: value for name, ours in _OUR_NAMES.items() if (value := getattr(self, name)) is not None}
        if penalizes and "repeat_last_n" not in tokenization.sampling_defaults:
            values.setdefault("repeat_last_n", _USUAL_REPEAT_LAST_N)
        if self.top_p == 0:  # which keeps only the likeliest token
            values |= {"top_p": 1.0, "top_k": 1}
        if self.num_predict is not None and self.num_predict >= 0:
            values["max_tokens"] = self.num_predict
        elif self.num_predict is not None and "max_tokens" in tokenization.other_defaults:
            values["max_tokens"] = served.inputs.max_length
        return values
