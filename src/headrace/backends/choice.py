"""The back end that the options name. Only that one is imported."""

from importlib import util

from headrace.backends.protocol import Factory
from headrace.core.errors import OptionError
from headrace.core.options import EngineOptions


def choose_backend(options: EngineOptions) -> Factory:
    if options.backend == "reference":
        from headrace.backends.reference.backend import ReferenceBackend

        return ReferenceBackend
    if options.backend == "cpu":
        from headrace.backends.cpu.backend import CpuBackend

        return CpuBackend
    if not util.find_spec("torch"):
        raise OptionError(
            f"backend={options.backend!r} and device={options.device!r} need PyTorch. "
            "Run `pip install 'headrace[torch]'`, or leave both out to use the CPU."
        )
    from headrace.backends.torch.factory import TorchFactory

    return TorchFactory(options)
