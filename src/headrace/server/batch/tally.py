"""Counts a batch's finished rows and their tokens, whichever API each reply belongs to."""

from dataclasses import dataclass, field

import msgspec

from headrace.server.protocols.common import Json


@dataclass
class Tally:
    num_results: int = 0  # the rows that are not errors
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    num_reasoning_tokens: int = 0  # which only the Responses API states
    failed: list[int] = field(default_factory=list)  # line numbers, as are those that were cut
    cut: list[int] = field(default_factory=list)

    @property
    def num_rows(self) -> int:
        return self.num_results + len(self.failed)

    def add(self, number: int, row: Json | bytes) -> None:
        parsed = msgspec.json.decode(row) if isinstance(row, bytes) else row
        if parsed["error"]:
            self.failed.append(number)
            return
        self.num_results += 1
        body = parsed["response"]["body"]
        replies = body if isinstance(body, list) else [body]  # /infill lists its completions
        for reply in replies:
            self._add_tokens(reply)
        if any(map(_is_cut, replies)):
            self.cut.append(number)

    def _add_tokens(self, reply: Json) -> None:
        usage = reply.get("usage") or {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        apart = usage.get("cache_read_input_tokens", 0)  # Anthropic's input_tokens leaves these out
        self.num_prompt_tokens += apart + _first(usage | reply, "prompt_tokens", "input_tokens", "tokens_evaluated")
        self.num_cached_tokens += apart + _first(details | reply, "cached_tokens", "tokens_cached")
        self.num_output_tokens += _first(usage | reply, "completion_tokens", "output_tokens", "tokens_predicted")
        self.num_reasoning_tokens += usage.get("output_tokens_details", {}).get("reasoning_tokens", 0)


def _first(counts: Json, *names: str) -> int:
    return next((counts[name] for name in names if name in counts), 0)


def _is_cut(reply: Json) -> bool:
    """A request that only scores its prompt ends by its length too, but has no output to lose."""
    if "choices" in reply:
        has_output = reply["usage"]["completion_tokens"] > 0
        return has_output and any(choice["finish_reason"] == "length" for choice in reply["choices"])
    return (
        reply.get("status") == "incomplete"
        or reply.get("stop_reason") in ("max_tokens", "model_context_window_exceeded")
        or reply.get("stop_type") == "limit"
    )
