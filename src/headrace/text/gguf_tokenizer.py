"""Builds a tokenizer from a GGUF file's metadata. It splits text as llama.cpp does."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from headrace.core.checks import Checker
from headrace.core.collector import collector_paused
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.text import vocabularies
from headrace.text.end_tokens import end_tokens
from headrace.text.split_patterns import BEGIN_WITH_BOS, SPLITS, TAKE_WHOLE_WORDS, recognised_split
from headrace.text.tokenizer import Tokenizer, library_errors
from headrace.text.vocabularies import CONTROL, NORMAL, SPACE, UNKNOWN, UNUSED, USER_DEFINED, Merges, Spacing

_PREFIX = "tokenizer.ggml."
# What each kind of tokenizer has unless its file says otherwise.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "llama": {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True, "add_space_prefix": True},
    "gemma4": {},
    "bert": {"unknown_token_id": 100, "cls_token_id": 101, "seperator_token_id": 102},
    "t5": {"eos_token_id": 1, "unknown_token_id": 2, "add_eos_token": True},
}
_SPECIAL_NAMES = {
    **{name: f"{name}_token" for name in ("bos", "eos", "cls", "mask")},
    "padding": "pad_token",
    "unknown": "unk_token",
    "seperator": "sep_token",  # as the format spells it
}
_FLAGS = ("add_bos_token", "add_eos_token", "add_space_prefix", "remove_extra_whitespaces")
_CASE_FLAGS = ("normalizer.lowercase", "normalizer.strip_accents")
_INFILL_PARTS = {
    **{part: part for part in ("prefix", "suffix", "middle")},  # as older files name them
    "fim_pre": "prefix",
    "fim_suf": "suffix",
    "fim_mid": "middle",
    "fim_pad": "pad",
    "fim_rep": "repository",
    "fim_sep": "file",
}


def load_gguf_tokenizer(metadata: Mapping[str, Any], origin: str) -> Tokenizer | None:
    if metadata.get(_PREFIX + "model", "none") in ("none", "no_vocab"):
        return None
    file = _Vocabulary(metadata, origin)
    templates = {
        name: Checker(ModelError, f"In {origin}, ").text(key, metadata[key])
        for name, key in (("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use"))
        if key in metadata
    }
    with library_errors(lambda why: ModelError(f"The tokenizer in {origin} is damaged ({why}). Download it again.")):
        backend = file.backend()
        backend.add_tokens(file.added_tokens())
        named = {new: token for old, new in _SPECIAL_NAMES.items() if (token := file.token(old))}
        bos, eos, pair = file.wrapping()
        vocabularies.wrap_texts(backend, bos, eos, pair)
        infill_ids = {part: at for key, part in _INFILL_PARTS.items() if (at := file.token_id(key)) is not None}
        return Tokenizer(backend, named, templates, infill_ids=infill_ids, chat_opening=bos)


def gguf_end_ids(metadata: Mapping[str, Any], tokenizer: Tokenizer | None) -> list[Any]:
    named = [metadata.get(f"{_PREFIX}{name}_token_id") for name in ("eos", "eot", "eom")]
    spelled = [] if tokenizer is None else tokenizer.convert_tokens_to_ids(end_tokens(tokenizer.has_added_token))
    return [token for token in (*named, *spelled) if token is not None]


class _Vocabulary:
    def __init__(self, metadata: Mapping[str, Any], origin: str) -> None:
        given = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
        self._check = Checker(ModelError, f"Name another tokenizer with the tokenizer option: in {origin}, {_PREFIX}")
        self._metadata, self._origin = metadata, origin
        self._kind = self._check.choice("model", given["model"], _DEFAULTS)
        _check_types(self._check, given)
        self._settings = _DEFAULTS[self._kind] | given
        tokens = given["tokens"]
        self._types = given.get("token_type") or [NORMAL] * len(tokens)
        self._scores = given.get("scores") or [0] * len(tokens)
        last = next((index for index in reversed(range(len(tokens))) if self._types[index] != UNUSED), 0)
        self._tokens: list[str] = tokens[: last + 1]
        if self._kind == "bert":
            self._tokens = list(map(_as_word_piece, self._tokens, self._types))
        self._vocab = dict(zip(self._tokens, range(last + 1), strict=True))
        self._split = self._split_name() if self._kind == "gpt2" else ""

    def token_id(self, name: str) -> int | None:
        at = self._settings.get(f"{name}_token_id")
        return at if type(at) is int and 0 <= at < len(self._tokens) else None

    def token(self, name: str) -> str | None:
        return None if (at := self.token_id(name)) is None else self._tokens[at]

    def backend(self) -> tokenizers.Tokenizer:
        settings, vocab = self._settings, self._vocab
        if self._kind == "gpt2":
            with collector_paused():
                model = tokenizers.models.BPE(vocab, self._merges(), ignore_merges=self._split in TAKE_WHOLE_WORDS)
            return vocabularies.byte_level(model, SPLITS[self._split])
        unknown_id = self._check.integer("unknown_token_id", settings.get("unknown_token_id", 0), 0, len(vocab) - 1)
        unknown, adds_prefix = self._tokens[unknown_id], settings.get("add_space_prefix", False)
        if self._kind == "bert":
            lowercase, strip_accents = map(settings.get, _CASE_FLAGS)
            return vocabularies.word_pieces(
                vocab, unknown, lowercase=lowercase is not False, strip_accents=strip_accents
            )
        if self._kind == "t5":
            charsmap = bytes(byte & 0xFF for byte in settings.get("precompiled_charsmap", ()))
            joins_spaces = settings.get("remove_extra_whitespaces", False)
            spacing = Spacing(charsmap=charsmap, joins_spaces=joins_spaces, adds_prefix=adds_prefix or joins_spaces)
            return vocabularies.unigram(self._tokens, self._scores, unknown_id, spacing)
        if self._kind == "gemma4":
            return vocabularies.merged_pieces(vocab, self._merges(), unknown, Spacing(adds_prefix=False))
        merges = vocabularies.merges_by_score(vocab, self._scores, self._origin)
        return vocabularies.merged_pieces(vocab, merges, unknown, Spacing(adds_prefix=adds_prefix))

    def added_tokens(self) -> list[tokenizers.AddedToken]:
        """The format has no place for the blanks that a token swallows, so llama.cpp goes by the model's name."""
        name = str(self._metadata.get("general.name")).lower()
        swallows_blanks = self._kind == "llama" and ("phi-3" in name or "phi3" in name)
        ends = set(end_tokens(self._vocab.__contains__))  # older files give some of these as ordinary tokens
        return [
            tokenizers.AddedToken(
                token,
                normalized=False,
                special=kind != USER_DEFINED or token in ends,
                lstrip=self._kind == "t5" and token == self.token("mask"),
                rstrip=swallows_blanks and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._tokens, self._types, strict=False)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) or token in ends
        ]

    def wrapping(self) -> tuple[str | None, str | None, tuple[str, ...]]:
        """The token before a text, the one after it, and the form of a pair of texts."""
        if self._kind == "bert":
            return self.token("bos") or self.token("cls"), self.token("seperator"), vocabularies.TYPED_PAIR
        is_encoder = self._kind == "t5" or self._metadata.get("general.architecture") == "bert"
        adds_bos = self._settings.get("add_bos_token", self._split in BEGIN_WITH_BOS) or self._kind == "gemma4"
        return (
            self.token("bos") if adds_bos else None,
            self.token("eos") if self._settings.get("add_eos_token") else None,
            vocabularies.UNTYPED_PAIR if is_encoder else vocabularies.EACH_WRAPPED,
        )

    def _split_name(self) -> str:
        if (given := self._settings.get("pre", "")) != "":
            return self._check.choice("pre", given, SPLITS)
        if name := recognised_split(self._tokens):
            logger.info("%s has no %spre. Its vocabulary is that of %r, which is used.", self._origin, _PREFIX, name)
            return name
        logger.warning(
            "%s has no %spre, and its vocabulary is not a known one, so text may be split wrongly. "
            "Give the original model's repository or folder as the tokenizer option (--tokenizer).",
            *(self._origin, _PREFIX),
        )
        return "default"

    def _merges(self) -> Merges:
        merges = self._settings.get("merges", [])
        joined = " ".join(merges)
        if merges and joined.count(" ") != 2 * len(merges) - 1:
            self._check.refuse("merges", next(merge for merge in merges if merge.count(" ") != 1), "two tokens each")
        halves = iter(joined.split(" ") if merges else ())
        with collector_paused():
            return list(zip(halves, halves, strict=True))


def _as_word_piece(token: str, kind: int) -> str:
    """The file marks the pieces that begin a word, and WordPiece those that do not."""
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    return token if kind in (UNKNOWN, CONTROL) else f"##{token}"


def _check_types(check: Checker, settings: Mapping[str, Any]) -> None:
    """A GGUF array's items are all of one type."""
    if not settings.get("tokens"):
        check.refuse("tokens", settings.get("tokens"), "an array of strings")
    arrays = {"tokens": (str,), "merges": (str,), "token_type": (int,), "scores": (int, float)}
    for key, kinds in (arrays | {"precompiled_charsmap": (int,)}).items():
        values = settings.get(key, [])
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            check.refuse(key, values, f"an array of {'strings' if str in kinds else 'numbers'}")
        if key in ("token_type", "scores") and len(values) not in (0, len(settings["tokens"])):
            check.refuse(f"{key}'s length", len(values), f"that of the tokens, {len(settings['tokens'])}")
    for key in settings.keys() & {f"{name}_token_id" for name in _SPECIAL_NAMES}:
        check.integer(key, settings[key], -1)
    for key in settings.keys() & {*_FLAGS, *_CASE_FLAGS}:
        check.flag(key, settings[key])
