"""Reads the vocabularies that checkpoints have in place of tokenizer.json."""

import base64
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.text_files import LFS_SIGNATURE, lfs_message, read_json_object, read_text
from headrace.text import vocabularies
from headrace.text.dialects.bracket_args import tekken_template
from headrace.text.dialects.bracket_list import CALLS
from headrace.text.tokenizer import BYTE_OF, library_errors
from headrace.text.vocabularies import CONTROL, UNKNOWN, USER_DEFINED, Spacing

FindFile = Callable[[str], Path | None]

_MAX_ID = (1 << 32) - 1
_MAX_PROTO_BYTES = 128 << 20
_MAX_CONTROL_TOKENS = 1 << 16
_FAIRSEQ_OPENING = ("<s>", "<pad>", "</s>", "<unk>")  # the first tokens of RoBERTa's and XLM-R's vocabularies
_FAIRSEQ_NAMES = dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), _FAIRSEQ_OPENING, strict=True))
_WORD_PIECE_NAMES = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
# The first tokens of a tekken.json that does not list its own.
_TEKKEN_OPENING = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", CALLS, "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


@dataclass(frozen=True, kw_only=True)
class BareVocabulary:
    """A byte-level vocabulary that comes without tokenizer.json, and what its tokenizer's code would add to it."""

    filename: str  # merges.txt, which needs vocab.json beside it, or a file of tiktoken's ranks
    split: str  # the pre-tokenizer's pattern
    class_prefix: str = ""  # how tokenizer_class begins, where the file's name does not tell the family
    special_tokens: Sequence[str] = ()  # they follow the vocabulary, and the first ends a text


@dataclass(frozen=True)
class Vocabulary:
    path: Path
    backend: tokenizers.Tokenizer
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the settings in tokenizer_config.json
    pair: tuple[str, ...] = vocabularies.EACH_WRAPPED
    ends: tuple[str, str] | None = None  # the settings that name the tokens that every text is put between


def read_vocabulary(
    find: FindFile, config: Mapping[str, Any], added: Mapping[int, str], of_families: Iterable[BareVocabulary]
) -> Vocabulary | None:
    """`config` is tokenizer_config.json, and `added` has the tokens that it adds. The closest class comes first."""
    tokenizer_class = str(config.get("tokenizer_class") or "")
    readers: list[tuple[str, Callable[[Path], Vocabulary | None]]] = [
        (bare.filename, _FamilyReader(find, bare))
        for bare in sorted(of_families, key=lambda one: -len(one.class_prefix))
        if tokenizer_class.startswith(bare.class_prefix)
    ]
    readers += [
        ("tekken.json", _read_tekken),
        ("tokenizer.model", lambda path: _read_sentencepiece(path, config, added)),
        ("sentencepiece.bpe.model", _read_fairseq_pieces),
        ("vocab.txt", lambda path: _read_word_pieces(path, config)),
        ("merges.txt", lambda path: _read_merges(find, path, tokenizer_class)),
    ]
    for filename, read in readers:
        if path := find(filename):
            with library_errors(lambda reason: damaged(path, reason)):
                return read(path)
    return None


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is damaged ({reason}). Download it again, or name another tokenizer.")


@dataclass(frozen=True)
class _FamilyReader:
    find: FindFile
    bare: BareVocabulary

    def __call__(self, path: Path) -> Vocabulary:
        bare = self.bare
        if bare.filename == "merges.txt":
            model = _merged_model(self.find, path)
        else:
            ranks = _ranks(path, _pairs(path))
            model = tokenizers.models.BPE(ranks, vocabularies.splits_of(ranks, str(path)), ignore_merges=True)
        backend = vocabularies.byte_level(model, [bare.split])
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.add_special_tokens(list(bare.special_tokens))
        return Vocabulary(path, backend, {"eos_token": bare.special_tokens[0]} if bare.special_tokens else {})


def _read_merges(find: FindFile, path: Path, tokenizer_class: str) -> Vocabulary | None:
    """Nothing for a class of its own, whose pattern is in its code."""
    if tokenizer_class and not tokenizer_class.startswith(("GPT2", "GPTNeoX", "Roberta")):
        return None
    backend = tokenizers.Tokenizer(_merged_model(find, path))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if tuple(map(backend.id_to_token, range(len(_FAIRSEQ_OPENING)))) == _FAIRSEQ_OPENING:
        return _fairseq(path, backend)
    names = dict.fromkeys(("bos_token", "eos_token"), "<|endoftext|>")
    return Vocabulary(path, backend, names) if tokenizer_class else None


