"""Which tokens Whisper may write next."""

import math
from dataclasses import dataclass

import numpy as np

from headrace.weights.floats import Floats

_LATEST_OPENING = 50  # of the first timestamp, in ticks


@dataclass(frozen=True, kw_only=True)
class WhisperRules:
    """A logits processor. The vocabulary has text, then the end token, then other markers, and then timestamps."""

    end: int
    first_timestamp: int
    blank: tuple[int, ...]  # with which no text may begin
    has_timestamps: bool

    def __call__(self, output_ids: list[int], given: Floats) -> Floats:
        logits = np.asarray(given)
        logits[self.end + 1 : self.first_timestamp if self.has_timestamps else None] = -np.inf
        if not output_ids:
            logits[[*self.blank, self.end]] = -np.inf
        if self.has_timestamps:
            self._order_timestamps(output_ids, logits)
        return logits

    def _order_timestamps(self, output_ids: list[int], logits: Floats) -> None:
        """Each phrase lies between two timestamps, and those never go back."""
        first = self.first_timestamp
        if not output_ids:
            logits[:first] = logits[first + _LATEST_OPENING + 1 :] = -np.inf
            return
        latest = next(token for token in reversed(output_ids) if token >= first)
        if output_ids[-1] < first:  # in a phrase
            logits[first : latest + 1] = -np.inf
        elif len(output_ids) == 1 or output_ids[-2] >= first:  # at its start
            logits[first:] = -np.inf
        else:  # after its end
            logits[: self.end] = logits[first:latest] = -np.inf
        if _outweigh(logits[first:], float(logits[:first].max())):
            logits[:first] = -np.inf


def _outweigh(logits: Floats, rival: float) -> bool:
    """Whether these tokens together are likelier than one whose logit is `rival`.

    NumPy's exp and sum round differently on different processors. Single operations and fsum do not.
    """
    if (best := float(logits.max())) > rival or best == -math.inf:
        return best > rival
    gaps = logits.astype(np.float64) - rival
    small = gaps[gaps > -24] / 256  # the others together change less than float32's last bit
    shares = 1 + small * (1 + small / 2 * (1 + small / 3 * (1 + small / 4)))
    for _ in range(8):
        shares *= shares
    return math.fsum(shares.tolist()) > 1
