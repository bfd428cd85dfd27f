"""How a program's cache is divided into groups, and how much of each an engine has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from headrace.core.batch import count_blocks

if TYPE_CHECKING:
    from numpy.typing import NDArray

# What some blocks or states hold. Each op of their group has one array, in the program's order, as [block or state,
# head or channel, value]. The values are in the back end's own layout, which no split changes.
Planes: TypeAlias = "list[NDArray[Any]]"


@dataclass(frozen=True)
class CacheGroup:
    """The layers whose caches follow one rule. scheduler/cache has a file for each kind."""

    kind: Literal["full_attention", "window", "recurrent"]
    window: int = 0  # the latest keys that a row sees, its own among them

    @property
    def has_blocks(self) -> bool:
        """Whether a chunk has a block table for it. Otherwise a sequence has one state."""
        return self.kind != "recurrent"

    def most_blocks(self, num_tokens: int, max_rows: int) -> int:
        """The most that a sequence of `num_tokens` holds at once, if a step has up to `max_rows` of them."""
        if not self.window:
            return count_blocks(num_tokens)
        num_seen = self.window - 1 + max_rows  # by all of a step's rows; the first may be the last of its block
        return min(count_blocks(num_tokens), 1 + count_blocks(num_seen - 1))


FULL_ATTENTION = CacheGroup("full_attention")
RECURRENT = CacheGroup("recurrent")


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """The groups' blocks share `budget_bytes`, so the groups may not all be able to reach their sizes at once."""

    sizes: Mapping[CacheGroup, int]  # the most blocks or states of each group, in the program's order
    block_bytes: Mapping[CacheGroup, int]  # of the groups that have blocks
    budget_bytes: int
    max_rows: int  # in one step
    num_tokens: int  # that the budget would hold if every layer kept them all
    max_length: int  # of one sequence. Windows make it more than `num_tokens`
    num_holders: Mapping[CacheGroup, int] = field(default_factory=dict)  # of the groups that are split by blocks

    @property
    def num_blocks(self) -> dict[CacheGroup, int]:
        return {group: size for group, size in self.sizes.items() if group.has_blocks}

    @property
    def num_states(self) -> int:
        return self.sizes.get(RECURRENT, 0)


class CacheAccess(Protocol):
    """A back end whose blocks and states can be copied out and in. A call takes effect after the steps begun so far."""

    def begin_read(self, group: CacheGroup, indices: Sequence[int]) -> Callable[[], Planes]:
        """Returns a function that waits for the copies. `indices` number blocks, or slots of state, and may be none."""

    def write_cache(
        self, group: CacheGroup, indices: Sequence[int], planes: Planes, discards: Sequence[tuple[int, int]]
    ) -> None:
        """`discards` are as a batch's `block_discards`, and come first."""
