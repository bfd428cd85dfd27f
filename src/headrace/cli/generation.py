"""What `headrace generate` and `headrace chat` share."""

from typing import Annotated, Any

import typer

import headrace
from headrace.cli.terminal_text import tell
from headrace.core.lora_request import LoRARequest
from headrace.core.sampling_params import SamplingParams

SystemOption = Annotated[str | None, typer.Option(help="A system message to begin the conversation with.")]
LoraOption = Annotated[str | None, typer.Option(help="The folder or hub name of a PEFT adapter to use.")]


def adapter_request(path: str | None, engine: dict[str, Any]) -> LoRARequest | None:
    engine["enable_lora"] |= path is not None
    return None if path is None else LoRARequest(path, 1, path)


def with_defaults(params: SamplingParams, llm: "headrace.LLM") -> SamplingParams:
    """The generation config's values for the flags that were left out. Without one, max_tokens is unbounded."""
    usual, defaults = vars(SamplingParams()), vars(llm.get_default_sampling_params())
    left_out = [name for name in usual if name != "max_tokens" and getattr(params, name) == usual[name]]
    values = vars(params) | {name: defaults[name] for name in left_out}
    if params.max_tokens is not None:
        values["min_tokens"] = min(values["min_tokens"], params.max_tokens)
    return SamplingParams(**values)


def report_cut(subject: str, num_tokens: int, params: SamplingParams) -> None:
    if num_tokens == params.max_tokens:
        reason = ". Raise --max-tokens for more"
    elif params.max_tokens is None:
        reason = ", by the context, the KV cache or the model's max_new_tokens"
        reason += ". See --max-model-len, --kv-cache-tokens and --max-tokens"
    else:
        reason = ", where the context or the KV cache was full. See --max-model-len and --kv-cache-tokens"
    tell(f"headrace: {subject} was cut after {num_tokens} tokens{reason}.")
