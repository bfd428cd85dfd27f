"""Adapters on the device. A module's slots are stacked, and exist from when an adapter first changes it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from headrace.backends.torch.grouping import Grouping
from headrace.backends.torch.matrices import to_tensor
from headrace.backends.torch.plugin import TorchPlugin
from headrace.backends.torch.step import Run
from headrace.core.adapters import Delta
from headrace.core.weight import Weight


class AdapterTable:
    """For one use of a module's matrix. `down` and `up` are [slot and expert, ...], with zeros beyond a slot's rank."""

    def __init__(
        self,
        module: str,
        weight: Weight,
        num_slots: int,
        place: Callable[[torch.Tensor], torch.Tensor],
        *,
        is_table: bool,
    ) -> None:
        self.module, self._weight, self._is_table = module, weight, is_table
        self._num_slots, self._place = num_slots, place
        self.down: torch.Tensor | None = None
        self.up: torch.Tensor | None = None
        self.replacements: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}  # weights and biases, by slot

    def set(self, slot: int, whole: Delta) -> bool:
        """True if a step that was compiled before would now read the wrong tensors."""
        stacks, was_replaced = (self.down, self.up), slot in self.replacements
        delta = whole.part(self._weight, is_table=self._is_table)
        down, up, weight, bias = (None if one is None else self._place(to_tensor(one)) for one in vars(delta).values())
        self.replacements.pop(slot, None)
        if weight is not None:
            self.replacements[slot] = weight, bias
        self.down, self.up = self._with(self.down, slot, down), self._with(self.up, slot, up)
        return was_replaced or weight is not None or stacks[0] is not self.down or stacks[1] is not self.up

    def _with(self, stack: torch.Tensor | None, slot: int, own: torch.Tensor | None) -> torch.Tensor | None:
        if stack is not None:
            stack.unflatten(0, (self._num_slots, -1))[slot] = 0
        if own is None:
            return stack
        own = own.view(-1, *own.shape[-2:])
        stack = own.new_zeros((self._num_slots * len(own), *own.shape[1:])) if stack is None else stack
        rows, columns = (max(0, new - old) for new, old in zip(own.shape[1:], stack.shape[1:], strict=True))
        stack = torch.nn.functional.pad(stack, (0, columns, 0, rows)) if rows or columns else stack
        stack.unflatten(0, (self._num_slots, -1))[slot, :, : own.shape[1], : own.shape[2]] = own
        return stack


@dataclass(frozen=True)
class Adapting:
    """Adds what the rows' adapters change to a module's result."""

    plugin: TorchPlugin
    num_slots: int

    def linear(self, run: Run, table: AdapterTable, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if run.slots is None:
            return y
        for slot, (weight, bias) in table.replacements.items():
            y = torch.where(run.slots[:, None] == slot, self.plugin.linear(x, weight, bias), y)
        return self.add(table, x, y, self._of_rows(run))

    def embedding(self, run: Run, table: AdapterTable, tokens: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if run.slots is None:
            return y
        for slot, (weight, _) in table.replacements.items():
            y = torch.where(run.slots[:, None] == slot, weight[tokens], y)
        if table.down is None:
            return y
        return y + self.plugin.grouped_linear(table.down[run.slots.clamp(min=0), tokens], table.up, self._of_rows(run))

    def add(self, table: AdapterTable, x: torch.Tensor, y: torch.Tensor, groups: Grouping | None) -> torch.Tensor:
        if groups is None or table.up is None:
            return y
        return y + self.plugin.grouped_linear(self.plugin.grouped_linear(x, table.down, groups), table.up, groups)

    def of_picks(self, run: Run, picks: Grouping, num_experts: int, top_k: int) -> Grouping | None:
        if run.slots is None:
            return None
        slots = run.slots.repeat_interleave(top_k)
        both = torch.where((slots >= 0) & (picks.groups < num_experts), slots * num_experts + picks.groups, -1)
        return Grouping.of(both, self.num_slots * num_experts)

    def _of_rows(self, run: Run) -> Grouping:
        grouping: Grouping = run.once("adapters", lambda: Grouping.of(run.slots, self.num_slots))
        return grouping
