"""Decides which request, if any, has killed a replica. Having been there is no evidence."""

from collections.abc import Collection
from dataclasses import dataclass

from headrace.engine.link import Death

TRIAL_TOKENS = 4  # that a suspect must add to its output. A step that checks drafts runs a few tokens ahead
SUDDEN_SECONDS = 10.0
SUDDEN_DEATHS_FOR_TRIAL, SUDDEN_DEATHS_FOR_GUILT = 3, 5


@dataclass(eq=False, slots=True)
class Record:
    """What is held against one request."""

    request_id: int
    sent_at: float = 0.0  # to its present replica
    # Its own code, a logits processor or a grammar, was running at a death: at which token, and whether at a crash.
    marked_at: int | None = None
    has_crashed: bool = False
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


def judge(death: Death, present: Collection[Record], now: float) -> list[Record]:
    """Returns those that have killed two replicas, and notes what counts against the others.

    `present` has the replica's requests but for the paused ones. If one of them is a suspect, it is the only one.
    """
    marked = [record for record in present if record.request_id in death.marks]
    guilty = [record for record in marked if _has_done_it_before(record, death)]
    for record in marked:
        record.marked_at = death.marks[record.request_id]
        record.has_crashed |= death.is_crash
    for record in present:
        record.num_new_tokens = 0
    if guilty:
        return guilty
    for record in present:
        if death.is_crash:
            is_guilty = record.is_suspect
            record.is_suspect |= not marked
        else:
            record.num_sudden_deaths += now - record.sent_at < SUDDEN_SECONDS
            is_guilty = record.is_suspect and record.num_sudden_deaths >= SUDDEN_DEATHS_FOR_GUILT
            record.is_suspect |= record.num_sudden_deaths >= SUDDEN_DEATHS_FOR_TRIAL
        if is_guilty:
            guilty.append(record)
    return guilty


def _has_done_it_before(record: Record, death: Death) -> bool:
    """A slow processor is running at most kills from outside, but hardly twice at the same token."""
    return (death.is_crash and record.has_crashed) or record.marked_at == death.marks[record.request_id]
