"""Builds a tokenizer from a checkpoint's files, with the settings of tokenizer_config.json."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from headrace.core.checks import Checker, show
from headrace.core.errors import ModelError
from headrace.core.log import logger
from headrace.core.text_files import read_json_object, read_text
from headrace.text.split_patterns import TEKKEN_SPLIT
from headrace.text.template_files import Templates, checkpoint_templates
from headrace.text.tokenizer import Tokenizer, library_errors
from headrace.text.vocabularies import wrap_texts
from headrace.text.vocabulary_files import BareVocabulary, FindFile, Vocabulary, damaged, read_vocabulary

_ENDS = ("bos", "eos")
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_WORD_PIECE_FLAGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")  # they take tokenizer.json as it is


def load_tokenizer(find: FindFile, vocabularies: Iterable[BareVocabulary]) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer that can be read without running its code."""
    check, config = _settings(find)
    added = _configured_tokens(check, config)
    if path := find("tokenizer.json"):
        with library_errors(lambda reason: damaged(path, reason)):
            vocabulary = Vocabulary(path, tokenizers.Tokenizer.from_str(read_text(path, ModelError)))
    else:
        added = added or _listed_tokens(find)
        contents = {number: token.content for number, token in added.items()}
        if (found := read_vocabulary(find, config, contents, vocabularies)) is None:
            return None
        vocabulary, config = found, {**found.defaults, **config}
    backend, special_tokens = vocabulary.backend, _named_tokens(check, config)
    with library_errors(lambda reason: damaged(vocabulary.path, reason)):
        backend.no_truncation()  # a saved setting would cut prompts
        backend.no_padding()
        extra = _extra_special_tokens(check, config)
        _add_tokens(backend, added, [*special_tokens.values(), *extra])
        if not path or config.get("tokenizer_class") not in _GENERIC_CLASSES:
            _apply_class_settings(backend, check, config)
        _mend_split(backend, check, config)
        if path:
            _check_wrapping(backend, check, config, special_tokens)
        elif vocabulary.ends:
            first, last = map(special_tokens.get, vocabulary.ends)
            wrap_texts(backend, first, last, vocabulary.pair)
        else:
            bos, eos = (special_tokens.get(f"{end}_token") if _adds(check, config, end) else None for end in _ENDS)
            wrap_texts(backend, bos, eos)
        backend.encode("")
        return Tokenizer(backend, special_tokens, checkpoint_templates(find, config, check), extra)


def chat_templates(find: FindFile) -> Templates:
    check, config = _settings(find)
    return checkpoint_templates(find, config, check)


def named_tokens(find: FindFile) -> dict[str, str]:
    return _named_tokens(*_settings(find))


def _settings(find: FindFile) -> tuple[Checker, dict[str, Any]]:
    """As in transformers, special_tokens_map.json overrules a config that is too old to list the added tokens."""
    older, config = _json(find, "special_tokens_map.json"), _json(find, "tokenizer_config.json")
    where = find("tokenizer_config.json") or find("special_tokens_map.json")
    check = Checker(ModelError, f"In the tokenizer_config.json of {where.parent}, " if where else "")
    return check, older | config if "added_tokens_decoder" in config else config | older


def _json(find: FindFile, filename: str) -> dict[str, Any]:
    path = find(filename)
    return read_json_object(path, ModelError) if path else {}


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(check: Checker, config: Mapping[str, Any]) -> dict[str, str]:
    """A template can use them by these names."""
    extra = given if isinstance(given := config.get("extra_special_tokens"), dict) else {}
    return {
        name: check.text(show(name), content)
        for name, token in {**extra, **config}.items()
        if name.endswith("_token") and (content := _content(token)) and isinstance(content, str)
    }


def _extra_special_tokens(check: Checker, config: Mapping[str, Any]) -> list[str]:
    name = "additional_special_tokens" if config.get("additional_special_tokens") else "extra_special_tokens"
    if not isinstance(extra := config.get(name) or [], list | dict):
        check.refuse(name, extra, "a list of tokens")
    contents = filter(None, map(_content, extra.values() if isinstance(extra, dict) else extra))
    return [check.text(f"each of {name}", content) for content in contents]


