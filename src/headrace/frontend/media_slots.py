"""Where a prompt's media lie among its tokens, and the positions that follow from that."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from headrace.core.errors import RequestError
from headrace.core.log import log_rarely
from headrace.core.media import MediaItem
from headrace.text.markers import TaggedText, any_of
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.models.towers.tower import Expansion


@dataclass(frozen=True, eq=False)
class Medium:
    """One image, video or sound of a prompt, which its tower has cut into items."""

    name: str  # for messages
    modality: str
    placeholder: str
    expansion: "Expansion"

    @property
    def items(self) -> Sequence[MediaItem]:
        return self.expansion.items

    @property
    def num_rows(self) -> int:
        return sum(item.num_rows for item in self.items)

    @property
    def spellings(self) -> set[str]:
        """What may stand for it in a prompt: the placeholder, or the slot in that without the markers round it."""
        slot = self.expansion.slot
        return {self.placeholder, slot} if slot in self.placeholder else {self.placeholder}

    def text_for(self, spelling: str) -> str:
        """A bare slot is only repeated, as in vLLM and transformers, unless markers must part the medium's items."""
        slot, text = self.expansion.slot, self.expansion.text
        run = slot * self.num_rows
        return run if spelling != self.placeholder and text == self.placeholder.replace(slot, run) else text

    def at(self, starts: Sequence[int]) -> "Medium":
        items = [replace(item, start=start) for item, start in zip(self.items, starts, strict=True)]
        return replace(self, expansion=self.expansion._replace(items=items))

    def moved(self, shift: int) -> "Medium":
        return self.at([item.start + shift for item in self.items])


def expand_text(prompt: TaggedText, media: Sequence[Medium]) -> TaggedText:
    """Only a placeholder without a tag counts, so none that a message's text spells."""
    if not media:
        return prompt
    tagged = prompt.tagged
    matches = any_of({one for medium in media for one in medium.spellings}).finditer(tagged)
    found = [
        (match.start(), match.end(), match[0]) for match in matches if not tagged.startswith(prompt.tag, match.end())
    ]
    slots = Counter({slot: tagged.count(slot) for slot in {medium.expansion.slot for medium in media}})
    pieces, done = [], 0
    for start, end, text in _replacements(found, slots, media):
        pieces += [tagged[done:start], text]
        done = end
    return replace(prompt, tagged="".join([*pieces, tagged[done:]]))


def expand_ids(token_ids: list[int], media: Sequence[Medium], tokenizer: Tokenizer) -> list[int]:
    found, taken = [], set[int]()
    for spelling in sorted({one for medium in media for one in medium.spellings}, key=len, reverse=True):
        run = tokenizer.encode(spelling, False)
        for start, token in enumerate(token_ids):
            if token == run[0] and start not in taken and token_ids[start : start + len(run)] == run:
                found.append((start, start + len(run), spelling))
                taken.update(range(start, start + len(run)))
    names = {medium.expansion.slot for medium in media}
    slots = Counter({slot: token_ids.count(_slot_id(slot, tokenizer)) for slot in names})
    expanded, done = [], 0
    for start, end, text in _replacements(sorted(found), slots, media):
        expanded += [*token_ids[done:start], *tokenizer.encode(text, False)]
        done = end
    return expanded + token_ids[done:]


