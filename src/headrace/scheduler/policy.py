"""Who takes part in a step: first come, first served, but callers take turns. These are pure functions.

Streams get their rows first, so a long prompt never stalls one. room.py shares the rest of the step among the prompts.
"""

import math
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
    max_seconds: float = math.inf  # of a step, while one caller waits for another's work
    expects_arrivals: bool = False  # in the middle of a step, as a server does


def free_seats(limits: StepLimits, num_requests: int, num_chunks: int) -> int:
    """A pipeline's steps share the requests evenly, so that every stage has work."""
    return -(-min(num_requests, limits.max_num_seqs) // limits.num_stages) - num_chunks


def share_among_streams(limits: StepLimits, num_seats: int, wanted: list[int]) -> list[int]:
    """The rows that each gets. `wanted` has the rows that each could use, the oldest first."""
    if len(wanted) <= num_seats and sum(wanted) <= limits.max_rows:
        return wanted
    shares, num_rows = [], limits.max_rows
    for count in wanted:
        share = min(count, num_rows) if num_seats else 0
        shares.append(share)
        num_rows -= share
        num_seats -= share > 0
    return shares


def are_nearly_read(prompts: Sequence[TokenSequence]) -> bool:
    """Whether the next request in line may join a step that has these prompts.

    A cache may cut a prompt short, which leaves rows free. A request that was admitted into them would decode slowly
    until that prompt is done. Near its end that no longer matters.
    """
    return all(prompt.num_unread <= _NEARLY_READ for prompt in prompts)


def may_pass(limits: StepLimits, sequence: TokenSequence, prompts: Mapping[TokenSequence, int]) -> bool:
    """Whether a waiting request may start while other prompts are being read. Each has its rows in this step.

    One caller's prompts are read in order, which holds the least memory. And a request does not compute what it will
    soon find in the prefix cache.
    """
    for prompt, num_rows in prompts.items():
        if prompt.priority > sequence.priority:
            continue
        if prompt.priority < sequence.priority or prompt.caller == sequence.caller:
            return False
        ahead = prompt.num_begun + (BLOCK_TOKENS if num_rows else max(BLOCK_TOKENS, limits.max_rows))
        ahead -= ahead % BLOCK_TOKENS
        shares_scores = prompt.scores_prompt and sequence.scores_prompt
        num_skippable = sequence.num_prompt_tokens - 1 if shares_scores else sequence.num_skippable
        is_in_both = prompt.is_shareable and ahead <= min(len(prompt.token_ids), num_skippable)
        if is_in_both and prompt.prefix_hash(ahead) == sequence.prefix_hash(ahead):
            return False
    return True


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
