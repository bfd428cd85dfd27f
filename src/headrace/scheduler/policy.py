"""Who gets a step's rows: first come, first served. These are pure functions of counts.

A request is admitted only while the step has room. So only the newest running request can be far from the end of its
prompt, and it gets the rows that the older ones leave: a long prompt never stalls a stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.core.batch import BLOCK_TOKENS

_NEARLY_READ = 2 * BLOCK_TOKENS


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    max_rows: int
    max_num_seqs: int
    num_stages: int = 1  # of a pipeline, which has a step in flight for each
    whole_prompts: bool = False  # which cannot be cut; one that exceeds `max_rows` runs alone


@dataclass(slots=True)
class Load:
    """The engine's requests, and what the step that is being made has so far."""

    num_requests: int  # running or waiting
    num_chunks: int
    num_rows: int
    num_unread: int  # the tokens that its last chunk leaves for later steps


def share_rows(limits: StepLimits, load: Load, wanted: Sequence[int]) -> list[int]:
    """The rows that each request gets in the step. `wanted` has the rows that each could use, the oldest first."""
    num_seats, num_rows = _free_seats(limits, load), limits.max_rows - load.num_rows
    if len(wanted) <= num_seats and (limits.whole_prompts or sum(wanted) <= num_rows):
        return list(wanted)
    shares = []
    for count in wanted:
        share = min(count, num_rows) if num_seats else 0
        shares.append(share)
        num_rows -= share
        num_seats -= share > 0
    return shares


def has_room(limits: StepLimits, load: Load, prompt_length: int) -> bool:
    """Whether a waiting request may join the step."""
    if not _free_seats(limits, load):
        return False
    # A cache may cut a prompt short, which leaves rows free. A request that was admitted into them would decode slowly
    # until that prompt is done. Near its end that no longer matters.
    if load.num_unread > _NEARLY_READ:
        return False
    needed = prompt_length if limits.whole_prompts else 1
    return not load.num_chunks or load.num_rows + needed <= limits.max_rows


def _free_seats(limits: StepLimits, load: Load) -> int:
    """A pipeline's steps share the requests evenly, so that every stage has work."""
    return -(-min(load.num_requests, limits.max_num_seqs) // limits.num_stages) - load.num_chunks
