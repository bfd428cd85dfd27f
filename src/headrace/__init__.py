"""Run and serve language models straight from their published checkpoints."""

import importlib
from typing import TYPE_CHECKING

from headrace.core.collector import collector_paused
from headrace.core.errors import EngineDeadError, GenerationError, HeadraceError, ModelError, OptionError, RequestError
from headrace.core.lora_request import LoRARequest
from headrace.core.metrics import Counter, Gauge, Histogram, Metric, Vector
from headrace.core.outputs import CompletionOutput, Logprob, RequestOutput
from headrace.core.pooler_config import PoolerConfig
from headrace.core.pooling import PoolingOutput, PoolingParams, PoolingRequestOutput
from headrace.core.prompts import PromptType, TextPrompt, TokensPrompt
from headrace.core.sampling_params import RequestOutputKind, SamplingParams
from headrace.core.structured import StructuredOutputsParams

if TYPE_CHECKING:
    from headrace.api.async_llm import AsyncLLM, AsyncLLMEngine
    from headrace.api.engine_args import AsyncEngineArgs, EngineArgs
    from headrace.api.llm import LLM
    from headrace.api.llm_engine import LLMEngine
    from headrace.core.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from headrace.core.transcript import Segment, Transcript, TranscriptionParams
else:  # these are imported on first use, so that `headrace --help` does not wait for the engine
    _MODULES = {
        "LLM": "api.llm",
        "LLMEngine": "api.llm_engine",
        **dict.fromkeys(("AsyncLLM", "AsyncLLMEngine"), "api.async_llm"),
        **dict.fromkeys(("AsyncEngineArgs", "EngineArgs"), "api.engine_args"),
        **dict.fromkeys(("BeamSearchOutput", "BeamSearchParams", "BeamSearchSequence"), "core.beam_search"),
        **dict.fromkeys(("Segment", "Transcript", "TranscriptionParams"), "core.transcript"),
    }

    def __getattr__(name: str) -> type:
        if name not in _MODULES:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        with collector_paused():
            importlib.import_module("numpy")  # first, since from deep in a chain of imports it took 40 ms longer
            return getattr(importlib.import_module(f"headrace.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULES]


__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "Counter",
    "EngineArgs",
    "EngineDeadError",
    "Gauge",
    "GenerationError",
    "HeadraceError",
    "Histogram",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "Metric",
    "ModelError",
    "OptionError",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "Segment",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Transcript",
    "TranscriptionParams",
    "Vector",
]
