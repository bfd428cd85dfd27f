"""The patterns that cut a text into words before byte-level BPE, under the names that GGUF files give them."""

from collections.abc import Sequence

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"


def _plain(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_BEFORE_WORD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased(digits: str, ending: str = "") -> str:
    """A capital letter begins a new word."""
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


QWEN_SPLIT = _plain(r"\p{N}")
TIKTOKEN_SPLIT = _plain(r"\p{N}{1,3}")
TEKKEN_SPLIT = _cased(r"\p{N}")
GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_WORDS = r" ?[^(\s|.,!?…\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek's first models list the letters that have a case, and leave these out.
_CASED_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\uab6f"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)
_PUNCTUATION = r"[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"

_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "jina-v5-nano")
_TEKKEN_NAMES = ("tekken", "pixtral")
_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("qwen2", "deepseek-r1-qwen", "megrez", "stablelm2", "kormo", "f2llmv2", "domyn-edge"): (QWEN_SPLIT,),
    ("qwen35",): (_plain(r"\p{N}", r"\p{L}\p{M}"),),
    (*_LLAMA3_NAMES, "dbrx", "smaug-bpe"): (TIKTOKEN_SPLIT,),
    _TEKKEN_NAMES: (TEKKEN_SPLIT,),
    ("gpt-4o", "llama4", "kanana2"): (_cased(r"\p{N}{1,3}", _CONTRACTIONS + "?"),),
    ("gpt-2", "olmo", "mpt", "phi-2", "roberta-bpe", "granite-docling", "trillion", "mellum", "a.x-4.0"): (GPT2_SPLIT,),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): (r"\p{N}", GPT2_SPLIT),
    ("deepseek-coder",): (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}"),
    ("deepseek-llm",): (r"[\r\n]", rf"\s?{_CASED_LETTERS}+", rf"\s?{_PUNCTUATION}+", r"\s+\z", _ASIAN, r"\p{N}+"),
    ("deepseek-v3",): (
        r"\p{N}{1,3}",
        r"[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
    ),
    ("seed-coder",): (QWEN_SPLIT.replace(r"\p{N}]+[\r\n]*", r"\p{N}\r\n]+"),),
    ("minicpm5",): (r"\p{N}{1,3}", _plain(r"\p{N}+")),
    ("poro-chat",): (_WORDS,),
    ("viking",): (_WORDS, r"\p{N}"),
    ("falcon",): (r"[\p{P}$+<=>^~|`]+", GPT2_SPLIT, "[0-9][0-9][0-9]"),
    ("default",): (r"[\p{P}$+<=>^~|]+", GPT2_SPLIT, r"\p{N}+", "[0-9][0-9][0-9]"),
}
SPLITS = {name: patterns for names, patterns in _NAMES.items() for name in names}
BEGIN_WITH_BOS = frozenset([*_LLAMA3_NAMES, *_TEKKEN_NAMES])  # unless their file says otherwise
TAKE_WHOLE_WORDS = BEGIN_WITH_BOS | {"minicpm5"}  # a word that is a token is not built by merges

# Some tokens of each well-known vocabulary, by id. Llama 3's extends the one that follows it here.
_SIGNATURES = {
    "llama-bpe": {5000: "ĠWeb", 5001: "Des", 128000: "<|begin_of_text|>"},
    "dbrx": {5000: "ĠWeb", 5001: "Des"},
    "qwen2": {5000: "Ġdifficult", 5001: "Ġcoming"},
    "tekken": {3: "[INST]", 5002: "Ġamong"},
    "smollm": {5000: "Ġproperly", 5001: "osen"},
    "gpt-2": {5000: "Ġentirely", 5001: "Ġpurchase"},
    "olmo": {5001: "Ġregarding", 5002: "ĠCalifornia"},
    "starcoder": {5000: "download", 5001: "hi"},
    "refact": {5000: "video", 5002: "virtual"},
    "deepseek-coder": {5000: "eks", 5001: "Ġdistance"},
    "deepseek-llm": {5001: "Ġemail", 5002: "*" * 16},
    "command-r": {5000: "agement", 5001: "US"},
    "falcon": {5000: "Please", 5001: "Ġpool"},
}


def recognised_split(tokens: Sequence[str]) -> str | None:
    """The name of the patterns that this vocabulary was trained with, if it is a well-known one."""
    for name, signature in _SIGNATURES.items():
        if all(at < len(tokens) and tokens[at] == token for at, token in signature.items()):
            return name
    return None
