"""What a package needs to bring a device to Headrace. It imports torch. docs/backends.md is the guide."""

from headrace.backends.torch.attention import AttentionLayer
from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.matrices import QuantizedMatrix
from headrace.backends.torch.plugin import TorchPlugin
from headrace.backends.torch.step import Step

__all__ = ["AttentionLayer", "Grouping", "QuantizedMatrix", "Step", "TorchPlugin"]
