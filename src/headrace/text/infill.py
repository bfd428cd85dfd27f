"""The tokens with which a model fills in the middle of a file."""

from collections.abc import Mapping
from dataclasses import dataclass

import tokenizers

# By their part, as the tokenizers of code models spell them.
_SPELLINGS = {
    "prefix": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<\uff5cfim▁begin\uff5c>", "▁<PRE>", "<PRE>"),
    "suffix": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<\uff5cfim▁hole\uff5c>", "▁<SUF>", "<SUF>"),
    "middle": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<\uff5cfim▁end\uff5c>", "▁<MID>", "<MID>"),
    "pad": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    "repository": ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>", "<fim-repo>"),
    "file": ("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    "end": ("▁<EOT>", "<EOT>", "<|endoftext|>"),
}


@dataclass(frozen=True, kw_only=True)
class InfillTokens:
    """The prompt is `prefix`, the text before the gap, `suffix`, the text after it, and `middle`."""

    prefix: int
    suffix: int
    middle: int
    pad: int | None = None
    repository: int | None = None  # before the name of a project
    file: int | None = None  # before the name of each of its files
    end: int | None = None

    @property
    def ids(self) -> frozenset[int]:
        """Any of them ends the middle: the model has gone on to another file."""
        return frozenset(token for token in vars(self).values() if token is not None)


def find_infill_tokens(backend: tokenizers.Tokenizer, named: Mapping[str, int]) -> InfillTokens | None:
    """`named` has those that the checkpoint itself points out, by their part."""
    ids = dict(named)
    for part, spellings in _SPELLINGS.items():
        if found := [token for token in map(backend.token_to_id, spellings) if token is not None]:
            ids.setdefault(part, found[0])
    return InfillTokens(**ids) if ids.keys() >= {"prefix", "suffix", "middle"} else None
