"""Bounds on what clients send, well above real use. docs/limits.md lists them."""

import msgspec

from headrace.core.errors import RequestError

MAX_BODY_BYTES = 64 << 20  # by default, which fits a phone's largest photo in base64; and of a line in a batch file
LARGE_BODY_BYTES = 256 << 10
MAX_LARGE_BODIES = 8  # bodies of the largest size, whose bytes may be held at once
MAX_MEDIA_REQUESTS = 8  # whose media are fetched at once
MAX_PAUSE_SECONDS = 60  # in sending a body, or in reading a reply

MAX_CONNECTIONS = 8192  # or what the limit on descriptors allows
MAX_HEADER_SECONDS = 15
KEEP_ALIVE_SECONDS = 75  # above the clients' own, or they would reuse a connection just as it closes
MAX_UNSENT_BYTES = 256 << 20  # over all connections

MAX_LARGE_UPLOADS = 4  # files of the largest size, whose bytes may be on their way at once
MAX_LONG_SOUNDS = 4  # of the greatest length, whose samples may be held at once for transcriptions
MAX_BATCH_REQUESTS = 100_000
MAX_FILES, MAX_UNFINISHED_BATCHES, MAX_ENDED_BATCHES = 10_000, 1000, 10_000  # of one key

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
MAX_DETOKENIZED = 1 << 18  # tokens, or the context if that is longer

# These are over all of a request's sequences, each of which takes a copy to the engine.
MAX_PROMPT_TOKENS = 1 << 22
MAX_COPIED_BYTES = 16 << 20  # of the grammar, and of the mask that allowed_token_ids becomes
MAX_LISTED_TOKENS, LISTED_TOKENS = 1 << 18, "entries in logit_bias and allowed_token_ids, and characters of bad_words"
MAX_LOGPROBS = 1 << 20  # some 500 bytes each until the reply is sent

# Tokenising a megabyte can take a second and 250 MB. A long context raises these to so much for each of its tokens.
MAX_TEXT_BYTES, MAX_PROMPT_BYTES, BYTES_PER_CONTEXT_TOKEN = 2 << 20, 512 << 10, 16
# Ollama has no limits on /api/embed, so its clients send a whole corpus in one request.
MAX_CORPUS_TEXTS, MAX_CORPUS_BYTES, MAX_CORPUS_NUMBERS = 1 << 15, 16 << 20, 1 << 24


def at_most(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(f"The request has {count} {what}, but the limit is {limit}. Send fewer.")


def check_tool_bytes(tools: object) -> None:
    at_most("bytes of tools", len(msgspec.json.encode(tools)), MAX_TOOL_BYTES)
