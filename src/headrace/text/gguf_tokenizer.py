"""Builds a tokenizer from a GGUF file's metadata. It splits text as llama.cpp does: without normalising it."""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from headrace.core.checks import Checker
from headrace.core.collector import collector_paused
from headrace.core.errors import ModelError
from headrace.text.tokenizer import Tokenizer, library_errors
from headrace.text.tokenizer_files import splits_of, wrap_texts

_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5  # types of token
_ADDED = {_UNKNOWN, _CONTROL, _USER_DEFINED}
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_SPLITS = {
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2"), (QWEN_SPLIT,)),
    "qwen35": (QWEN_SPLIT.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}"),),
    **dict.fromkeys((*_LLAMA3_NAMES, "dbrx", "smaug-bpe"), (QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),)),
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "phi-2"), (_GPT2_SPLIT,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2_SPLIT)),
    "default": (r"[\p{P}$+<=>^~|]+", _GPT2_SPLIT, r"\p{N}+", "[0-9][0-9][0-9]"),
}
# A file names one end token, and these end a reply too.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_SPECIAL_NAMES = {"bos": "bos_token", "eos": "eos_token", "padding": "pad_token", "unknown": "unk_token"}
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
    prefix = "tokenizer.ggml."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    if settings.get("model", "none") in ("none", "no_vocab"):
        return None
    check = Checker(ModelError, f"Name another tokenizer with the tokenizer option: in {origin}, {prefix}")
    is_byte_level = check.choice("model", settings["model"], ("gpt2", "llama")) == "gpt2"
    split = check.choice("pre", settings.get("pre", "default"), _SPLITS) if is_byte_level else ""
    templates = {
        name: Checker(ModelError, f"In {origin}, ").text(key, metadata[key])
        for name, key in (("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use"))
        if key in metadata
    }
    _check_types(check, settings)
    tokens = settings["tokens"]
    types = settings.get("token_type") or [1] * len(tokens)
    num_used = 1 + next((index for index in reversed(range(len(tokens))) if types[index] != _UNUSED), 0)
    vocab = dict(zip(tokens, range(num_used), strict=False))
    with library_errors(lambda why: ModelError(f"The tokenizer in {origin} is damaged ({why}). Download it again.")):
        if is_byte_level:
            backend = _byte_level(check, vocab, settings.get("merges", []), split)
        else:
            backend = _sentencepiece(check, vocab, settings, origin)
        backend.add_tokens(
            [
                tokenizers.AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
                for token, kind in compress(zip(tokens, types, strict=True), map(_ADDED.__contains__, types))
            ]
        )
        ids = ({} if is_byte_level else {"bos_token_id": 1, "eos_token_id": 2}) | settings
        named = {
            new: tokens[at]
            for old, new in _SPECIAL_NAMES.items()
            if 0 <= (at := ids.get(f"{old}_token_id", -1)) < num_used
        }
        adds_bos = settings.get("add_bos_token", not is_byte_level or split in _LLAMA3_NAMES)
        wrap_texts(
            backend,
            named.get("bos_token") if adds_bos else None,
            named.get("eos_token") if settings.get("add_eos_token") else None,
        )
        infill_ids = {
            part: at
            for key, part in _INFILL_PARTS.items()
            if type(at := settings.get(f"{key}_token_id")) is int and 0 <= at < num_used
        }
        return Tokenizer(backend, named, templates, infill_ids=infill_ids)


def _check_types(check: Checker, settings: Mapping[str, Any]) -> None:
    """A GGUF array's items are all of one type."""
    if not settings.get("tokens"):
        check.refuse("tokens", settings.get("tokens"), "an array of strings")
    for key, kinds in (("tokens", (str,)), ("merges", (str,)), ("token_type", (int,)), ("scores", (int, float))):
        values = settings.get(key, [])
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            check.refuse(key, values, f"an array of {'strings' if str in kinds else 'numbers'}")
        if key != "merges" and len(values) not in (0, len(settings["tokens"])):
            check.refuse(f"{key}'s length", len(values), f"that of the tokens, {len(settings['tokens'])}")
    for key in settings.keys() & {f"{name}_token_id" for name in _SPECIAL_NAMES}:
        check.integer(key, settings[key], -1)
    for key in settings.keys() & {"add_bos_token", "add_eos_token", "add_space_prefix"}:
        check.flag(key, settings[key])


def gguf_end_ids(metadata: Mapping[str, Any], tokenizer: Tokenizer | None) -> list[Any]:
    named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    spelled = [] if tokenizer is None else tokenizer.convert_tokens_to_ids(_END_TOKENS)
    return [token for token in (*named, *spelled) if token is not None]


def _byte_level(check: Checker, vocab: dict[str, int], merges: list[str], split: str) -> tokenizers.Tokenizer:
    joined = " ".join(merges)
    if merges and joined.count(" ") != 2 * len(merges) - 1:
        check.refuse("merges", next(merge for merge in merges if merge.count(" ") != 1), "two tokens each")
    halves = iter(joined.split(" ") if merges else ())
    with collector_paused():
        pairs = list(zip(halves, halves, strict=True))
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, pairs, ignore_merges=split in _LLAMA3_NAMES))
        del pairs
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    check: Checker, vocab: dict[str, int], settings: Mapping[str, Any], origin: str
) -> tokenizers.Tokenizer:
    """It joins the neighbours whose union scores best. Among equals the leftmost wins, so the longer left part."""
    scores = settings.get("scores") or [0] * len(settings["tokens"])
    merges = sorted(splits_of(vocab, origin), key=lambda pair: (-scores[vocab["".join(pair)]], -len(pair[0]), pair))
    unknown = check.integer("unknown_token_id", settings.get("unknown_token_id", 0), 0, len(scores) - 1)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocab, merges, unk_token=settings["tokens"][unknown], byte_fallback=True)
    )
    prefixed = settings.get("add_space_prefix", True)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()] + [decoders.Strip(" ", 1, 0)] * prefixed
    )
    return backend
