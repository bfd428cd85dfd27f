"""The slower path of a request with a logits processor: its step returns the logits, and they are sampled here."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import NO_CANDIDATE, NOT_FINITE, Readout, Sample
from headrace.core.checks import show
from headrace.core.request import LogitsProcessor

Logits = NDArray[np.float32]

_LARGEST = np.finfo(np.float32).max


class ProcessorError(Exception):
    """Ends the processor's own request."""


@dataclass(frozen=True)
class ProcessedSampler:
    processor: LogitsProcessor
    sampler: Callable[[Logits, Logits, Readout], Sample]  # the back end's, of the model's logits and the edited ones

    def sample(self, output_ids: list[int], logits: Logits, readout: Readout) -> Sample:
        if not np.isfinite(logits.max()):
            return Sample(NOT_FINITE, 0.0, 0, [])
        edited = self._edited(output_ids, logits)
        # The repetition penalty keeps its results finite, which would bring back a token that has been ruled out.
        history = np.array(readout.history, np.int64)
        banned_ids = [*readout.banned_ids, *history[np.isneginf(edited[history])].tolist()]
        sample = self.sampler(logits, edited, replace(readout, banned_ids=banned_ids, returns_row=False))
        if sample.token_id == NO_CANDIDATE:
            raise ProcessorError(
                "The logits processor left no token to choose from. "
                "Have it keep a finite logit for some token that the request allows."
            )
        return sample

    def _edited(self, output_ids: list[int], logits: Logits) -> Logits:
        try:
            returned = self.processor(output_ids, logits.copy())
        except Exception as error:
            raise ProcessorError(f"The logits processor raised {type(error).__name__}: {error}") from error
        if not (isinstance(returned, np.ndarray) and returned.dtype.kind in "fiu" and returned.shape == logits.shape):
            is_array = isinstance(returned, np.ndarray)
            what = f"an array of {returned.dtype} and shape {returned.shape}" if is_array else show(returned)
            raise ProcessorError(f"The logits processor returned {what}. Return logits of shape {logits.shape}.")
        with np.errstate(over="ignore"):
            edited: Logits = np.minimum(returned.astype(np.float32), _LARGEST)  # so infinity forces a token
        if np.isnan(edited).any():
            raise ProcessorError(
                f"The logits processor returned NaN for token {np.isnan(edited).argmax()}. "
                "Use -inf to rule a token out."
            )
        return edited
