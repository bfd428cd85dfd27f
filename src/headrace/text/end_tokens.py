"""The tokens that end a reply, although a model's files may not say so."""

from collections.abc import Callable

from headrace.text.dialects.harmony import END, RETURN

_OF_ANY_FILE = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|EOT|>", "<eos>")
_OF_TURNS = ("<end_of_turn>", "<turn|>", "<|tool_response>", RETURN, "<|call|>")


def turn_end_tokens(has_token: Callable[[str], bool]) -> list[str]:
    """`END` ends a turn, but in Harmony only one of its messages."""
    return list(filter(has_token, _OF_TURNS if has_token(RETURN) else (*_OF_TURNS, END)))


def end_tokens(has_token: Callable[[str], bool]) -> list[str]:
    """For a GGUF file, which names only one."""
    return [*filter(has_token, _OF_ANY_FILE), *turn_end_tokens(has_token)]
