"""The sampler, by sorting. It draws the same noise as csrc/executor/sampler.cpp, so both choose the same token."""

import numpy as np
from numpy.typing import NDArray

from headrace.core.batch import NO_CANDIDATE, NOT_FINITE, Readout, Sample, Sampling

Array = NDArray[np.float64]

_MASK = (1 << 64) - 1


def read_logits(row: NDArray[np.float32], readout: Readout) -> Sample:
    logits = row.astype(np.float64)
    if not np.isfinite(logits.max()):
        return Sample(NOT_FINITE, 0.0, 0, [])
    token = readout.target_id if readout.sampling is None else _choose(logits.copy(), readout, readout.sampling)
    if token < 0 or readout.num_logprobs is None:
        return Sample(token, 0.0, 0, [])
    logprobs = logits - logits.max() - np.log(np.exp(logits - logits.max()).sum())
    best = np.argsort(-logits, kind="stable")[: readout.num_logprobs]
    rank = 1 + int((logits > logits[token]).sum())
    return Sample(token, float(logprobs[token]), rank, [(int(other), float(logprobs[other])) for other in best])


def _choose(logits: Array, readout: Readout, sampling: Sampling) -> int:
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
    if not np.isfinite(logits.max()):
        return NO_CANDIDATE
    if sampling.temperature == 0:
        return int(logits.argmax())

    weights = np.exp((logits - logits.max()) / sampling.temperature)
    weights[weights < sampling.min_p] = 0
    if 0 < sampling.top_k < len(weights):
        weights[weights < np.sort(weights)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        masses = descending.cumsum()
        weights[weights < descending[np.searchsorted(masses, sampling.top_p * masses[-1])]] = 0
    return int((weights / _exponential_noise(len(weights), sampling, readout.position)).argmax())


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
