"""The names under which the prefix cache keeps what has been computed."""

import hashlib
from array import array

from headrace.core.batch import Chunk


def salt_hash(salt: str) -> bytes:
    """What a sequence's first block has for a parent. It cannot equal a block's hash, which is longer."""
    return hashlib.blake2b(salt.encode(), digest_size=23).digest()


def chain_hash(parent: bytes, block: Chunk) -> bytes:
    """Names a block by its inputs and all before them. A collision would mix two users' text."""
    lengths = len(parent), len(block.token_ids), len(block.coordinates)
    numbers = array("I", [*lengths, *block.token_ids, *block.coordinates])
    return hashlib.blake2b(numbers.tobytes() + parent + block.embeddings, digest_size=24).digest()