def _configured_tokens(check: Checker, config: Mapping[str, Any]) -> dict[int, tokenizers.AddedToken]:
    by_id = config.get("added_tokens_decoder") or {}
    if not isinstance(by_id, dict) or not all(
        re.fullmatch("[0-9]{1,10}", number) and isinstance(token, dict) for number, token in by_id.items()
    ):
        check.refuse("added_tokens_decoder", by_id, "an object with an object for each id")
    tokens = {}
    for number, token in by_id.items():
        given = [flag for flag in _ADDED_TOKEN_FLAGS if token.get(flag) is not None]
        flags = {flag: check.flag(f"{flag} of added token {number}", token[flag]) for flag in given}
        content = check.text(f"the content of added token {number}", token.get("content"))
        tokens[int(number)] = tokenizers.AddedToken(content, **flags)
    return tokens


def _listed_tokens(find: FindFile) -> dict[int, tokenizers.AddedToken]:
    """Older checkpoints have their added tokens in a file of their own."""
    check = Checker(ModelError, "In added_tokens.json, ")
    return {
        check.integer(f"the id of {show(token)}", number, 0): tokenizers.AddedToken(
            check.text("a token", token), normalized=False
        )
        for token, number in _json(find, "added_tokens.json").items()
    }


def _add_tokens(backend: tokenizers.Tokenizer, added: Mapping[int, tokenizers.AddedToken], special: list[str]) -> None:
    """As in transformers, the config's flags for a token overrule those of tokenizer.json."""
    present = {token.content: repr(token) for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([token for _, token in sorted(added.items()) if present.get(token.content) != repr(token)])
    known = present.keys() | {token.content for token in added.values()}
    backend.add_special_tokens([token for token in dict.fromkeys(special) if token not in known])


def _apply_class_settings(backend: tokenizers.Tokenizer, check: Checker, config: Mapping[str, Any]) -> None:
    """transformers' classes let these overrule tokenizer.json."""
    if isinstance(normalizer := backend.normalizer, tokenizers.normalizers.BertNormalizer):
        for setting, attribute in _WORD_PIECE_FLAGS.items():
            if config.get(setting) is not None:
                setattr(normalizer, attribute, check.flag(setting, config[setting]))
    is_byte_level = isinstance(splitter := backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel)
    if is_byte_level and config.get("add_prefix_space") is not None:
        splitter.add_prefix_space = check.flag("add_prefix_space", config["add_prefix_space"])


def _mend_split(backend: tokenizers.Tokenizer, check: Checker, config: Mapping[str, Any]) -> None:
    """Some Tekken vocabularies were converted with tiktoken's usual pattern, which they were not trained with."""
    asked, steps = config.get("fix_mistral_regex"), backend.pre_tokenizer
    if not isinstance(steps, tokenizers.pre_tokenizers.Sequence):
        return
    first, *_ = json.loads(steps.__getstate__())["pretokenizers"] or [{}]
    if not first.get("pattern", {}).get("Regex", "").startswith("(?i:'s|"):
        return
    is_tekken = (backend.id_to_token(3), backend.id_to_token(5002)) == ("[INST]", "Ġamong")
    if is_tekken if asked is None else check.flag("fix_mistral_regex", asked):
        logger.info("tokenizer.json splits text wrongly for its vocabulary, so the original pattern is used.")
        steps[0] = tokenizers.pre_tokenizers.Split(tokenizers.Regex(TEKKEN_SPLIT), "isolated")


def _adds(check: Checker, config: Mapping[str, Any], end: str) -> bool | None:
    given = config.get(f"add_{end}_token")
    return None if given is None else check.flag(f"add_{end}_token", given)


def _check_wrapping(
    backend: tokenizers.Tokenizer, check: Checker, config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> None:
    """Beside tokenizer.json, add_bos_token and add_eos_token count only for a class of the checkpoint's own."""
    named = {end: special_tokens.get(f"{end}_token") for end in _ENDS}
    asked = {end: adds for end in _ENDS if named[end] and (adds := _adds(check, config, end)) is not None}
    encoding = backend.encode("a")
    around = [
        token if mask else None for token, mask in zip(encoding.tokens, encoding.special_tokens_mask, strict=True)
    ]
    actual = dict(zip(_ENDS, (around[0], around[-1]) if around else (None, None), strict=True))
    wanted = actual | {end: named[end] if adds else None for end, adds in asked.items() if adds != bool(actual[end])}
    if wanted == actual:
        return
    if config.get("auto_map"):
        wrap_texts(backend, wanted["bos"], wanted["eos"])
    elif missing := [f"add_{end}_token" for end in _ENDS if wanted[end] and not actual[end]]:
        logger.warning(
            "tokenizer_config.json sets %s, but tokenizer.json adds no such token, and it decides, as in transformers. "
            "If the model needs the token, write it in the prompt.",
            " and ".join(missing),
        )