def _fairseq(path: Path, backend: tokenizers.Tokenizer) -> Vocabulary:
    backend.add_special_tokens([*_FAIRSEQ_OPENING, tokenizers.AddedToken("<mask>", lstrip=True, normalized=False)])
    names = _FAIRSEQ_NAMES | {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"}
    return Vocabulary(path, backend, names, vocabularies.UNTYPED_PAIR, ("bos_token", "eos_token"))


def _read_word_pieces(path: Path, config: Mapping[str, Any]) -> Vocabulary:
    if config.get("word_tokenizer_type", "basic") != "basic":
        raise ModelError(
            f"The tokenizer of {path.parent} finds words with {show(config['word_tokenizer_type'])}, which Headrace "
            "lacks. Name a tokenizer that has tokenizer.json."
        )
    lines = read_text(path, ModelError).removesuffix("\n").split("\n")
    vocab = {line.rstrip(): number for number, line in enumerate(lines)}
    unknown = given if isinstance(given := config.get("unk_token"), str) else _WORD_PIECE_NAMES["unk_token"]
    if unknown not in vocab:
        raise damaged(path, f"it lacks {show(unknown)}")
    names = {name: token for name, token in _WORD_PIECE_NAMES.items() if token in vocab}
    backend = vocabularies.word_pieces(vocab, unknown)
    return Vocabulary(path, backend, names, vocabularies.TYPED_PAIR, ("cls_token", "sep_token"))


def _read_proto(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    with path.open("rb") as file:
        data = file.read(_MAX_PROTO_BYTES)
    if data.startswith(LFS_SIGNATURE):
        raise ModelError(lfs_message(path))
    try:
        proto = ModelProto.FromString(data)
    except DecodeError:
        proto = ModelProto()
    is_text = all(isinstance(piece.piece, str) for piece in proto.pieces)
    if not (proto.HasField("normalizer_spec") and is_text and 0 <= proto.trainer_spec.unk_id < len(proto.pieces)):
        raise damaged(path, "it is not a whole SentencePiece model")
    return proto


def _spacing_of(proto: Any, *, adds_prefix: bool = True) -> Spacing:
    spec = proto.normalizer_spec
    return Spacing(
        charsmap=spec.precompiled_charsmap,
        joins_spaces=spec.remove_extra_whitespaces,
        adds_prefix=spec.add_dummy_prefix and adds_prefix,
    )


def _read_sentencepiece(path: Path, config: Mapping[str, Any], added: Mapping[int, str]) -> Vocabulary:
    """An added token takes the place of the spare piece that has its id."""
    proto = _read_proto(path)
    spec, scores = proto.trainer_spec, [piece.score for piece in proto.pieces]
    pieces = [added.get(number, piece.piece) for number, piece in enumerate(proto.pieces)]
    spacing = _spacing_of(proto, adds_prefix=config.get("add_prefix_space") is not False)
    if spec.model_type == spec.BPE:
        vocab = {piece: number for number, piece in enumerate(pieces)}
        merges = vocabularies.merges_by_score(vocab, scores, str(path))
        backend = vocabularies.merged_pieces(vocab, merges, pieces[spec.unk_id], spacing)
    else:
        backend = vocabularies.unigram(pieces, scores, spec.unk_id, spacing)
    if spacing.adds_prefix and not (spacing.charsmap or spacing.joins_spaces):
        # As in transformers, the text after a special token gets a space too only in a legacy tokenizer.
        backend.normalizer = None
        scheme = "always" if config.get("legacy") else "first"
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, normalized=False, special=piece.type != USER_DEFINED)
            for text, piece in zip(pieces, proto.pieces, strict=True)
            if piece.type in (UNKNOWN, CONTROL, USER_DEFINED) and vocabularies.SPACE not in text
        ]
    )
    ids = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "unk_token": spec.unk_id, "pad_token": spec.pad_id}
    names = {name: pieces[at] for name, at in ids.items() if 0 <= at < len(pieces)}
    return Vocabulary(path, backend, names | {"add_bos_token": True})


