"""Builds a tokenizer from a checkpoint's files."""

import base64
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.text_files import read_json_object, read_text
from headrace.text.tokenizer import BYTE_OF, Tokenizer, library_errors

FindFile = Callable[[str], Path | None]

_ENDS = ("bos", "eos")
_MAX_ID = (1 << 32) - 1
_MAX_TOKEN_CHARACTERS = 1024  # where each of a token's splits is looked up
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True, kw_only=True)
class BareVocabulary:
    """A byte-level vocabulary that comes without tokenizer.json, and what its tokenizer's code would add to it."""

    filename: str  # merges.txt, which needs vocab.json beside it, or a file of tiktoken's ranks
    split: str  # the pre-tokenizer's pattern
    class_prefix: str = ""  # how tokenizer_class begins, where the file's name does not tell the family
    special_tokens: Sequence[str] = ()  # they follow the vocabulary, and the first ends a text


def load_tokenizer(find: FindFile, vocabularies: Iterable[BareVocabulary]) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer that can be read without running its code."""
    config = {**_json(find, "special_tokens_map.json"), **_json(find, "tokenizer_config.json")}
    path, bare = _find_vocabulary(find, str(config.get("tokenizer_class")), vocabularies)
    if path is None:
        return None
    check = Checker(ModelError, f"In the tokenizer_config.json of {path.parent}, ")
    special_tokens = {
        name: check.text(show(name), content)
        for name, token in config.items()
        if name.endswith("_token") and (content := _content(token)) and isinstance(content, str)
    }
    with library_errors(lambda reason: _damaged(path, reason)):
        if bare is None:
            backend = tokenizers.Tokenizer.from_str(read_text(path, ModelError))
        else:
            backend = _bare_backend(find, path, bare)
            if bare.special_tokens:
                special_tokens.setdefault("eos_token", bare.special_tokens[0])
        backend.no_truncation()  # a saved setting would cut prompts
        backend.no_padding()
        extra = _extra_special_tokens(check, config)
        _add_configured_tokens(backend, check, config, [*special_tokens.values(), *extra])
        if bare is not None:  # tokenizer.json would say this itself
            added = {end: check.flag(f"add_{end}_token", config.get(f"add_{end}_token") or False) for end in _ENDS}
            wrap_texts(backend, *(special_tokens.get(f"{end}_token") if added[end] else None for end in _ENDS))
        backend.encode("")
        return Tokenizer(backend, special_tokens, _chat_templates(find, check, config), extra)


def _find_vocabulary(
    find: FindFile, tokenizer_class: str, vocabularies: Iterable[BareVocabulary]
) -> tuple[Path | None, BareVocabulary | None]:
    """tokenizer.json comes first, and then the vocabulary that fits the class most closely."""
    if path := find("tokenizer.json"):
        return path, None
    for bare in sorted(vocabularies, key=lambda one: -len(one.class_prefix)):
        if tokenizer_class.startswith(bare.class_prefix) and (path := find(bare.filename)):
            return path, bare
    return None, None


def _damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is damaged ({reason}). Download it again, or name another tokenizer.")


def _json(find: FindFile, filename: str) -> dict[str, Any]:
    path = find(filename)
    return read_json_object(path, ModelError) if path else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _pairs(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path, ModelError).split("\n"), 1):
        if (words := line.split()) and not line.startswith("#version"):
            if len(words) != 2:
                raise _damaged(path, f"line {number}, {show(line)}, is not two words")
            yield words[0], words[1]


def _merged_model(path: Path, vocab: dict[str, Any]) -> tokenizers.models.BPE:
    check = Checker(ModelError, f"In the vocab.json of {path.parent}, ")
    check.text("the tokens", "".join(vocab))
    for token, number in vocab.items():
        if type(number) is not int or not 0 <= number <= _MAX_ID:
            check.integer(f"the id of {show(token)}", number, 0, _MAX_ID)
    if not vocab:
        raise _damaged(path, "it has no vocab.json beside it")
    return tokenizers.models.BPE(vocab, list(_pairs(path)))


def _tiktoken_model(path: Path) -> tokenizers.models.BPE:
    """tiktoken joins the neighbours whose union has the lowest rank, so each split of a token is a merge."""
    spelling, vocab = {byte: character for character, byte in BYTE_OF.items()}, {}
    for number, (token, rank) in enumerate(_pairs(path)):
        try:
            vocab[base64.b64decode(token, validate=True).decode("latin-1").translate(spelling)] = int(rank)
        except ValueError:
            raise _damaged(path, f"{show(token)} and {show(rank)} are not base64 and a number") from None
        if len(vocab) <= number:
            raise _damaged(path, f"it has {show(token)} twice")
    if not vocab or sorted(vocab.values()) != list(range(len(vocab))):
        raise _damaged(path, f"its {len(vocab)} ranks do not count up from 0")
    merges = splits_of(dict(sorted(vocab.items(), key=lambda entry: entry[1])), str(path))
    return tokenizers.models.BPE(vocab, merges, ignore_merges=True)


def splits_of(vocab: Mapping[str, int], origin: str) -> list[tuple[str, str]]:
    """Each pair of tokens that makes another, in the order of `vocab`."""
    if len(longest := max(vocab, key=len)) > _MAX_TOKEN_CHARACTERS:
        Checker(ModelError, f"In {origin}, ").refuse("a token", longest, f"up to {_MAX_TOKEN_CHARACTERS} characters")
    return [
        (token[:cut], token[cut:])
        for token in vocab
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _bare_backend(find: FindFile, path: Path, bare: BareVocabulary) -> tokenizers.Tokenizer:
    model = _merged_model(path, _json(find, "vocab.json")) if bare.filename == "merges.txt" else _tiktoken_model(path)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(bare.split), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(bare.special_tokens))
    return backend


def _add_configured_tokens(
    backend: tokenizers.Tokenizer, check: Checker, config: dict[str, Any], special: list[str]
) -> None:
    """tokenizer_config.json may add tokens to those of tokenizer.json, and call more of them special."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    by_id = config.get("added_tokens_decoder") or {}
    if not isinstance(by_id, dict) or not all(
        re.fullmatch("[0-9]{1,10}", number) and isinstance(token, dict) for number, token in by_id.items()
    ):
        check.refuse("added_tokens_decoder", by_id, "an object with an object for each id")
    for number in sorted(by_id, key=int):
        token = by_id[number]
        if (content := check.text(f"the content of added token {number}", token.get("content"))) not in present:
            flags = {
                flag: check.flag(f"{flag} of added token {number}", token[flag])
                for flag in _ADDED_TOKEN_FLAGS
                if token.get(flag) is not None
            }
            backend.add_tokens([tokenizers.AddedToken(content, **flags)])
            present.add(content)
    backend.add_special_tokens([token for token in dict.fromkeys(special) if token not in present])


