"""Turns a request's logits processors, as vLLM's users write them, into the one function that the core calls."""

import importlib
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.core.checks import show
from headrace.core.errors import RequestError
from headrace.core.request import LogitsProcessor, Request

_FORMS = "(output_ids, logits) or (prompt_ids, output_ids, logits)"


@dataclass(frozen=True)
class _Pickled:
    """A processor on its way to another process, which must give it the same kind of logits as this one would."""

    data: bytes
    takes_tensors: bool

    def __call__(self) -> Any:
        if self.takes_tensors:
            importlib.import_module("torch")
        return pickle.loads(self.data)


def portable(given: Callable[..., Any] | str) -> Callable[..., Any] | str:
    """For a replica. Lambdas and the script's own functions go by value."""
    if isinstance(given, str):
        return given
    import cloudpickle

    try:
        return _Pickled(cloudpickle.dumps(given), "torch" in sys.modules)
    except Exception as error:
        raise RequestError(
            f"The logits processor {show(given)} cannot be sent to a replica ({type(error).__name__}: {error}). "
            "Give one that can be pickled, or its import path as 'module:name'."
        ) from error


def chain_of(request: Request) -> LogitsProcessor | None:
    if not request.logits_processors:
        return None
    processors = [_instance(given) for given in request.logits_processors]
    takes_prompts = list(map(_takes_prompt, processors))
    prompt_ids = request.prompt_token_ids[request.num_virtual_tokens :]
    # vLLM passes tensors. A processor that needs them has imported torch, and the others are spared its import.
    torch = sys.modules.get("torch")

    def process(output_ids: list[int], row: NDArray[np.float32]) -> NDArray[np.float32]:
        for processor, takes_prompt in zip(processors, takes_prompts, strict=True):
            token_ids = (list(prompt_ids), list(output_ids)) if takes_prompt else (list(output_ids),)
            result = processor(*token_ids, torch.from_numpy(row) if torch else row)
            if result is None:
                raise TypeError(f"{show(processor)} returned None. It must return the logits.")
            row = np.asarray(result.detach().float().cpu() if hasattr(result, "detach") else result, np.float32)
        return row

    return process


def _instance(given: Callable[..., Any] | str) -> Callable[..., Any]:
    """A class is instantiated, and an object that has `clone` is cloned, so that each sequence has its own state."""
    try:
        given = given() if isinstance(given, _Pickled) else given
        processor = pkgutil.resolve_name(given) if isinstance(given, str) else given
        if isinstance(processor, type):
            processor = processor()
        elif hasattr(processor, "clone"):
            processor = processor.clone()
    except Exception as error:
        raise RequestError(
            f"The logits processor {show(given)} cannot be made ({type(error).__name__}: {error}). Give a function "
            f"of {_FORMS}, a class of such that takes no arguments, or its import path as 'module:name'."
        ) from error
    if not callable(processor):
        raise RequestError(f"The logits processor {show(given)} is not callable. Give a function of {_FORMS}.")
    return processor


def _takes_prompt(processor: Callable[..., Any]) -> bool:
    for count in (2, 3):
        try:
            inspect.signature(processor).bind(*range(count))
        except (TypeError, ValueError):
            continue
        return count == 3
    raise RequestError(f"The logits processor {show(processor)} must take {_FORMS}.")
