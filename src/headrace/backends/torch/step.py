"""A batch as tensors. Its shape alone decides what runs, so a step can be captured and replayed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.core.batch import BLOCK_TOKENS, NO_BLOCK, Chunk

TILE_ROWS = 32  # of a prompt, which attend together

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class StepShape:
    num_rows: int
    num_sequences: int
    num_blocks: int  # of the longest sequence
    longest_chunk: int  # 1 if every sequence decodes
    num_decodes: int  # chunks of one token
    num_prefills: int  # longer ones
    num_tiles: int  # that those are cut into
    has_adapters: bool = False
    has_embeddings: bool = False
    has_own_angles: bool = False  # frequencies or coordinates, which no table covers
    has_media: bool = False
    has_spans: bool = False

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "StepShape":
        lengths = [len(chunk.token_ids) for chunk in chunks]
        return cls(
            sum(lengths),
            len(chunks),
            -(-max(chunk.start + len(chunk.token_ids) for chunk in chunks) // BLOCK_TOKENS),
            max(lengths),
            lengths.count(1),
            len(lengths) - lengths.count(1),
            sum(-(-length // TILE_ROWS) for length in lengths if length > 1),
            any(chunk.adapter_slot >= 0 for chunk in chunks),
            any(chunk.embeddings for chunk in chunks),
            any(chunk.frequencies or chunk.coordinates for chunk in chunks),
            any(chunk.media for chunk in chunks),
            any(chunk.spans for chunk in chunks),
        )

    def padded(self, row_buckets: Sequence[int], block_buckets: Sequence[int]) -> "StepShape | None":
        """None if no bucket holds it."""
        rows, sequences = (bucket_for(count, row_buckets) for count in (self.num_rows, self.num_sequences))
        if not (rows and sequences and (blocks := bucket_for(self.num_blocks, block_buckets))):
            return None
        prompts = (rows, sequences, rows // TILE_ROWS + sequences) if self.num_prefills else (1, 0, 0)
        sizes = dict(zip(("longest_chunk", "num_prefills", "num_tiles"), prompts, strict=True))
        return replace(self, num_rows=rows, num_sequences=sequences, num_blocks=blocks, num_decodes=sequences, **sizes)  # type: ignore[arg-type]


def bucket_for(count: int, buckets: Sequence[int]) -> int | None:
    return min((bucket for bucket in buckets if bucket >= count), default=None)


@dataclass(frozen=True)
class Step:
    """All are int64 unless they say otherwise. Padding reads and writes a spare sequence, cache block and state.

    `cache_slots` and `block_tables` are those of the layer that gets the step. Behind a layer's window, its table may
    name a block of zeros.
    """

    shape: StepShape
    # For each row that this rank computes.
    token_ids: torch.Tensor
    positions: torch.Tensor
    sequences: torch.Tensor
    adapter_slots: torch.Tensor
    # For each row of the step, which are more if context ranks share them.
    cache_slots: torch.Tensor
    all_sequences: torch.Tensor
    # For each sequence, and then the spare one.
    block_tables: torch.Tensor  # [sequence, block]
    ends: torch.Tensor  # of its tokens so far
    prompt_lengths: torch.Tensor
    first_rows: torch.Tensor
    lengths: torch.Tensor  # of its chunk
    certain_lengths: torch.Tensor  # without drafts
    state_sources: torch.Tensor  # -1 starts afresh
    state_targets: torch.Tensor  # [sequence, 2]: its slot, and any snapshot's
    # Sequences by the length of their chunk, and this rank's rows of them as [tile, (sequence, first row, count)].
    decodes: torch.Tensor
    prefills: torch.Tensor
    decode_tiles: torch.Tensor
    prefill_tiles: torch.Tensor
    # Only if the shape says so.
    embeddings: torch.Tensor | None = None  # float32 [row, width]
    is_embedded: torch.Tensor | None = None
    coordinates: torch.Tensor | None = None  # [row, 3]
    frequencies: torch.Tensor | None = None  # float32 [row, pair], or -1 for the model's own
    media: torch.Tensor | None = None  # float32 [row, width], or zeros for a row that no tower has made
    is_media: torch.Tensor | None = None
    earlier_coordinates: torch.Tensor | None = None  # [row, the latest tokens before it, 3], or zeros before the start
    spans: torch.Tensor | None = None  # [row, (first position, end)] of the span that it is in, or zeros
    # Only if the model reads them.
    segments: torch.Tensor | None = None  # for each row, 1 in a pair's second text and otherwise 0
    inputs: torch.Tensor | None = None  # float32 [row, width], which the host has worked out


def steps_by_table(shape: StepShape, inputs: Tensors) -> list[Step]:
    """From `StepMaker.arrays`. The steps differ only in their cache group's tables and slots."""
    shared = dict(inputs)
    own: list[Tensors] = []
    while f"block_tables_{len(own)}" in shared:
        own.append({name: shared.pop(f"{name}_{len(own)}") for name in ("block_tables", "cache_slots")})
    return [Step(shape, **shared, **tensors) for tensors in own]


