"""Who gets a step's rows: first come, first served, but callers take turns. These are pure functions of counts.

A request is admitted only while the step has room. So only the newest running request can be far from the end of its
prompt, and it gets the rows that the older ones leave: a long prompt never stalls a stream.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from headrace.core.batch import BLOCK_TOKENS
from headrace.scheduler.sequence import TokenSequence

_NEARLY_READ = 2 * BLOCK_TOKENS


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    max_rows: int
    max_num_seqs: int
    num_stages: int = 1  # of a pipeline, which has a step in flight for each
    whole_prompts: bool = False  # which cannot be cut; one that exceeds `max_rows` runs alone
    # How many more sequences one caller may have in a step than another. It is for devices where each adds to the time.
    max_lead: int | None = None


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


def is_full(limits: StepLimits, num_running: int) -> bool:
    """Whether there will be no room until a request ends, as against until a prompt has been read."""
    return num_running >= min(limits.max_num_seqs, limits.max_rows * limits.num_stages)


def caller_to_displace(num_running: Mapping[int, int], waiting_caller: int) -> int | None:
    """Who must give up a place to a caller that finds none: one that would still have as many afterwards."""
    most = max(num_running.values(), default=0)
    if most < num_running.get(waiting_caller, 0) + 2:
        return None
    return next(caller for caller, count in num_running.items() if count == most)


def is_far_ahead(limits: StepLimits, num_running: Mapping[int, int], caller: int) -> bool:
    """Whether a further sequence of this caller's would have to sit the step out."""
    count = num_running.get(caller, 0)
    if limits.max_lead is None or count <= limits.max_lead:
        return False
    return count >= min(num_running.values()) + limits.max_lead


def taking_part(
    limits: StepLimits, num_running: Mapping[int, int], running: list[TokenSequence]
) -> list[TokenSequence]:
    """The running sequences, without the newest of a caller that is so far ahead that they would slow the others."""
    if limits.max_lead is None or len(running) <= len(num_running) + limits.max_lead:
        return running
    most = min(num_running.values()) + limits.max_lead
    if max(num_running.values()) <= most:
        return running
    seen: Counter[int] = Counter()
    chosen = []
    for sequence in running:
        seen[sequence.caller] += 1
        if seen[sequence.caller] <= most:
            chosen.append(sequence)
    return chosen


def _free_seats(limits: StepLimits, load: Load) -> int:
    """A pipeline's steps share the requests evenly, so that every stage has work."""
    return -(-min(load.num_requests, limits.max_num_seqs) // limits.num_stages) - load.num_chunks
