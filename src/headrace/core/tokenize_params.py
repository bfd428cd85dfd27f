"""How one prompt is tokenised, and cut if the caller allows that."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from headrace.core.checks import Checker, Range, show
from headrace.core.errors import RequestError

TRUNCATION_RANGE = Range(int, -1)  # without 0

_check = Checker(RequestError)


@dataclass(frozen=True, kw_only=True)
class TokenizeParams:
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # the most tokens to keep; -1 is as many as the context has room for
    truncation_side: str | None = None  # the side that is dropped: by default left to generate, and right to pool
    max_tokens: int | None = 0  # of the output, which -1 leaves room for

    def __post_init__(self) -> None:
        _check.flag("add_special_tokens", self.add_special_tokens)
        check_truncation(self.truncate_prompt_tokens)
        if self.truncation_side is not None:
            _check.choice("truncation_side", self.truncation_side, ("left", "right"))

    @classmethod
    def of(cls, keywords: object, truncate_prompt_tokens: int | None, max_tokens: int | None = 0) -> "TokenizeParams":
        """From vLLM's `tokenization_kwargs`, which overrule the limit that a request's parameters have."""
        if not isinstance(keywords, Mapping | None):
            _check.refuse("tokenization_kwargs", keywords, "a mapping")
        given = {name: value for name, value in (keywords or {}).items() if value is not None}
        max_length = given.pop("max_length", -1)  # these two are transformers' spelling
        if given.pop("truncation", False) not in (False, "do_not_truncate"):
            truncate_prompt_tokens = max_length
        known = [field.name for field in fields(cls) if field.name != "max_tokens"]
        for name in given.keys() - known:
            raise RequestError(
                f"tokenization_kwargs cannot have {show(name)}. It takes {', '.join(known)}, truncation and max_length."
            )
        return cls(**{"truncate_prompt_tokens": truncate_prompt_tokens, **given, "max_tokens": max_tokens})

    def num_kept(self, context_length: int) -> int | None:
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        is_bounded = self.max_tokens is not None and self.max_tokens < context_length
        return max(1, context_length - (self.max_tokens or 0 if is_bounded else 1))


def check_truncation(count: object, check: Checker = _check) -> None:
    if count is not None and check.within("truncate_prompt_tokens", count, TRUNCATION_RANGE) == 0:
        check.refuse("truncate_prompt_tokens", count, "at least 1, or -1 for as many as fit")
