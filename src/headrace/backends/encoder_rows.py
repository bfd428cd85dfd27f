"""Parts the rows of an encoder's output, with which sequences of a model like Whisper begin, from their tokens."""

from dataclasses import replace

from headrace.core.batch import Batch, Chunk


def part_encoder_rows(batch: Batch, num_encoded_rows: int) -> tuple[list[Chunk], Batch]:
    """The chunks of those rows, whose keys must be stored first, and the batch without them. No readout is of one."""
    encoded, rest = [], replace(batch, chunks=[])
    rows: list[int] = []  # the new number of each
    num_kept = 0
    for chunk in batch.chunks:
        count = min(len(chunk.token_ids), max(0, num_encoded_rows - chunk.start))
        if count:
            encoded.append(replace(chunk, token_ids=chunk.token_ids[:count], num_drafts=0))
            chunk = replace(
                chunk, token_ids=chunk.token_ids[count:], start=chunk.start + count, media_rows=(), media=b""
            )
        if chunk.token_ids:
            rest.chunks.append(chunk)
        rows += [*[-1] * count, *range(num_kept, num_kept + len(chunk.token_ids))]
        num_kept += len(chunk.token_ids)
    rest.readouts = [replace(readout, row=rows[readout.row]) for readout in batch.readouts]
    return encoded, rest