@dataclass
class Run:
    """One pass over some rows. The head's has no step."""

    num_rows: int
    slots: torch.Tensor | None  # each row's adapter, if any has one
    steps: Sequence[Step] = ()  # one for each block table
    shared: dict[Any, Any] = field(default_factory=dict)  # what several ops would each work out

    @property
    def step(self) -> Step:
        """For an op that reads no block."""
        return self.steps[0]

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        return self.shared[key] if key in self.shared else self.shared.setdefault(key, make())


@dataclass(frozen=True)
class StepMaker:
    spare_blocks: Sequence[int]  # of each block table; the block after it is all zeros, and stands in for holes
    spare_state: int
    embedding_width: int  # 0 on a later pipeline stage
    num_frequencies: int
    input_width: int = 0
    has_segments: bool = False
    longest_lag: int = 0  # of its rotations
    media_width: int = 0  # of the columns that this program reads
    # By the tables whose blocks are dealt: the count of their holders, and this rank's index among them.
    holders: Mapping[int, tuple[int, int]] = field(default_factory=dict)

    def arrays(self, chunks: Sequence[Chunk], shape: StepShape, own: range) -> Arrays:
        """The fields of a Step, with each table's own numbered. `own` are this rank's rows."""
        spare = shape.num_sequences

        def by_sequence(values: Any, fill: int = 0) -> NDArray[np.int64]:
            return _padded(np.fromiter(values, np.int64), spare + 1, fill)

        lengths, starts = by_sequence(len(one.token_ids) for one in chunks), by_sequence(one.start for one in chunks)
        first_rows = np.cumsum(lengths) - lengths
        sequences = _padded(np.repeat(np.arange(spare + 1), lengths), shape.num_rows, spare)
        positions = np.where(sequences < spare, (starts - first_rows)[sequences] + np.arange(shape.num_rows), 0)
        by_row = {
            "token_ids": _padded(
                np.fromiter(chain.from_iterable(one.token_ids for one in chunks), np.int64), shape.num_rows, 0
            ),
            "positions": positions,
            "sequences": sequences,
            "adapter_slots": by_sequence((one.adapter_slot for one in chunks), -1)[sequences],
            **self._injected(chunks, shape, first_rows, positions),
            **self._media(chunks, shape, first_rows),
        }
        if self.has_segments:
            pair_starts = by_sequence(one.pair_start for one in chunks)[sequences]
            by_row["segments"] = ((pair_starts > 0) & (positions >= pair_starts)).astype(np.int64)
        sources = (
            -1 if not one.start else one.state_slot if one.state_source < 0 else one.state_source for one in chunks
        )
        targets = np.stack(
            [by_sequence((getattr(one, name) for one in chunks), -1) for name in ("state_slot", "state_snapshot")], 1
        )
        decodes, prefills = np.flatnonzero(lengths == 1), np.flatnonzero(lengths > 1)
        runs = np.clip([first_rows - own.start, first_rows + lengths - own.start], 0, len(own))
        return {
            **{name: values[own.start : own.stop] for name, values in by_row.items()},
            **self._blocks(chunks, shape, sequences, positions),
            "all_sequences": sequences,
            "ends": starts + lengths,
            "prompt_lengths": by_sequence(one.prompt_length for one in chunks),
            "first_rows": first_rows,
            "lengths": lengths,
            "certain_lengths": lengths - by_sequence(one.num_drafts for one in chunks),
            "state_sources": by_sequence(sources, -1),
            "state_targets": np.where(targets < 0, self.spare_state, targets),
            "decodes": _padded(decodes, shape.num_decodes, spare),
            "prefills": _padded(prefills, shape.num_prefills, spare),
            "decode_tiles": _padded(_tiles(decodes, *runs[:, decodes]), shape.num_decodes, (spare, 0, 0)),
            "prefill_tiles": _padded(_tiles(prefills, *runs[:, prefills]), shape.num_tiles, (spare, 0, 0)),
        }

    def _blocks(
        self, chunks: Sequence[Chunk], shape: StepShape, sequences: NDArray[Any], positions: NDArray[Any]
    ) -> Arrays:
        arrays: Arrays = {}
        for index, spare_block in enumerate(self.spare_blocks):
            tables = np.full((shape.num_sequences + 1, shape.num_blocks), spare_block, np.int64)
            for table, chunk in zip(tables, chunks, strict=False):
                blocks = chunk.block_tables[index][: shape.num_blocks]
                table[: len(blocks)] = _own_places(blocks, *self.holders[index]) if index in self.holders else blocks
            # The spare block may hold NaN, which a weight of zero would not hide.
            tables[tables == NO_BLOCK] = spare_block + 1
            arrays[f"block_tables_{index}"] = tables
            own_blocks = tables[sequences, positions // BLOCK_TOKENS]
            own_blocks[own_blocks > spare_block] = spare_block  # for a key that another rank stores
            arrays[f"cache_slots_{index}"] = own_blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        return arrays

    def _injected(
        self, chunks: Sequence[Chunk], shape: StepShape, first_rows: NDArray[Any], positions: NDArray[Any]
    ) -> Arrays:
        arrays: Arrays = {}
        if shape.has_embeddings and self.embedding_width:
            arrays["embeddings"] = np.zeros((shape.num_rows, self.embedding_width), np.float32)
            arrays["is_embedded"] = np.zeros(shape.num_rows, np.int64)
            for chunk, first in zip(chunks, first_rows, strict=False):
                given = np.frombuffer(chunk.embeddings, np.float32).reshape(-1, self.embedding_width)
                arrays["embeddings"][first : first + len(given)], arrays["is_embedded"][first : first + len(given)] = (
                    given,
                    1,
                )
        if self.input_width:
            arrays["inputs"] = np.zeros((shape.num_rows, self.input_width), np.float32)
            for chunk, first in zip(chunks, first_rows, strict=False):
                given = np.frombuffer(chunk.inputs, np.float32).reshape(len(chunk.token_ids), self.input_width)
                arrays["inputs"][first : first + len(given)] = given
        if shape.has_own_angles:
            arrays["coordinates"] = np.stack([positions] * 3, 1)
            lags = np.arange(1, self.longest_lag + 1)
            arrays["earlier_coordinates"] = np.stack([np.maximum(positions[:, None] - lags, 0)] * 3, 2)
            arrays["frequencies"] = np.full((shape.num_rows, self.num_frequencies), -1, np.float32)
            for chunk, first in zip(chunks, first_rows, strict=False):
                rows = slice(first, first + len(chunk.token_ids))
                if chunk.coordinates:
                    arrays["coordinates"][rows] = np.reshape(chunk.coordinates, (-1, 3))
                    history = np.reshape(
                        [*[0] * 3 * len(lags), *chunk.earlier_coordinates, *chunk.coordinates], (-1, 3)
                    )
                    arrays["earlier_coordinates"][rows] = history[np.arange(-len(chunk.token_ids), 0)[:, None] - lags]
                if len(chunk.frequencies) == self.num_frequencies:
                    arrays["frequencies"][rows] = chunk.frequencies
        return arrays

    def _media(self, chunks: Sequence[Chunk], shape: StepShape, first_rows: NDArray[Any]) -> Arrays:
        arrays: Arrays = {}
        if shape.has_media and self.media_width:
            arrays["media"] = np.zeros((shape.num_rows, self.media_width), np.float32)
            arrays["is_media"] = np.zeros(shape.num_rows, np.int64)
            for chunk, first in zip(chunks, first_rows, strict=False):
                if chunk.media:
                    rows = first + np.asarray(chunk.media_rows)
                    given = np.frombuffer(chunk.media, np.float32).reshape(len(rows), -1)
                    arrays["media"][rows], arrays["is_media"][rows] = given[:, : self.media_width], 1
        if shape.has_spans:
            arrays["spans"] = np.zeros((shape.num_rows, 2), np.int64)
            for chunk, first in zip(chunks, first_rows, strict=False):
                own = arrays["spans"][first : first + len(chunk.token_ids)]
                for begin, end in chunk.spans:
                    own[max(0, begin - chunk.start) : max(0, end - chunk.start)] = begin, end
        return arrays


def _padded(values: NDArray[Any], count: int, fill: Any) -> NDArray[np.int64]:
    result = np.empty((count, *values.shape[1:]), np.int64)
    result[: len(values)], result[len(values) :] = values, fill
    return result


def _own_places(blocks: Sequence[int], num_holders: int, index: int) -> NDArray[np.int64]:
    """Other holders' blocks become holes."""
    places, holders = np.divmod(np.asarray(blocks, np.int64), num_holders)
    return np.where((holders == index) & (places >= 0), places, NO_BLOCK)


def _tiles(sequences: NDArray[Any], firsts: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
    counts = -(-(ends - firsts) // TILE_ROWS)
    owners = np.repeat(np.arange(len(sequences)), counts)
    starts = firsts[owners] + TILE_ROWS * (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners])
    return np.stack([sequences[owners], starts, np.minimum(TILE_ROWS, ends[owners] - starts)], 1)


def upload(
    arrays: Mapping[str, NDArray[Any]], device: torch.device, into: dict[str, torch.Tensor] | None = None
) -> dict[str, torch.Tensor]:
    """One copy for each dtype, which does not wait for the device. `into` keeps the memory for the next call."""
    tensors: dict[str, torch.Tensor] = {}
    for dtype in dict.fromkeys(array.dtype for array in arrays.values()):
        own = {name: array for name, array in arrays.items() if array.dtype == dtype}
        # Each starts on 16 bytes, or Triton would compile its kernels again for every alignment.
        parts = [part for array in own.values() for part in (array.reshape(-1), np.zeros(-array.size % 16, dtype))]
        host = torch.from_numpy(np.concatenate(parts))
        host = host.pin_memory() if device.type == "cuda" else host
        if into is None or dtype.name not in into:
            flat = host.to(device, non_blocking=True)
            (into if into is not None else {})[dtype.name] = flat
        else:
            flat = into[dtype.name].copy_(host, non_blocking=True)
        pieces = flat.split([part.size for part in parts])[::2]
        tensors |= {name: piece.view(array.shape) for (name, array), piece in zip(own.items(), pieces, strict=True)}
    return tensors
