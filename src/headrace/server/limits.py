"""Bounds on what clients send, well above real use. docs/limits.md lists them."""

from headrace.core.errors import RequestError

MAX_BODY_BYTES = 16 << 20  # by default; and of a line in a batch file
LARGE_BODY_BYTES = 256 << 10
MAX_LARGE_BODIES = 16  # bodies of the largest size, whose bytes may be held at once
MAX_PAUSE_SECONDS = 60  # within a body

MAX_NESTING = 100
MAX_CONTAINERS = 100_000
MAX_STRINGS = 500_000  # with keys
MAX_VALUES = 2_000_000

MAX_ADAPTERS = 4096
MAX_NAME_CHARACTERS = 256
MAX_PATH_CHARACTERS = 4096
MAX_SALT_CHARACTERS = 1024
MAX_N = 128
MAX_SEQUENCES = 4096  # prompts times n
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_TOOL_BYTES = 1 << 20
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_LOGIT_BIASES = 1 << 16
MAX_DETOKENIZED = 1 << 18  # tokens, or the context if that is longer

# These are over all of a request's sequences, each of which takes a copy to the engine.
MAX_PROMPT_TOKENS = 1 << 22
MAX_COPIED_BYTES = 16 << 20  # of grammar and logit_bias
MAX_LOGPROBS = 1 << 20  # some 500 bytes each until the reply is sent

_MIN_TEXT_BYTES = 2 << 20
_TEXT_BYTES_PER_TOKEN = 16


def text_bytes(max_model_len: int) -> int:
    """Of all that one request has tokenised, which takes a second and 200 MB for each megabyte."""
    return max(_MIN_TEXT_BYTES, _TEXT_BYTES_PER_TOKEN * max_model_len)


def at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"The request has {count} {what}, but the limit is {limit}. Send fewer.")
