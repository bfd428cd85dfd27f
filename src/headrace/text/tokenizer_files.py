"""Builds a tokenizer from a checkpoint's files."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from headrace.core.errors import ModelError
from headrace.core.text_files import read_json_object, read_text
from headrace.text.tokenizer import BYTE_OF, Tokenizer

FindFile = Callable[[str], Path | None]

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TIKTOKEN_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205))]
# Qwen's pre-tokenizer, for checkpoints that bring only a vocabulary.
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(find: FindFile) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer that can be read without running its code."""
    config = {**_json(find, "special_tokens_map.json"), **_json(find, "tokenizer_config.json")}
    try:
        backend = _read_backend(find, config)
        if backend is None:
            return None
        backend.no_truncation()  # a saved setting would cut prompts
        backend.no_padding()
        special_tokens = {
            name: content for name, token in config.items() if name.endswith("_token") and (content := _content(token))
        }
        _add_configured_tokens(backend, config, list(special_tokens.values()))
        if not find("tokenizer.json"):  # which would say this itself
            wrap_texts(
                backend,
                *(
                    special_tokens.get(f"{end}_token") if config.get(f"add_{end}_token") else None
                    for end in ("bos", "eos")
                ),
            )
        return Tokenizer(backend, special_tokens, _chat_templates(find, config))
    except ModelError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exception
        path = find("tokenizer.json") or find("vocab.json") or find("qwen.tiktoken")
        raise ModelError(f"{path} or its tokenizer_config.json is damaged ({error}). Download them again.") from None


def _json(find: FindFile, filename: str) -> dict[str, Any]:
    path = find(filename)
    return read_json_object(path, ModelError) if path else {}


def _content(token: Any) -> str | None:
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _read_backend(find: FindFile, config: dict[str, Any]) -> tokenizers.Tokenizer | None:
    if path := find("tokenizer.json"):
        return tokenizers.Tokenizer.from_str(read_text(path, ModelError))
    if str(config.get("tokenizer_class")).startswith("Qwen") and (merges := find("merges.txt")):
        lines = [line.split() for line in read_text(merges, ModelError).split("\n") if not line.startswith("#version")]
        return _qwen_backend(tokenizers.models.BPE(_json(find, "vocab.json"), [(a, b) for a, b in filter(None, lines)]))
    if path := find("qwen.tiktoken"):
        backend = _qwen_backend(_tiktoken_model(read_text(path, ModelError)))
        backend.add_special_tokens(_TIKTOKEN_SPECIALS)
        config["eos_token"] = config.get("eos_token") or _TIKTOKEN_SPECIALS[0]
        return backend
    return None


def _tiktoken_model(text: str) -> tokenizers.models.BPE:
    """tiktoken joins the neighbours whose union has the lowest rank, so each split of a token is a merge."""
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    entries = (line.split() for line in text.split("\n") if line.strip())
    vocab = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(spelling): int(rank)
        for token, rank in entries
    }
    splits = (
        (token[:cut], token[cut:]) for token in sorted(vocab, key=vocab.__getitem__) for cut in range(1, len(token))
    )
    return tokenizers.models.BPE(vocab, [(a, b) for a, b in splits if a in vocab and b in vocab], ignore_merges=True)


def _qwen_backend(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(QWEN_SPLIT), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any], named: list[str]) -> None:
    """tokenizer_config.json may add tokens to those of tokenizer.json, and call more of them special."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    for _, token in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda entry: int(entry[0])):
        if token["content"] not in present:
            flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            present.add(token["content"])
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    special = [*named, *map(_content, extra.values() if isinstance(extra, dict) else extra)]
    backend.add_special_tokens([token for token in dict.fromkeys(special) if token and token not in present])


def wrap_texts(backend: tokenizers.Tokenizer, bos: str | None, eos: str | None) -> None:
    specials = [(token, backend.token_to_id(token)) for token in {bos, eos} if token]
    pieces = [piece for piece in (bos, "$A", eos) if piece]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=pieces, special_tokens=specials)


def _chat_templates(find: FindFile, config: dict[str, Any]) -> dict[str, str]:
    if path := find("chat_template.jinja"):
        templates = {"default": read_text(path, ModelError)}
        if path := find("additional_chat_templates/tool_use.jinja"):
            templates["tool_use"] = read_text(path, ModelError)
        return templates
    given = config.get("chat_template") or _json(find, "chat_template.json").get("chat_template") or []
    return {"default": given} if isinstance(given, str) else {entry["name"]: entry["template"] for entry in given}
