"""Finds the plug-in and the device that the options name, and makes back ends on them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import metadata, util

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.protocol import Backend, Capacity, Limits
from headrace.backends.torch import sampler
from headrace.backends.torch.backend import TorchBackend
from headrace.backends.torch.cuda.limits import fits_attention_kernel
from headrace.backends.torch.matrices import matrix_bytes
from headrace.backends.torch.plugin import ATTENTION_FEATURES, FUSIONS, TorchPlugin, can_attend
from headrace.core.batch import Readout, Sample
from headrace.core.checks import Checker, show
from headrace.core.errors import OptionError
from headrace.core.log import logger
from headrace.core.options import EngineOptions
from headrace.core.weight import Weight, WeightSource
from headrace.program import ops
from headrace.program.program import Program

ENTRY_POINTS = "headrace.backends"
_USUAL_UTILIZATION = 0.9

_check = Checker(OptionError)


@dataclass(frozen=True)
class TorchFactory:
    options: EngineOptions

    def __call__(
        self, program: Program, source: WeightSource, capacity: Capacity, on_loaded: Callable[[Weight], None]
    ) -> Backend:
        if self.options.dtype == "float16" and _outgrows_float16(program):
            if not capacity.device_index:
                logger.warning("This model's activations can pass float16's range, so they are in bfloat16 instead.")
            return TorchFactory(replace(self.options, dtype="bfloat16"))(program, source, capacity, on_loaded)
        plugin = self._usable_plugin(capacity.device_index)
        if not plugin.pads_prompts:  # its buckets are then only for speed
            plugin.context_buckets = [min(tokens, capacity.max_context) for tokens in plugin.context_buckets]
            if self.options.enforce_eager or any(_attends_in_a_loop(plugin, op) for op in program.ops):
                plugin.row_buckets = ()
        if plugin.device.type == "cpu":
            torch.set_num_threads(capacity.num_threads)
        if plugin.device.type == "cuda" and not capacity.device_index:
            logger.warning(
                "The CUDA path has not yet been run on a GPU. `headrace conformance torch` checks it on yours."
            )
        return TorchBackend(plugin, program, source, capacity, on_loaded)

    def weight_bytes(self, weight: Weight) -> int:
        plugin = self._plugin(0)
        return matrix_bytes(weight, plugin.dtype if weight.is_matrix else torch.float32, plugin.quantized_kinds)

    def limits(self, device_index: int) -> Limits:
        plugin, memory = self._usable_plugin(device_index), None
        if sizes := plugin.memory():
            free, total = sizes
            share = self.options.gpu_memory_utilization or _USUAL_UTILIZATION
            memory = free if self.options.kv_cache_memory_bytes else min(free, int(total * share))
        if not (plugin.row_buckets and plugin.pads_prompts):
            return Limits(memory)
        return Limits(memory, max(plugin.row_buckets), max(plugin.context_buckets, default=None))

    def sample(self, logits: NDArray[np.float32], edited: NDArray[np.float32], readout: Readout) -> Sample:
        results = sampler.read_logits(torch.tensor(logits[None]), [readout], None, torch.tensor(edited[None]))
        return sampler.to_samples(results, [readout])[0]

    @property
    def uses_gpus(self) -> bool:
        return bool(self._device.type == "cuda")

    @cached_property
    def _device(self) -> torch.device:
        name, backend = self.options.device, self.options.backend
        if name == "auto":
            name = (
                ("cuda" if torch.cuda.is_available() else "cpu")
                if backend in ("torch", "triton")
                else _find(backend).default_device
            )
        elif backend not in ("torch", "triton"):
            _find(backend)  # whose import may teach torch the device
        try:
            return torch.device(name)
        except RuntimeError:
            _check.refuse("device", name, "a torch device, such as 'cpu', 'cuda' or 'cuda:1'")

    @cached_property
    def _class(self) -> type[TorchPlugin]:
        backend = self.options.backend
        if backend not in ("torch", "triton"):
            return _find(backend)
        if backend == "torch" and not self.uses_gpus:
            return TorchPlugin
        if not util.find_spec("triton"):
            raise OptionError("The CUDA kernels need Triton. Run `pip install 'headrace[torch]'`, on Linux.")
        from headrace.backends.torch.cuda.plugin import TritonPlugin

        return TritonPlugin

    def _plugin(self, device_index: int) -> TorchPlugin:
        """A host's ranks take consecutive devices."""
        device, dtype = self._device, self.options.dtype
        if device.type not in ("cpu", "meta"):
            device = torch.device(device.type, (device.index or 0) + device_index)
        return self._class(device, None if dtype == "auto" else getattr(torch, dtype))

    def _usable_plugin(self, device_index: int) -> TorchPlugin:
        try:
            torch.empty(0, device=(device := self._device))
            plugin = self._plugin(device_index)
            torch.empty(0, device=(device := plugin.device))
        except (RuntimeError, AssertionError, ImportError) as error:
            raise OptionError(
                f"The device {show(str(device))} cannot be used: {str(error).splitlines()[0][:200]}. Install a "
                "build of torch for it and check its driver, give each rank a device, or leave device out."
            ) from None
        return plugin


def _outgrows_float16(program: Program) -> bool:
    """Whether branches end in an RMS norm, as Gemma's do. Those norms' weights drive its residual past 65,504."""
    normed = {op.out for op in program.ops if isinstance(op, ops.Norm) and op.weight and not op.centered}
    return any(isinstance(op, ops.Add) and normed.intersection(op.inputs) for op in program.ops)


def _attends_in_a_loop(plugin: TorchPlugin, op: ops.Op) -> bool:
    """Over the whole padded context, which would make a graph of hundreds of thousands of nodes."""
    return isinstance(op, ops.Attention) and not (
        can_attend(plugin, op) and fits_attention_kernel(op.head_dim, op.keys, op.values)
    )


def _find(name: str) -> type[TorchPlugin]:
    points = metadata.entry_points(group=ENTRY_POINTS)
    if name not in points.names:
        known = ", ".join(map(repr, ["cpu", "reference", "torch", *sorted(points.names)]))
        raise OptionError(f"backend is {show(name)}, but there are only {known}. Install the package that brings it.")
    try:
        found = points[name].load()
    except Exception as error:
        raise OptionError(
            f"The back end {show(name)} cannot be imported ({error!r}). Install its package again."
        ) from error
    if not (isinstance(found, type) and issubclass(found, TorchPlugin)):
        _check.refuse(f"the entry point {show(name)}", found, "a subclass of headrace.plugins.TorchPlugin")
    for fusion in found.declined_fusions:
        _check.choice(f"each fusion that {show(name)} declines", fusion, FUSIONS)
    for feature in found.attention_features:
        _check.choice(f"each attention feature of {show(name)}", feature, ATTENTION_FEATURES)
    return found
