"""The tokens that a request rules out, apart from its grammar."""

from collections.abc import Sequence

from headrace.core.request import Request


class Bans:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._endings: dict[tuple[int, ...], list[int]] = {}  # of bad words, by the tokens before them
        for *beginning, last in request.bad_words:
            self._endings.setdefault(tuple(beginning), []).append(last)
        self._lengths = sorted(set(map(len, self._endings)))
        self.reach = max(self._lengths, default=0)  # how many of the latest tokens can matter
        self.has_any = bool(request.bad_words or request.min_tokens or request.allowed_mask)

    def token_ids(self, latest: Sequence[int], num_generated: int) -> Sequence[int]:
        """`latest` ends with the output, as far back as `reach`."""
        banned = sorted(self._request.end_ids) if num_generated < self._request.min_tokens else []
        for length in self._lengths:
            if length <= num_generated:
                banned += self._endings.get(tuple(latest[len(latest) - length :]), ())
        return banned

    def narrow(self, mask: bytes) -> bytes:
        """An empty mask allows all."""
        if not (mask and (allowed := self._request.allowed_mask)):
            return mask or self._request.allowed_mask
        return (int.from_bytes(mask, "little") & int.from_bytes(allowed, "little")).to_bytes(len(mask), "little")
