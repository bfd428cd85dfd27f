"""Makes the prompt from which a code model fills in the middle of a file."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from headrace.core.errors import RequestError
from headrace.text.infill import InfillTokens
from headrace.text.tokenizer import Tokenizer

# Editors do not name the project or the current file. These are llama.cpp's names for them, and its heading.
_PROJECT, _CURRENT_FILE, _HEADING = "myproject\n", "filename\n", "\n\n--- snippet ---\n\n"
_PREFIX_SHARE = 0.75  # of the room, where both sides of the gap have more than fits


class OtherFile(NamedTuple):
    name: str
    text: str


def infill_tokens(tokenizer: Tokenizer) -> InfillTokens:
    if tokenizer.infill_tokens is None:
        raise RequestError(
            "This model has no fill-in-the-middle tokens, so it cannot complete text before a suffix. Use a code model "
            "that has them, or give a plain prompt with no suffix."
        )
    return tokenizer.infill_tokens


def infill_ids(tokens: InfillTokens, prefix: Sequence[int], suffix: Sequence[int]) -> list[int]:
    return [tokens.prefix, *prefix, tokens.suffix, *suffix, tokens.middle]


def project_ids(
    tokens: InfillTokens,
    encode: Callable[[str], list[int]],
    prefix: str,
    suffix: str,
    files: Sequence[OtherFile],
    room: int,
) -> tuple[list[int], bool]:
    """At most `room` ids, and whether anything was left out: the earliest files first, then text far from the gap."""

    def heading(marker: int | None, text: str) -> list[int]:
        return [] if marker is None else [marker, *encode(text)]

    project, current = heading(tokens.repository, _PROJECT), heading(tokens.file, _CURRENT_FILE)
    before, after = encode(prefix), encode(suffix)
    room = max(0, room - len(project) - len(current) - len(infill_ids(tokens, (), ())))
    num_after = min(len(after), room - min(len(before), int(room * _PREFIX_SHARE)))
    num_before = min(len(before), room - num_after)
    room -= num_before + num_after
    kept: list[list[int]] = []
    for file in reversed(files):
        ids = (heading(tokens.file, file.name + "\n") or encode(_HEADING)) + encode(file.text)
        if (room := room - len(ids)) < 0:
            break
        kept.append(ids)
    others = [token for ids in reversed(kept) for token in ids]
    own = infill_ids(tokens, before[len(before) - num_before :], after[:num_after])
    is_cut = len(kept) < len(files) or num_before + num_after < len(before) + len(after)
    return [*project, *others, *current, *own], is_cut