def place(token_ids: Sequence[int], media: Sequence[Medium], tokenizer: Tokenizer) -> tuple[Medium, ...]:
    """The media in the prompt's order, with each item's `start`. The prompt has been expanded."""
    ids, placed = np.asarray(token_ids if media else ()), []
    for slot in dict.fromkeys(medium.expansion.slot for medium in media):
        own = [medium for medium in media if medium.expansion.slot == slot]
        positions = np.flatnonzero(ids == _slot_id(slot, tokenizer)).tolist()
        if len(positions) != (num_rows := sum(medium.num_rows for medium in own)):
            raise RequestError(
                f"The prompt has {len(positions)} of the token {slot}, but its media fill {num_rows}. "
                f"Write {own[0].placeholder} once for each {own[0].modality}, and that token nowhere else."
            )
        first = 0
        for medium in own:
            starts = []
            for item in medium.items:
                starts.append(positions[first])
                first += item.num_rows
                if positions[first - 1] != starts[-1] + item.num_rows - 1:
                    raise RequestError(
                        f"{medium.name} needs {item.num_rows} of the token {slot} in a row. "
                        f"Write {medium.placeholder} once in their place."
                    )
            placed.append(medium.at(starts))
    return tuple(sorted(placed, key=lambda medium: medium.items[0].start))


def coordinates_of(num_tokens: int, media: Sequence[Medium]) -> tuple[int, ...]:
    """Three for each token, or none if the model has one position for each."""
    grids = [pair for medium in media for pair in zip(medium.items, medium.expansion.coordinates, strict=False)]
    if not grids:
        return ()
    coordinates = np.empty((num_tokens, 3), np.int64)
    done = position = 0
    for item, grid in sorted(grids, key=lambda pair: pair[0].start):
        coordinates[done : item.start] = np.arange(position, position + item.start - done)[:, None]
        position += item.start - done
        coordinates[item.start : item.end] = position + grid
        done, position = item.end, position + int(grid.max()) + 1
    coordinates[done:] = np.arange(position, position + num_tokens - done)[:, None]
    return tuple(coordinates.ravel().tolist())


def after_cut(media: Sequence[Medium], start: int, end: int) -> tuple[Medium, ...]:
    """Those that are left once the tokens from `start` to `end` have been dropped."""
    kept = []
    for medium in media:
        first, last = medium.items[0].start, medium.items[-1].end
        if last <= start or first >= end:
            kept.append(medium.moved(start - end) if first >= end else medium)
        elif start <= first and last <= end:
            log_rarely("Truncation has dropped a whole %s from a prompt.", medium.modality)
        else:
            raise RequestError(
                f"{medium.name} takes {last - first} tokens, and truncation would cut through them. "
                "Keep more tokens, or make it smaller, or leave it out."
            )
    return tuple(kept)


def _slot_id(slot: str, tokenizer: Tokenizer) -> int:
    if (token_id := tokenizer.convert_tokens_to_ids(slot)) is None:
        raise RequestError(f"The tokenizer lacks the token {slot}, which stands for media. Use the model's own.")
    return int(token_id)


def _replacements(
    found: Sequence[tuple[int, int, str]], slots: Counter[str], media: Sequence[Medium]
) -> Iterator[tuple[int, int, str]]:
    """The text for each spelling that was found. Slots that already have the right count are left alone."""
    num_rows: Counter[str] = Counter()
    num_written: Counter[str] = Counter()  # by the placeholders themselves
    for medium in media:
        slot = medium.expansion.slot
        num_rows[slot] += medium.num_rows
        num_written[slot] += medium.placeholder.count(slot)
    waiting: dict[str, list[Medium]] = {}
    for medium in media:
        slot = medium.expansion.slot
        if not slots[slot] == num_rows[slot] != num_written[slot]:
            waiting.setdefault(medium.placeholder, []).append(medium)
    placeholders = {spelling: medium.placeholder for medium in media for spelling in medium.spellings}
    counts = Counter(placeholders[spelling] for _, _, spelling in found)
    for placeholder, own in waiting.items():
        if counts[placeholder] != len(own):
            raise RequestError(
                f"The prompt has {counts[placeholder]} of the placeholder {placeholder}, but the request has "
                f"{len(own)} of the modality {own[0].modality}. Write it once for each."
            )
    queues = {placeholder: iter(own) for placeholder, own in waiting.items()}
    for start, end, spelling in found:
        if queue := queues.get(placeholders[spelling]):
            yield start, end, next(queue).text_for(spelling)
