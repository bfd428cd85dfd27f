"""Samples on the device, with the noise of the other back ends. Only tokens and their logprobs come back."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.backends.reference.sampler import noise_key
from headrace.backends.torch.step import Arrays, Tensors, upload
from headrace.core.batch import NO_CANDIDATE, NOT_FINITE, Readout, Sample, Sampling

_LOW_BITS = 0xFFFFFFFF
_LARGEST = torch.finfo(torch.float32).max
_SETTINGS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def read_logits(
    logits: torch.Tensor, readouts: Sequence[Readout], pending: torch.Tensor | None, edited: torch.Tensor | None = None
) -> Tensors:
    """One row for each readout. `pending` are the previous step's tokens, which a history may end with.

    If a logits processor has made `edited` from the logits, the tokens are chosen from those.
    """
    samplings = [readout.sampling or Sampling() for readout in readouts]
    given = upload(_arrays(readouts, samplings, logits.shape[1]), logits.device)
    logits, tokens = logits.float(), given["target_ids"]
    reported = logits
    if any(readout.sampling for readout in readouts):
        processed = adjusted = _adjusted(logits if edited is None else edited, given, pending)
        chosen = adjusted.argmax(1)
        if any(sampling.temperature for sampling in samplings):
            filters = any(sampling.top_k or sampling.top_p < 1 for sampling in samplings)
            weights = _weights(adjusted, given, filters)
            chosen = torch.where(given["temperature"][:, 0] > 0, _draw(weights, given), chosen)
            if "is_processed" in given:
                processed = _filtered(adjusted, weights, given)
        tokens = torch.where(tokens < 0, torch.where(adjusted.amax(1).isfinite(), chosen, NO_CANDIDATE), tokens)
        if "is_processed" in given:
            reported = torch.where(given["is_processed"] > 0, processed, logits)
    results = {"tokens": (tokens := torch.where(logits.amax(1).isfinite(), tokens, NOT_FINITE))}
    if (count := max(-1 if readout.num_logprobs is None else readout.num_logprobs for readout in readouts)) >= 0:
        results |= _scores(reported, tokens, count, given)
    return results


def _scores(logits: torch.Tensor, tokens: torch.Tensor, count: int, given: Tensors) -> Tensors:
    scores, own = logits.log_softmax(1), tokens.clamp(min=0)[:, None]
    if "is_logits" in given:
        scores = torch.where(given["is_logits"] > 0, logits, scores)
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :count] if count else own[:, :0]
    results = {
        "logprobs": scores.gather(1, own)[:, 0],
        "ranks": 1 + (logits > logits.gather(1, own)).sum(1),
        "top_ids": best,
        "top_logprobs": scores.gather(1, best),
    }
    if (listed := given.get("listed_ids")) is not None:
        ascending = logits.sort().values
        num_not_above = torch.searchsorted(ascending, logits.gather(1, listed), right=True)
        results |= {"listed_logprobs": scores.gather(1, listed), "listed_ranks": 1 + logits.shape[1] - num_not_above}
    return results


def to_samples(results: Tensors, readouts: Sequence[Readout]) -> list[Sample]:
    """From `read_logits`' results, on the host."""
    lists = {name: tensor.tolist() for name, tensor in results.items()}
    samples = []
    for index, (token, readout) in enumerate(zip(lists["tokens"], readouts, strict=True)):
        if token < 0 or (count := readout.num_logprobs) is None:
            samples.append(Sample(token, 0.0, 0, []))
        else:
            best = zip(lists["top_ids"][index][:count], lists["top_logprobs"][index], strict=False)
            top = [(other, logprob) for other, logprob in best if logprob > -torch.inf]
            listed = [
                (other, lists["listed_logprobs"][index][at], lists["listed_ranks"][index][at])
                for at, other in enumerate(readout.logprob_token_ids)
            ]
            samples.append(Sample(token, lists["logprobs"][index], lists["ranks"][index], top, listed))
    return samples


