"""Decides which request, if any, has killed a replica. Having been there is no evidence."""

from collections.abc import Collection
from dataclasses import dataclass, field

from headrace.engine.link import Death
from headrace.engine.marks import BEING_PREPARED

TRIAL_TOKENS = 4  # that a suspect must add to its output. A step that checks drafts runs a few tokens ahead
SUDDEN_SECONDS = 10.0
SUDDEN_DEATHS_FOR_TRIAL, SUDDEN_DEATHS_FOR_GUILT = 3, 5


@dataclass(eq=False, slots=True)
class Siblings:
    """The `n` completions of one prompt, which are one request to their user, and so fail together."""

    request_ids: list[int] = field(default_factory=list)
    has_crashed: bool = False  # a replica, in their logits processor


@dataclass(eq=False, slots=True)
class Record:
    """What is held against one request."""

    request_id: int
    siblings: Siblings
    sent_at: float = 0.0  # to its present replica
    marked_at: int | None = None  # the token for which its logits processor was running at a death
    # The rest is forgotten once it has gone on.
    is_suspect: bool = False  # so it must run alone
    num_sudden_deaths: int = 0  # that came from outside, but soon after it had arrived
    num_new_tokens: int = 0  # since the latest death

    def note_tokens(self, count: int) -> None:
        self.num_new_tokens += count
        if self.num_new_tokens >= TRIAL_TOKENS:
            self.acquit()

    def acquit(self) -> None:
        self.is_suspect, self.num_sudden_deaths = False, 0


def judge(death: Death, present: Collection[Record], now: float) -> Record | None:
    """Returns one that has killed two replicas, or else notes what counts against each.

    `present` has the requests that the replica may have been working on. A suspect is alone there, unless another
    request was still being prepared. That is done beside the steps, so it casts doubt, but proves nothing.
    """
    for record in present:
        record.num_new_tokens = 0
    stepping = next((one for one in present if death.marks.get(one.request_id, BEING_PREPARED) != BEING_PREPARED), None)
    if stepping:
        if _has_done_it_before(stepping, death):
            return stepping
        stepping.marked_at = death.marks[stepping.request_id]
    if not death.is_crash:
        return _judge_kill(present, now)
    if len(present) == 1 and (alone := next(iter(present))).is_suspect:
        return alone
    if stepping and len(death.marks) == 1:
        stepping.siblings.has_crashed = True
    else:
        for record in present:
            record.is_suspect = True
    return None


def _judge_kill(present: Collection[Record], now: float) -> Record | None:
    for record in present:
        record.num_sudden_deaths += now - record.sent_at < SUDDEN_SECONDS
        if record.is_suspect and record.num_sudden_deaths >= SUDDEN_DEATHS_FOR_GUILT:
            return record
        record.is_suspect |= record.num_sudden_deaths >= SUDDEN_DEATHS_FOR_TRIAL
    return None


def _has_done_it_before(record: Record, death: Death) -> bool:
    """A slow processor is running at most kills from outside, but hardly twice at the same token."""
    if death.is_crash and record.siblings.has_crashed:
        return True
    is_clear = len(death.marks) == 1 or not death.is_crash
    return is_clear and record.marked_at == death.marks[record.request_id]
