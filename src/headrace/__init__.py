"""Run Qwen, Llama and GPT-NeoX models straight from their published checkpoints."""

from headrace.core.adapters import LoRARequest
from headrace.core.errors import GenerationError, HeadraceError, ModelError, OptionError, RequestError
from headrace.core.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.core.pooling import PoolingParams, PoolingRequestOutput
from headrace.core.sampling_params import SamplingParams
from headrace.core.structured import StructuredOutputsParams
from headrace.engine.llm import LLM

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
