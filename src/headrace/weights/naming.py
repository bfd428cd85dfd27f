"""Where a family's published files part from the names and the layout that its program has."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Naming:
    """It holds for the family's checkpoints and for its adapters."""

    replacements: tuple[tuple[str, str], ...] = ()  # a piece of a stored name, and what the program has in its place
    interleaves_experts: bool = False  # whether a fused gate_up_proj has its gate's rows and its up's rows in turn
    experts_inputs_first: bool = False  # whether fused experts are [expert, inputs, outputs] in transformers

    def in_program(self, name: str) -> str:
        """`name` is a tensor's or a module's."""
        name += "."
        for stored, ours in self.replacements:
            name = name.replace(stored, ours)
        return name[:-1]


USUAL_NAMING = Naming()
