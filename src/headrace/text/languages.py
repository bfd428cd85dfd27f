"""The languages that speech models know, by their codes and their English names."""

import re
from collections.abc import Collection

from headrace.core.checks import Checker
from headrace.core.errors import RequestError

_LISTED = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian, bn bengali,
bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek, en english,
es spanish, et estonian, eu basque, fa persian, fi finnish, fil filipino, fo faroese, fr french, gl galician,
gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian,
id indonesian, is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada,
ko korean, la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori,
mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali, nl dutch,
nn nynorsk, no norwegian, oc occitan, pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian, ru russian,
sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona, so somali, sq albanian, sr serbian,
su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, tk turkmen, tl tagalog, tr turkish,
tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese
"""
NAMES = {code: name for code, _, name in (entry.strip().partition(" ") for entry in _LISTED.split(","))}
_CODES = {name: code for code, name in NAMES.items()}
_OTHER_CODES = {"jv": "jw", "nb": "no", "iw": "he", "he": "iw", "fil": "tl", "tl": "fil", "mandarin": "zh"}


def language_code(given: str, known: Collection[str]) -> str:
    """The one of `known` that a code, a name or a tag such as pt-BR means."""
    word = re.split("[-_]", given.strip().lower())[0]
    code = _CODES.get(word, word)
    code = code if code in known else _OTHER_CODES.get(code, code)
    if code not in known:
        Checker(RequestError).refuse("language", given, f"left out, or one of this model's: {', '.join(sorted(known))}")
    return code
