"""The tokens that end a reply, although a model's files may not say so."""

from collections.abc import Callable

_OF_ANY_FILE = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|EOT|>", "<eos>")
_OF_TURNS = ("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>")
# This ends a turn, but where a turn has several messages and ends with the second, it ends only a message.
_END, _RETURN = "<|end|>", "<|return|>"


def turn_end_tokens(has_token: Callable[[str], bool]) -> list[str]:
    return [token for token in (*_OF_TURNS, *[_END] * (not has_token(_RETURN))) if has_token(token)]


def end_tokens(has_token: Callable[[str], bool]) -> list[str]:
    """For a GGUF file, which names only one."""
    return [*filter(has_token, _OF_ANY_FILE), *turn_end_tokens(has_token)]