def _arrays(readouts: Sequence[Readout], samplings: Sequence[Sampling], vocab_size: int) -> Arrays:
    def listed(name: str, lists: Sequence[Sequence[int]]) -> Arrays:
        rows = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        return (
            {f"{name}_rows": rows, f"{name}_ids": np.fromiter(chain.from_iterable(lists), np.int64)}
            if len(rows)
            else {}
        )

    keys = [noise_key(sampling, readout.position) for sampling, readout in zip(samplings, readouts, strict=True)]
    arrays: dict[str, NDArray[Any]] = {
        **{name: np.array([[getattr(one, name)] for one in samplings], np.float32) for name in _SETTINGS},
        "top_k": np.array([[one.top_k if 0 < one.top_k < vocab_size else vocab_size] for one in samplings], np.int64),
        "keys": np.array([[key & _LOW_BITS, key >> 32] for key in keys], np.int64),
        "target_ids": np.array([-1 if readout.sampling else readout.target_id for readout in readouts], np.int64),
        **listed("banned", [readout.banned_ids for readout in readouts]),
        **listed("biased", [[token for token, _ in one.logit_bias] for one in samplings]),
        **listed("seen", [readout.history for readout in readouts]),
        "biases": np.array([bias for one in samplings for _, bias in one.logit_bias], np.float32),
    }
    modes = {
        "is_processed": [bool(one.sampling) and one.logprobs_mode.startswith("processed") for one in readouts],
        "is_logits": [one.logprobs_mode.endswith("logits") for one in readouts],
    }
    arrays |= {name: np.array(flags, np.int64)[:, None] for name, flags in modes.items() if any(flags)}
    if "seen_ids" in arrays:
        arrays["is_output"] = np.concatenate(
            [np.arange(len(one.history)) >= one.num_prompt_tokens for one in readouts]
        ).astype(np.float32)
        ends = np.cumsum([len(readout.history) for readout in readouts])
        unknown = [
            (end - 1, one.token_source)
            for end, one in zip(ends, readouts, strict=True)
            if one.history and one.token_source >= 0
        ]
        arrays["unknown"] = np.array(unknown, np.int64).reshape(-1, 2)
    if width := max(len(readout.logprob_token_ids) for readout in readouts):
        padded = [[*one.logprob_token_ids, *[0] * (width - len(one.logprob_token_ids))] for one in readouts]
        arrays["listed_ids"] = np.array(padded, np.int64)
    if any(readout.mask for readout in readouts):
        size = -(-vocab_size // 8)
        masks = bytearray().join(readout.mask[:size] or b"\xff" * size for readout in readouts)
        arrays["masks"] = np.frombuffer(masks, np.uint8).reshape(-1, size)
    return arrays


def _adjusted(logits: torch.Tensor, given: Tensors, pending: torch.Tensor | None) -> torch.Tensor:
    if "biased_ids" in given:
        logits = logits.index_put((given["biased_rows"], given["biased_ids"]), given["biases"], accumulate=True)
    if "seen_ids" in given:
        if pending is not None and len(given["unknown"]):
            given["seen_ids"][given["unknown"][:, 0]] = pending[given["unknown"][:, 1]].clamp(min=0)
        at, penalty = (given["seen_rows"], given["seen_ids"]), given["repetition_penalty"]
        penalized = torch.where(logits > 0, logits / penalty, logits * penalty).clamp(-_LARGEST, _LARGEST)
        counts = torch.zeros_like(logits).index_put(at, given["is_output"], accumulate=True)
        logits = logits.index_put(at, penalized[at])
        logits = logits - given["frequency_penalty"] * counts - given["presence_penalty"] * (counts > 0)
    if "banned_ids" in given:
        logits = logits.index_put((given["banned_rows"], given["banned_ids"]), logits.new_full((), -torch.inf))
    if "masks" in given:
        bits = given["masks"][..., None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits = logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
    return logits


def _weights(logits: torch.Tensor, given: Tensors, filters: bool) -> torch.Tensor:
    """In proportion to each token's chance. The best weighs 1."""
    weights = ((logits - logits.amax(1, keepdim=True)) / given["temperature"].clamp(min=1e-30)).exp()
    weights = weights.masked_fill(weights < given["min_p"], 0)
    if filters:
        descending = weights.sort(descending=True).values
        descending = descending.masked_fill(descending < (least := descending.gather(1, given["top_k"] - 1)), 0)
        masses = descending.cumsum(1)
        last = (masses < given["top_p"] * masses[:, -1:]).sum(1, keepdim=True).clamp(max=logits.shape[1] - 1)
        weights = weights.masked_fill(weights < torch.where(given["top_p"] < 1, descending.gather(1, last), least), 0)
    return weights


def _filtered(logits: torch.Tensor, weights: torch.Tensor, given: Tensors) -> torch.Tensor:
    """The logits that the weights stand for. A weight may have vanished although no filter rules its token out."""
    in_top_k = logits >= logits.sort(descending=True).values.gather(1, given["top_k"] - 1)
    is_kept = (weights > 0) | (in_top_k & logits.isfinite() & (given["min_p"] == 0) & (given["top_p"] >= 1))
    scaled = (logits / given["temperature"]).clamp(-_LARGEST, _LARGEST).masked_fill(~is_kept, -torch.inf)
    return torch.where(given["temperature"] > 0, scaled, logits)


def _draw(weights: torch.Tensor, given: Tensors) -> torch.Tensor:
    # The products may wrap, which leaves their low 32 bits as they are.
    bits = (torch.arange(weights.shape[1], device=weights.device) + given["keys"][:, :1]) * 0x9E3779B1 & _LOW_BITS
    bits = (bits ^ bits >> 16 ^ given["keys"][:, 1:]) * 0x7FEB352D & _LOW_BITS
    bits = (bits ^ bits >> 15) * 0x846CA68B & _LOW_BITS
    uniform = ((((bits ^ bits >> 16) >> 1) + 0.5) / 2**31).clamp(max=1 - 2**-24)
    return (weights / -torch.log1p(-uniform)).argmax(1)
