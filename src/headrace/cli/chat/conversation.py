"""A chat's messages, and which of them still fit the context."""

import bisect
from dataclasses import dataclass, field

from headrace.cli.chat.client import ChatClient, Message, Size
from headrace.core.errors import HeadraceError

_USUAL_REPLY_TOKENS = 4096


@dataclass
class Conversation:
    system: str | None
    turns: list[tuple[Message, Message]] = field(default_factory=list)  # each has a question and its reply

    def messages(self, question: Message, num_dropped: int) -> list[Message]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, *(message for turn in self.turns[num_dropped:] for message in turn), question]

    def num_to_drop(self, question: Message, client: ChatClient, max_tokens: int | None) -> int:
        """Of the oldest turns, to leave room for the reply.

        The rest must then be read anew. So more go than need to, and the next turns find their prefix in the cache.
        """

        def room(size: Size) -> int:
            return size.context_length - min(max_tokens or _USUAL_REPLY_TOKENS, size.context_length // 4)

        def fits(num_dropped: int, share: float) -> bool:
            try:
                size = client.measure(self.messages(question, num_dropped))
            except HeadraceError as error:
                if not is_overflow(error):
                    raise
                return False
            return size is None or size.num_tokens <= share * room(size)

        if not self.turns or fits(0, 1):
            return 0
        last = len(self.turns) - 1  # which the question is likeliest to be about
        count = bisect.bisect_left(range(last), True, key=lambda count: fits(count, 0.75))
        return count if count < last or fits(last, 1) else last + 1


def is_overflow(error: HeadraceError) -> bool:
    """Its request may also have had too many bytes."""
    return error.code in ("context_length_exceeded", "request_too_large")
