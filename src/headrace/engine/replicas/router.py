"""Chooses each request's replica: the one that holds its prefix, within a bound on imbalance.

It only guesses at the replicas' caches, from what it has sent them. A wrong guess costs time, and changes no result.
A set of replicas is an integer with a bit for each, so that no choice takes longer with more of them.
"""

from collections.abc import Iterator

from headrace.core.batch import BLOCK_TOKENS
from headrace.core.request import Request

MIN_IMBALANCE = 8  # a replica may have so many more sequences than the idlest one, and a quarter of that one's besides
_TOKENS_OF_A_PLACE = 8  # the prefill that must be saved to be worth running beside one more sequence
_NUM_STRIDED = 8  # the tokens that name a prefix, beside its last block
_MAX_PREFIXES = 1 << 17  # in each of two generations


class Router:
    """A prompt of 44 blocks is remembered at 1, 2, 4, ... 32, 40 and 44 blocks, which a binary search can find."""

    def __init__(self, num_replicas: int) -> None:
        self.loads = [0] * num_replicas  # unfinished sequences
        self._open = 0
        self._by_load: dict[int, int] = {}  # the open replicas. No set is empty
        self._holders: dict[int, int] = {}  # by the name of a prefix
        self._older_holders: dict[int, int] = {}
        self._crowding: dict[int, int] = {}  # likewise: the imbalance that has been borne for its sake
        self._latest = -1

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def set_open(self, replica: int, is_open: bool) -> None:
        """Whether it may be chosen."""
        if is_open != bool(self._open >> replica & 1):
            self._open ^= 1 << replica
            self._toggle(replica)

    def count(self, replica: int, change: int) -> None:
        """Of its unfinished sequences."""
        is_open = self._open >> replica & 1
        if is_open:
            self._toggle(replica)
        self.loads[replica] += change
        if is_open:
            self._toggle(replica)

    def forget(self, replica: int | None = None) -> None:
        """Its cache has been lost, or every replica's."""
        others = 0 if replica is None else ~(1 << replica)
        self._holders, self._older_holders = (
            {name: left for name, holders in table.items() if (left := holders & others)}
            for table in (self._holders, self._older_holders)
        )

    def idlest(self) -> int:
        return self._next_of(self._by_load[min(self._by_load)])

    def route(self, request: Request, *, by_prefix: bool = True) -> int:
        """Some replica must be open. The request is not counted yet."""
        if not by_prefix:
            return self.idlest()
        names = _Names(request)
        replica = self._next_of(self._best(self._matches(names)))
        if len(self._holders) >= _MAX_PREFIXES:
            self._holders, self._older_holders, self._crowding = {}, self._holders, {}
        for num_blocks in _remembered(names.num_blocks):
            name = names[num_blocks]
            self._holders[name] = self._holders_of(name) | 1 << replica
        return replica

    def _matches(self, names: "_Names") -> list[tuple[int, int, int]]:
        """The length in blocks, the name and the open holders of each known prefix, the shortest first."""
        matches, length, step = [], 0, 1
        while step <= names.num_blocks and (holders := self._holders_of(names[step]) & self._open):
            matches.append((step, names[step], holders))
            length, step = step, 2 * step
        step = length
        while step := step // 2:
            if length + step <= names.num_blocks and (holders := self._holders_of(names[length + step]) & self._open):
                length += step
                matches.append((length, names[length], holders))
        return matches

    def _best(self, matches: list[tuple[int, int, int]]) -> int:
        """A prefix that keeps crowding its holders is given to an idler replica too, once that has cost as much."""
        least = min(self._by_load)
        idlest, idle_length = self._by_load[least], 0
        for length, _, holders in reversed(matches):
            if holders & idlest:
                idlest, idle_length = holders & idlest, length
                break
        most = least + MIN_IMBALANCE + least // 4
        loads = sorted(load for load in self._by_load if load < most)
        for length, name, holders in reversed(matches):
            if length <= idle_length:
                break
            if (load := next((load for load in loads if self._by_load[load] & holders), None)) is None:
                continue
            crowding = self._crowding.pop(name, 0) + load - least
            if crowding * _TOKENS_OF_A_PLACE > (length - idle_length) * BLOCK_TOKENS:
                break
            self._crowding[name] = crowding
            return self._by_load[load] & holders
        return idlest

    def _holders_of(self, name: int) -> int:
        return self._holders.get(name) or self._older_holders.get(name, 0)

    def _next_of(self, replicas: int) -> int:
        """Equals take turns."""
        first = self._latest + 1
        replicas = replicas >> first << first or replicas
        self._latest = (replicas & -replicas).bit_length() - 1
        return self._latest

    def _toggle(self, replica: int) -> None:
        load = self.loads[replica]
        if replicas := self._by_load.pop(load, 0) ^ 1 << replica:
            self._by_load[load] = replicas


class _Names(dict[int, int]):
    """Of one prompt's prefixes, by their length in blocks. Each reads only some tokens, however long it is."""

    def __init__(self, request: Request) -> None:
        self._token_ids, self._media = request.prompt_token_ids, request.media
        self._salt = hash((request.cache_salt, request.embeddings[:256]))
        self.num_blocks = (request.num_lasting_tokens or len(self._token_ids)) // BLOCK_TOKENS

    def __missing__(self, num_blocks: int) -> int:
        token_ids, end = self._token_ids, num_blocks * BLOCK_TOKENS
        name = hash((self._salt, end, *token_ids[: end : end // _NUM_STRIDED], *token_ids[end - BLOCK_TOKENS : end]))
        if self._media:
            name = hash((name, *(item.digest for item in self._media if item.start < end)))
        self[num_blocks] = name
        return name


def _remembered(num_blocks: int) -> Iterator[int]:
    while num_blocks:
        yield num_blocks
        num_blocks = num_blocks & (num_blocks - 1) or num_blocks // 2
