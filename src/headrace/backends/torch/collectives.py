"""A rank's groups as torch.distributed process groups: NCCL between GPUs, and else gloo."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed

from headrace.backends.protocol import EXCHANGE_TIMEOUT, Group


class Collective:
    def __init__(self, group: Group, device: torch.device) -> None:
        self.size, self.index = group.size, group.index
        store = group.store() if group.store else torch.distributed.FileStore(f"/dev/fd/{group.file}", -1)
        self._home = device if device.type == "cuda" else torch.device("cpu")  # other devices go through the host
        if device.type == "cuda":
            options = torch.distributed.ProcessGroupNCCL.Options()
            options._timeout = EXCHANGE_TIMEOUT
            self._group = torch.distributed.ProcessGroupNCCL(store, self.index, self.size, options)
        else:
            self._group = torch.distributed.ProcessGroupGloo(store, self.index, self.size, EXCHANGE_TIMEOUT)

    def gather(self, x: torch.Tensor) -> list[torch.Tensor]:
        own = x.to(self._home).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._run("allgather", [parts], [own])
        return [part.to(x.device) for part in parts]

    def gather_columns(self, x: torch.Tensor, bounds: Sequence[int]) -> torch.Tensor:
        widths = [end - first for first, end in pairwise(bounds)]
        parts = self.gather(torch.nn.functional.pad(x, (0, max(widths) - x.shape[1])))
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        total = x.to(self._home, copy=True).contiguous()
        self._run("allreduce", [total])
        return total.to(x.device)

    def send(self, x: torch.Tensor) -> None:
        self._run("send", [x.to(self._home).contiguous()], 1, 0)

    def receive(self, x: torch.Tensor) -> None:
        arrived = x.to(self._home)
        self._run("recv", [arrived], 0, 0)
        x.copy_(arrived)

    def _run(self, name: str, *arguments: Any) -> None:
        try:
            getattr(self._group, name)(*arguments).wait()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ConnectionError(f"it cannot reach another rank ({str(error).splitlines()[0]})") from None
