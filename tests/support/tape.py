"""A tracer that records torch's operators and replays them, as `make_fx` does in many times as long."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []  # they keep their tensors, whose ids therefore stay unique

    @classmethod
    def _should_skip_dynamo(cls):
        """Or torch would wrap each call for a compiler that is not running."""
        return False

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} reads a value back"
        self.calls.append((operator, arguments, keywords or {}, result := operator(*arguments, **keywords or {})))
        return result


def record(function, inputs):
    """As `TorchPlugin.compile`. Whatever Python has worked out from a tensor's values stays as it was recorded."""
    with _Recorder() as recorder:
        outputs = function(inputs)

    def replay():
        fresh = {}

        def current(value):
            return [current(one) for one in value] if isinstance(value, list | tuple) else fresh.get(id(value), value)

        for operator, arguments, keywords, old in recorder.calls:
            new = operator(*current(arguments), **{name: current(value) for name, value in keywords.items()})
            pairs = [(old, new)] if isinstance(old, torch.Tensor) else zip(old, new, strict=True)
            fresh.update((id(recorded), tensor) for recorded, tensor in pairs)
        return current(outputs)

    return replay
