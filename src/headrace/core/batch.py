"""One step's work, from the scheduler to a back end, and its results. csrc/bindings reads these fields by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:  # the command's help imports this file, and must start quickly
    import numpy as np
    from numpy.typing import NDArray

BLOCK_TOKENS = 16
NO_BLOCK = -1  # a hole in a block table

# In place of a sample's token id.
NOT_FINITE = -1
NO_CANDIDATE = -2

# What a sample reports. Processed values are those that its token was drawn from: after any logits processor, biases,
# penalties, bans, the temperature and the filters. A prompt's scores are always raw.
LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")


def count_blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. A batch's rows are its chunks' tokens, in order."""

    token_ids: list[int]
    start: int  # the first token's position
    # For each cache group that has blocks, the sequence's, at least through the last token. A table may have holes
    # where no token of the chunk attends.
    block_tables: list[list[int]]
    prompt_length: int = 0
    frequencies: Sequence[float] = ()  # in place of the program's rotary frequencies
    coordinates: Sequence[int] = ()  # time, height and width of each token, in place of its position
    earlier_coordinates: Sequence[int] = ()  # with those, the same of up to a block of tokens before `start`
    embeddings: bytes = b""  # float32 rows in place of the table's, for the leading tokens
    inputs: bytes = b""  # a float32 row for each token, if the program has Input ops
    media_rows: Sequence[int] = ()  # the indices, in order, of the tokens for which a tower has made rows
    media: bytes = b""  # those rows, in float32. Their first columns take the place of the table's
    spans: Sequence[tuple[int, int]] = ()  # runs of positions, in order, that attend to each other both ways
    pair_start: int = 0  # the position of a pair's second text, or 0 if there is none
    earlier_ids: Sequence[int] = ()  # the tokens just before `start`, up to the program's `num_earlier_ids`
    # Slots of recurrent state. All chunks' copies into `state_slot` happen first, in order; position 0 starts afresh.
    state_slot: int = 0
    state_source: int = -1
    state_snapshot: int = -1  # gets a copy of the state after this chunk
    num_drafts: int = 0  # the last tokens, which may prove wrong, and which therefore leave the state as it was
    adapter_slot: int = -1
    # If steps overlap: the readout of the step before whose sample is this chunk's one token, which is not known yet.
    token_source: int = -1


@dataclass(frozen=True, slots=True)
class Sampling:
    """One sequence's settings, with every default resolved."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0
    sample_index: int = 0
    repeat_last_n: int | None = None  # back ends need not know it, since it only shapes a readout's history

    @property
    def penalizes(self) -> bool:
        has_penalty = self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
        return has_penalty and self.repeat_last_n != 0

    def penalized(self, token_ids: list[int], num_prompt_tokens: int) -> tuple[list[int], int]:
        """A readout's `history` and `num_prompt_tokens`. Within a window, the prompt's tokens count as output."""
        if self.repeat_last_n is None:
            return token_ids, num_prompt_tokens
        return token_ids[-self.repeat_last_n :] if self.repeat_last_n > 0 else token_ids, 0


@dataclass(slots=True)
class Readout:
    """What to take from one row of the output: the row itself, a sample, or else the score of `target_id`."""

    row: int
    num_logprobs: int | None  # alternatives to report, or None for no logprobs at all
    target_id: int = 0
    sampling: Sampling | None = None
    position: int = 0  # of the token being chosen
    history: Sequence[int] = ()  # the prompt and then the output, if a penalty needs them
    num_prompt_tokens: int = 0
    banned_ids: Sequence[int] = ()
    mask: bytes = b""  # if not empty, a bit for each token that is allowed, the lowest bit first
    token_source: int = -1  # as its chunk's: it stands for the last of `history`
    logprobs_mode: str = "raw_logprobs"
    logprob_token_ids: Sequence[int] = ()  # further tokens to report, if there are logprobs
    returns_row: bool = False  # in which case the back end ignores all else but `row`


@dataclass(slots=True)
class Batch:
    chunks: list[Chunk] = field(default_factory=list)
    readouts: list[Readout] = field(default_factory=list)
    # These are done before the chunks, and in this order. Each begins with the index of a block table.
    block_copies: list[tuple[int, int, int]] = field(default_factory=list)  # from a block, to a block
    block_discards: list[tuple[int, int]] = field(default_factory=list)  # blocks whose memory another group needs
    returns_hidden: bool = False  # whether the results end with an array of the program's `hidden` at every row


class Sample(NamedTuple):
    """A readout's result. All but the id mean something only if logprobs were asked for."""

    token_id: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]  # ids and logprobs, the best first; none that is ruled out
    listed: Sequence[tuple[int, float, int]] = ()  # the id, logprob and rank of each of logprob_token_ids


# What a readout gets: a sample, or the row.
Result: TypeAlias = "Sample | NDArray[np.float32]"
