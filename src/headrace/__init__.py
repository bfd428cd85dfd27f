"""Run Qwen, Llama and GPT-NeoX models straight from their published checkpoints."""

from typing import TYPE_CHECKING

from headrace.core.errors import GenerationError, HeadraceError, ModelError, OptionError, RequestError
from headrace.core.lora_request import LoRARequest
from headrace.core.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.core.pooling import PoolingParams, PoolingRequestOutput
from headrace.core.sampling_params import SamplingParams
from headrace.core.structured import StructuredOutputsParams

if TYPE_CHECKING:
    from headrace.api.llm import LLM
else:  # the engine is imported on first use, so that `headrace --help` does not wait for it

    def __getattr__(name: str) -> type:
        if name != "LLM":
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        from headrace.api.llm import LLM

        return LLM

    def __dir__() -> list[str]:
        return [*globals(), "LLM"]


__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "GenerationError",
    "HeadraceError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "OptionError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
