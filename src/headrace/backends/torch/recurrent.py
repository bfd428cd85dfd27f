"""The ops of linear-attention and state-space layers, for all sequences at once. `states` is float32 [slot, ...]."""

import torch

from headrace.backends.torch.step import Step

_GATHERED_TOKENS = 16  # of each sequence at once, which saves most of the calls and takes little memory


def _earlier(states: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    return states[sources.clamp(min=0)].masked_fill((sources < 0).view(-1, *[1] * (states.ndim - 1)), 0)


def _keep(states: torch.Tensor, targets: torch.Tensor, values: torch.Tensor) -> None:
    for slots in targets.unbind(1):
        states[slots] = values


def causal_conv(x: torch.Tensor, kernel: torch.Tensor, states: torch.Tensor, step: Step) -> torch.Tensor:
    """`kernel` is [tap, channel], and a state the sequence's previous [tap - 1, channel] inputs."""
    num_kept, taps = len(kernel) - 1, torch.arange(len(kernel), device=x.device)
    history = torch.cat([x.float(), _earlier(states, step.state_sources).flatten(0, 1)])

    def inputs(sequences: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """At these offsets into the chunks. Those below 0 are from the state."""
        within = (step.first_rows[sequences] + offsets).clamp(max=len(x) - 1)
        return history[torch.where(offsets < 0, len(x) + (sequences + 1) * num_kept + offsets, within)]

    offsets = torch.arange(len(x), device=x.device) - step.first_rows[step.all_sequences]
    out = (inputs(step.all_sequences[:, None], offsets[:, None] + taps - num_kept) * kernel).sum(1)
    every = torch.arange(len(step.lengths), device=x.device)[:, None]
    _keep(states, step.state_targets, inputs(every, step.certain_lengths[:, None] + taps[:-1] - num_kept))
    return out.to(x.dtype)


def scan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    decays: torch.Tensor,
    writes: torch.Tensor,
    states: torch.Tensor,
    step: Step,
    *,
    corrects: bool,
) -> torch.Tensor:
    """Token by token. A decayed state gains writes * v at k, or if it `corrects`, writes * its error there."""
    _, num_heads, key_dim, _ = states.shape
    q, k = (
        one.float().unflatten(1, (-1, key_dim)).repeat_interleave(num_heads * key_dim // one.shape[1], 1)
        for one in (q, k)
    )
    values = v.float().unflatten(1, (num_heads, -1))
    out = values.new_zeros((len(v) + 1, *values.shape[1:]))
    # A slot may be one sequence's source and another's target, so all are read first.
    runs = [(step.decodes, 1), (step.prefills, step.shape.longest_chunk)]
    started = [(some, length, _earlier(states, step.state_sources[some])) for some, length in runs if len(some)]
    for sequences, length, state in started:
        kept = state
        for offsets in torch.arange(length, device=v.device)[:, None].split(_GATHERED_TOKENS):
            # All are [token, sequence, ...], with a head's vectors as the rows of matrices.
            rows = (step.first_rows[sequences] + offsets).clamp(max=len(v) - 1)
            is_certain = (offsets < step.certain_lengths[sequences])[..., None, None, None]
            vectors = (one[rows][..., None, :] for one in (q, k, values, decays[..., None], writes[..., None]))
            results = []
            for query, key, value, decay, write, counts in zip(*vectors, is_certain, strict=True):
                state = state * decay
                state = torch.addcmul(state, key.mT, (value - key @ state if corrects else value) * write)
                results.append(query @ state)
                kept = torch.where(counts, state, kept)
            out[torch.where(offsets < step.lengths[sequences], rows, len(v))] = torch.stack(results)[..., 0, :]
        _keep(states, step.state_targets[sequences], kept)
    return out[:-1].flatten(1).to(v.dtype)
