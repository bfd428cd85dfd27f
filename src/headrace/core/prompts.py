"""The forms of a prompt, under vLLM's names."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

PromptType = str | Mapping[str, Any] | Sequence[int]


class _Salted(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share cached prefixes
    multi_modal_data: Mapping[str, Any]  # by "image", "video" or "audio": one medium, or a list of them
    mm_processor_kwargs: Mapping[str, Any]


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: list[int]
