"""The names under which each API key's prefixes are cached."""

import hashlib
import os
from collections.abc import Sequence


def tenant_names(keys: Sequence[str], *, is_stored: bool) -> list[str]:
    """By the index of the key. A server without keys has one tenant, the same as `LLM`'s.

    Where prefixes are stored, a name must follow its key through restarts and reordering. It is a slow hash, since
    whoever has the files and knows one prompt could otherwise try guesses at the key quickly.
    """
    if not keys:
        return [""]
    if not is_stored:
        return [str(index) for index in range(len(keys))]
    return [
        hashlib.scrypt(os.fsencode(key.strip()), salt=b"headrace prefix cache", n=1 << 14, r=8, p=1, dklen=32).hex()
        for key in keys
    ]
