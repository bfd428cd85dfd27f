"""The ops of linear-attention and state-space layers. A launch serves every token of every sequence.

Programs run in any order, so a sequence must read no state but its own: see `updates_states_in_place`.
"""

import torch
import triton
import triton.language as tl

from headrace.backends.torch.step import Step

_CHANNELS = 512
_TILE_VALUES = 2048  # of a state, which one warp keeps in 64 registers of each thread


@triton.jit
def _convolve(
    x: tl.tensor, x_stride: tl.tensor, kernel: tl.tensor, states: tl.tensor, out: tl.tensor,
    sequences: tl.tensor, first_rows: tl.tensor, sources: tl.tensor,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sequence, inside = tl.load(sequences + row), channels < WIDTH
    offset, source = row - tl.load(first_rows + sequence), tl.load(sources + sequence)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in range(KEPT + 1):
        at = offset + tap - KEPT  # in the chunk; those below 0 are in the state
        num_new, num_old = tl.where(at >= 0, WIDTH, 0), tl.where((at < 0) & (source >= 0), WIDTH, 0)
        new = tl.load(x + (row + tap - KEPT) * x_stride + channels, channels < num_new, 0.0).to(tl.float32)
        old = tl.load(states + (source * KEPT + KEPT + at) * WIDTH + channels, channels < num_old, 0.0)
        total += (new + old) * tl.load(kernel + tap * WIDTH + channels, inside, 0.0)
    tl.store(out + row * WIDTH + channels, total, inside)


@triton.jit
def _keep(
    states: tl.tensor, targets: tl.tensor, spare: tl.tensor, places: tl.tensor, state: tl.tensor, inside: tl.tensor,
    SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a part of a state in the sequence's slot, and in any snapshot's."""
    snapshot = tl.load(targets + 1)
    tl.store(states + tl.load(targets) * SIZE + places, state, inside)
    if snapshot != spare:
        tl.store(states + snapshot * SIZE + places, state, inside)


@triton.jit(do_not_specialize=["spare"])
def _keep_inputs(
    x: tl.tensor, x_stride: tl.tensor, states: tl.tensor, spare: tl.tensor,
    first_rows: tl.tensor, certain_lengths: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence, tokens = tl.program_id(0), tl.arange(0, TOKENS)[:, None]
    length, source = tl.load(certain_lengths + sequence), tl.load(sources + sequence)
    if length == 0:
        return
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = length + tokens - KEPT, (tokens < KEPT) & (channels < WIDTH)
    new = tl.load(x + (tl.load(first_rows + sequence) + at) * x_stride + channels, inside & (at >= 0), 0.0)
    earlier = source * KEPT + KEPT + at  # below 0 if the sequence starts afresh
    old = tl.load(states + earlier * WIDTH + channels, inside & (at < 0) & (earlier >= 0), 0.0)
    tl.debug_barrier()  # the state moves up in place, so one thread overwrites what another reads
    state = new.to(tl.float32) + old
    _keep(states, targets + 2 * sequence, spare, tokens * WIDTH + channels, state, inside, KEPT * WIDTH)


def causal_conv(x: torch.Tensor, kernel: torch.Tensor, states: torch.Tensor, step: Step) -> torch.Tensor:
    """Rows are computed side by side, so the states change only in a second launch."""
    out, width, num_kept = x.new_empty(x.shape), x.shape[1], len(kernel) - 1
    _convolve[len(x), triton.cdiv(width, _CHANNELS)](
        x, x.stride(0), kernel, states, out, step.all_sequences, step.first_rows, step.state_sources,
        WIDTH=width, KEPT=num_kept, BLOCK=_CHANNELS,
    )  # fmt: skip
    if num_kept:
        tokens = triton.next_power_of_2(num_kept)
        block = max(1, _TILE_VALUES // tokens)
        _keep_inputs[step.shape.num_sequences, triton.cdiv(width, block)](
            x, x.stride(0), states, len(states) - 1,
            step.first_rows, step.certain_lengths, step.state_sources, step.state_targets,
            WIDTH=width, KEPT=num_kept, TOKENS=tokens, BLOCK=block,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["spare"])
def _scan(
    q: tl.tensor, q_stride: tl.tensor, k: tl.tensor, k_stride: tl.tensor, v: tl.tensor, v_stride: tl.tensor,
    decays: tl.tensor, writes: tl.tensor, out: tl.tensor, states: tl.tensor, spare: tl.tensor,
    first_rows: tl.tensor, lengths: tl.tensor, certain_lengths: tl.tensor, sources: tl.tensor, targets: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CORRECTS: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """A program keeps some columns of one head's state in registers, through all of a sequence's tokens."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths + sequence).to(tl.int32)
    if length == 0:
        return
    first_row, source = tl.load(first_rows + sequence), tl.load(sources + sequence)
    last_certain = tl.load(certain_lengths + sequence).to(tl.int32) - 1
    dims, columns = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    in_keys, in_values = head // GROUP * KEY_DIM + dims, head * VALUE_DIM + columns
    size: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    places = (head * KEY_DIM + dims) * VALUE_DIM + columns
    state = tl.load(states + source * size + places, (dims < tl.where(source >= 0, KEY_DIM, 0)) & is_column, 0.0)
    for offset in range(length):
        row = first_row + offset
        query = tl.load(q + row * q_stride + in_keys, is_dim, 0.0).to(tl.float32)
        key = tl.load(k + row * k_stride + in_keys, is_dim, 0.0).to(tl.float32)
        change = tl.load(v + row * v_stride + in_values, is_column, 0.0).to(tl.float32)
        state *= tl.load(decays + row * HEADS + head)
        if CORRECTS:
            change -= tl.sum(key * state, 0, keep_dims=True)
        state += key * (change * tl.load(writes + row * HEADS + head))
        tl.store(out + row * HEADS * VALUE_DIM + in_values, tl.sum(query * state, 0, keep_dims=True), is_column)
        if offset == last_certain:
            _keep(states, targets + 2 * sequence, spare, places, state, is_dim & is_column, size)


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
    """One warp to a program, so that a token's sums need no barrier. Rows that are padding come out as zeros."""
    out, (_, num_heads, key_dim, value_dim) = v.new_zeros(v.shape), states.shape
    keys = triton.next_power_of_2(key_dim)
    values = min(triton.next_power_of_2(value_dim), max(1, _TILE_VALUES // keys))
    _scan[step.shape.num_sequences, num_heads, triton.cdiv(value_dim, values)](
        q, q.stride(0), k, k.stride(0), v, v.stride(0), decays.contiguous(), writes.contiguous(), out,
        states, len(states) - 1,
        step.first_rows, step.lengths, step.certain_lengths, step.state_sources, step.state_targets,
        HEADS=num_heads, GROUP=num_heads * key_dim // k.shape[1], KEY_DIM=key_dim, VALUE_DIM=value_dim,
        CORRECTS=corrects, KEYS=keys, VALUES=values, num_warps=1,
    )  # fmt: skip
    return out
