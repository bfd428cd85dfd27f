"""Builds each kind of tokenizer from its vocabulary, whichever file that came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from headrace.core.checks import Checker
from headrace.core.collector import collector_paused
from headrace.core.errors import ModelError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # types of token, in SentencePiece and in GGUF
SPACE = "▁"
_MAX_TOKEN_CHARACTERS = 1024  # where each of a token's splits is looked up

Merges = list[tuple[str, str]]


@dataclass(frozen=True, kw_only=True)
class Spacing:
    """What SentencePiece does to a text before it splits it."""

    charsmap: bytes = b""  # its compiled table of Unicode replacements
    joins_spaces: bool = False  # whether a run of spaces becomes one, and none is left at either end
    adds_prefix: bool = True  # whether a space is put before the text

    def apply_to(self, backend: tokenizers.Tokenizer) -> None:
        steps: list[normalizers.Normalizer] = [normalizers.Precompiled(self.charsmap)] if self.charsmap else []
        if self.joins_spaces:
            steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
            backend.pre_tokenizer = pre_tokenizers.Split(SPACE, "merged_with_next")  # so that words are cached
        prefix = [normalizers.Prepend(SPACE)] * self.adds_prefix
        backend.normalizer = normalizers.Sequence([*steps, *prefix, normalizers.Replace(" ", SPACE)])
        joined = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(joined + [decoders.Strip(" ", 1, 0)] * self.adds_prefix)


def splits_of(vocab: Mapping[str, int], origin: str) -> Merges:
    """Each pair of tokens that makes another, in the order of `vocab`."""
    if len(longest := max(vocab, key=len, default="")) > _MAX_TOKEN_CHARACTERS:
        Checker(ModelError, f"In {origin}, ").refuse("a token", longest, f"up to {_MAX_TOKEN_CHARACTERS} characters")
    with collector_paused():
        return [
            (token[:cut], token[cut:])
            for token in vocab
            for cut in range(1, len(token))
            if token[:cut] in vocab and token[cut:] in vocab
        ]


def merges_by_score(vocab: Mapping[str, int], scores: Sequence[float], origin: str) -> Merges:
    """SentencePiece joins the neighbours whose union scores best. Among equals the leftmost wins."""
    with collector_paused():
        return sorted(
            splits_of(vocab, origin), key=lambda pair: (-scores[vocab[pair[0] + pair[1]]], -len(pair[0]), pair)
        )


def byte_level(model: tokenizers.models.BPE, splits: Sequence[str]) -> tokenizers.Tokenizer:
    """Each of the patterns `splits` cuts the pieces that the one before it has made."""
    backend = tokenizers.Tokenizer(model)
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def merged_pieces(vocab: dict[str, int], merges: Merges, unknown: str, spacing: Spacing) -> tokenizers.Tokenizer:
    """BPE on characters, with a token for each byte of the characters that have none."""
    with collector_paused():
        model = tokenizers.models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True)
    spacing.apply_to(backend := tokenizers.Tokenizer(model))
    return backend


def unigram(pieces: Sequence[str], scores: Sequence[float], unknown_id: int, spacing: Spacing) -> tokenizers.Tokenizer:
    scored = list(zip(pieces, map(float, scores), strict=False))
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, unknown_id, byte_fallback="<0xFF>" in pieces))
    spacing.apply_to(backend)
    return backend


def word_pieces(
    vocab: dict[str, int], unknown: str, *, lowercase: bool = True, strip_accents: bool | None = None
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocab, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


# How two texts make one input. "bos" and "eos" stand for the tokens around one text, and ":1" is a token type.
EACH_WRAPPED = ("bos", "$A", "eos", "bos:1", "$B:1", "eos:1")
TYPED_PAIR = ("bos", "$A", "eos", "$B:1", "eos:1")
UNTYPED_PAIR = ("bos", "$A", "eos", "eos", "$B", "eos")


def wrap_texts(
    backend: tokenizers.Tokenizer, bos: str | None, eos: str | None, pair: Sequence[str] = EACH_WRAPPED
) -> None:
    """The library would parse a token such as "$B" or "a:1", so they go by the names of their ends."""
    ends = {end: token for end, token in (("bos", bos), ("eos", eos)) if token}
    specials = [{"id": end, "ids": [backend.token_to_id(token)], "tokens": [token]} for end, token in ends.items()]

    def present(pieces: Sequence[str]) -> list[str]:
        return [piece for piece in pieces if piece.startswith(("$", *ends))]

    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=present(("bos", "$A", "eos")), pair=present(pair), special_tokens=specials
    )