def _extra_special_tokens(check: Checker, config: dict[str, Any]) -> list[str]:
    name = "additional_special_tokens" if config.get("additional_special_tokens") else "extra_special_tokens"
    if not isinstance(extra := config.get(name) or [], list | dict):
        check.refuse(name, extra, "a list of tokens")
    contents = filter(None, map(_content, extra.values() if isinstance(extra, dict) else extra))
    return [check.text(f"each of {name}", content) for content in contents]


def wrap_texts(backend: tokenizers.Tokenizer, bos: str | None, eos: str | None) -> None:
    """The library would parse a token such as "$B" or "a:1", so they go by the names of their ends."""
    ends = {end: token for end, token in zip(_ENDS, (bos, eos), strict=True) if token}
    specials = [{"id": end, "ids": [backend.token_to_id(token)], "tokens": [token]} for end, token in ends.items()]
    pieces = [piece for piece in ("bos", "$A", "eos") if piece in (*ends, "$A")]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=pieces, special_tokens=specials)


def read_template(path: Path, error: type[Exception]) -> str:
    """White space is part of a template, as in transformers, so what an editor may have left is only pointed out."""
    source = read_text(path, error)
    body = source.rstrip()
    tail = source[len(body) :].removesuffix("\n")  # Jinja drops that one, and the one after a statement
    if not body:
        raise error(f"{path} is empty. Put a chat template in it, or remove it.")
    if re.fullmatch(r"[^-][%}]}", body[-3:]) and (tail.removeprefix("\n") if body.endswith("%}") else tail):
        logger.warning("%s ends in blank lines or spaces, which go into each prompt. Remove them if unmeant.", path)
    return source


def _chat_templates(find: FindFile, check: Checker, config: dict[str, Any]) -> dict[str, str]:
    if path := find("chat_template.jinja"):
        templates = {"default": read_template(path, ModelError)}
        if path := find("additional_chat_templates/tool_use.jinja"):
            templates["tool_use"] = read_template(path, ModelError)
        return templates
    given = config.get("chat_template") or _json(find, "chat_template.json").get("chat_template") or []
    entries = [{"name": "default", "template": given}] if isinstance(given, str) else given
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        check.refuse("chat_template", given, "a string, or a list of objects with a name and a template")
    return {
        check.text("a chat_template's name", entry.get("name")): check.text("chat_template", entry.get("template"))
        for entry in entries
    }