def _read_fairseq_pieces(path: Path) -> Vocabulary:
    """XLM-R's own four tokens take the place of SentencePiece's three, so every other id is one more."""
    proto = _read_proto(path)
    pieces = [*_FAIRSEQ_OPENING, *(piece.piece for piece in proto.pieces[3:]), "<mask>"]
    scores = [0.0] * len(_FAIRSEQ_OPENING) + [piece.score for piece in proto.pieces[3:]] + [0.0]
    return _fairseq(path, vocabularies.unigram(pieces, scores, pieces.index("<unk>"), _spacing_of(proto)))


def _read_tekken(path: Path) -> Vocabulary:
    """The control tokens come first, and the ranks follow them, up to the model's size."""
    file, check = read_json_object(path, ModelError), Checker(ModelError, f"In {path}, ")
    try:
        config = file["config"]
        num_control = check.integer(
            "default_num_special_tokens", config["default_num_special_tokens"], 0, _MAX_CONTROL_TOKENS
        )
        size = check.integer("default_vocab_size", config["default_vocab_size"], num_control + 1)
        pattern = check.text("pattern", config["pattern"])
        named = [check.text("a token_str", token["token_str"]) for token in file.get("special_tokens") or ()]
        entries = [(token["token_bytes"], token["rank"]) for token in file["vocab"][: size - num_control]]
        ranks = _ranks(path, entries)
    except (KeyError, TypeError) as error:
        raise damaged(path, f"it lacks a field or has one of the wrong type: {error}") from None
    control = list(named or _TEKKEN_OPENING)[:num_control]
    control += [f"<SPECIAL_{number}>" for number in range(len(control), num_control)]
    vocab = {token: num_control + rank for token, rank in ranks.items()}
    vocab |= {token: number for number, token in enumerate(control)}
    model = tokenizers.models.BPE(vocab, vocabularies.splits_of(ranks, str(path)), ignore_merges=True)
    backend = vocabularies.byte_level(model, [pattern])
    backend.add_special_tokens(control)
    names = {name: token for name, token in _FAIRSEQ_NAMES.items() if token in control}
    template = tekken_template(str(config.get("version")), control)
    return Vocabulary(path, backend, names | {"add_bos_token": True, "chat_template": template})


def _pairs(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path, ModelError).split("\n"), 1):
        if (words := line.split()) and not line.startswith("#version"):
            if len(words) != 2:
                raise damaged(path, f"line {number}, {show(line)}, is not two words")
            yield words[0], words[1]


def _merged_model(find: FindFile, path: Path) -> tokenizers.models.BPE:
    vocab = read_json_object(beside, ModelError) if (beside := find("vocab.json")) else {}
    check = Checker(ModelError, f"In the vocab.json of {path.parent}, ")
    check.text("the tokens", "".join(vocab))
    for token, number in vocab.items():
        if type(number) is not int or not 0 <= number <= _MAX_ID:
            check.integer(f"the id of {show(token)}", number, 0, _MAX_ID)
    if not vocab:
        raise damaged(path, "it has no vocab.json beside it")
    return tokenizers.models.BPE(vocab, list(_pairs(path)))


def _ranks(path: Path, entries: Iterable[tuple[str, str | int]]) -> dict[str, int]:
    """From each token's bytes in base64, and its rank. The result is in the order of the ranks.

    tiktoken joins the neighbours whose union has the lowest rank, so each split of a token, in that order, is a merge.
    """
    spelling, vocab = {byte: character for character, byte in BYTE_OF.items()}, {}
    for number, (token, rank) in enumerate(entries):
        try:
            vocab[base64.b64decode(token, validate=True).decode("latin-1").translate(spelling)] = int(rank)
        except (ValueError, OverflowError):
            raise damaged(path, f"{show(token)} and {show(rank)} are not base64 and a number") from None
        if len(vocab) <= number:
            raise damaged(path, f"it has {show(token)} twice")
    if not vocab or sorted(vocab.values()) != list(range(len(vocab))):
        raise damaged(path, f"its {len(vocab)} ranks do not count up from 0")
    return dict(sorted(vocab.items(), key=lambda entry: entry[1]))
