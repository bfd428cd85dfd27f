"""The sampler, by sorting. It draws the same noise as csrc/executor/sampler.cpp, so both choose the same token."""

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import NO_CANDIDATE, NOT_FINITE, Readout, Sample, Sampling

Array = NDArray[np.float64]

_MASK = (1 << 64) - 1


@np.errstate(all="ignore")
def read_logits(row: NDArray[np.float32], readout: Readout, edited: NDArray[np.float32] | None = None) -> Sample:
    """If a logits processor has made `edited` from the row, the token is chosen from those."""
    logits = row.astype(np.float64)
    if not np.isfinite(logits.max()):
        return Sample(NOT_FINITE, 0.0, 0, [])
    token = readout.target_id
    if sampling := readout.sampling:
        processed = _adjusted((row if edited is None else edited).astype(np.float64), readout, sampling)
        if not np.isfinite(processed.max()):
            return Sample(NO_CANDIDATE, 0.0, 0, [])
        if sampling.temperature == 0:
            token = int(processed.argmax())
        else:
            processed = _filtered(processed / sampling.temperature, sampling)
            weights = np.exp(processed - processed.max())
            token = int((weights / _exponential_noise(len(weights), sampling, readout.position)).argmax())
        if readout.logprobs_mode.startswith("processed"):
            logits = processed
    return Sample(token, 0.0, 0, []) if readout.num_logprobs is None else _scored(token, logits, readout)


def _scored(token: int, logits: Array, readout: Readout) -> Sample:
    scores = logits
    if readout.logprobs_mode.endswith("logprobs"):
        scores = logits - logits.max() - np.log(np.exp(logits - logits.max()).sum())
    best = np.argsort(-logits, kind="stable")[: readout.num_logprobs]
    top = [(int(other), float(scores[other])) for other in best if logits[other] > -np.inf]
    own, *listed = (
        (one, float(scores[one]), 1 + int((logits > logits[one]).sum())) for one in (token, *readout.logprob_token_ids)
    )
    return Sample(*own, top, listed)


def _adjusted(logits: Array, readout: Readout, sampling: Sampling) -> Array:
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    seen, penalty = list(set(readout.history)), sampling.repetition_penalty
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = np.bincount(np.array(readout.history[readout.num_prompt_tokens :], int), minlength=len(logits))
    logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    logits[list(readout.banned_ids)] = -np.inf
    if readout.mask:
        logits[
            np.unpackbits(np.frombuffer(readout.mask, np.uint8), count=len(logits), bitorder="little") == 0
        ] = -np.inf
    return logits


def _filtered(logits: Array, sampling: Sampling) -> Array:
    logits[np.exp(logits - logits.max()) < sampling.min_p] = -np.inf
    if 0 < sampling.top_k < len(logits):
        logits[logits < np.sort(logits)[-sampling.top_k]] = -np.inf
    if sampling.top_p < 1:
        descending = np.sort(logits)[::-1]
        masses = np.exp(descending - descending[0]).cumsum()
        logits[logits < descending[np.searchsorted(masses, sampling.top_p * masses[-1])]] = -np.inf
    return logits


def noise_key(sampling: Sampling, position: int) -> int:
    return _scramble(_scramble(_scramble(sampling.seed) + sampling.sample_index) + position)


def _exponential_noise(count: int, sampling: Sampling, position: int) -> Array:
    key = noise_key(sampling, position)
    bits = (np.arange(count, dtype=np.uint32) + np.uint32(key & 0xFFFFFFFF)) * np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> 16 ^ np.uint32(key >> 32)) * np.uint32(0x7FEB352D)
    bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
    noise: Array = -np.log1p(-(((bits ^ bits >> 16) >> 1) + 0.5) / 2**31)
    return noise


def _scramble(bits: int) -> int:
    """SplitMix64."""
    bits = (bits + 0x9E3779B97F4A7C15) & _MASK
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _MASK
    return bits ^ bits >> 31
