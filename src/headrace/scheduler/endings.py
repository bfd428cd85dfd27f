"""Finds the likelihood of each of a request's endings, and computes its prompt once.

A trunk reads the prompt and scores the endings' first tokens. It leaves its cache as a beam does. A branch for each
longer ending then goes on from exactly there, so the branches can share one step.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from headrace.core.batch import Readout
from headrace.core.request import Request, Update
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import NOT_FINITE_MESSAGE, TokenSequence

_MAX_BRANCHES = 32  # of one request at a time, since each has a copy of the prompt's ids

Tokens = tuple[int, ...]  # that follow the prompt


class _PathSequence(TokenSequence):
    """The prompt and then `path`. `wanted` has the tokens to score after some of the path's beginnings."""

    def __init__(self, request: Request, path: Tokens, wanted: dict[Tokens, list[int]]) -> None:
        super().__init__(request, len(request.prompt_token_ids))
        self.token_ids += path
        self.max_length = len(self.token_ids)
        self.is_branch = bool(path)
        self.logprobs: dict[Tokens, float] = {}  # each of the last of those tokens, given the others
        self._unread = dict(sorted(wanted.items()))

    @property
    def num_skippable(self) -> int:
        return self.num_prompt_tokens if self.is_branch else self.num_prompt_tokens - 1

    def readouts(self, start: int, end: int, first_row: int) -> list[Readout]:
        return [
            Readout(first_row + position - start, 0, logprob_token_ids=token_ids)
            for before, token_ids in self._unread.items()
            if start <= (position := self.num_prompt_tokens + len(before) - 1) < end
        ]

    def advance(self, num_tokens: int, results: Any) -> Update | None:
        self.num_computed += num_tokens
        update = Update(self.request.id, [], self.num_cached_tokens or 0, self.admitted_at, finish_reason="stop")
        for before, result in zip(list(self._unread), results, strict=False):
            if result.token_id < 0:
                return replace(update, finish_reason="error", error=NOT_FINITE_MESSAGE, is_models_fault=True)
            del self._unread[before]
            self.logprobs |= {(*before, token): logprob for token, logprob, _ in result.listed}
        return update if self.num_computed == len(self.token_ids) else None


class _Tree:
    """One request's progress."""

    def __init__(self, request: Request, caller: int) -> None:
        self.request, self.caller = request, caller
        following: defaultdict[Tokens, dict[int, None]] = defaultdict(dict)
        for ending in request.endings:
            for length, token in enumerate(ending):
                following[ending[:length]][token] = None
        self.trunk = _PathSequence(request, (), {(): list(following.pop(()))})
        self.paths: list[tuple[Tokens, dict[Tokens, list[int]]]] = []  # that have no branch yet
        for path in sorted(following, key=len, reverse=True):
            if path in following:  # and otherwise it begins a longer path, whose branch scores it
                beginnings = [path[:length] for length in range(1, len(path) + 1)]
                self.paths.append((path, {one: list(following.pop(one)) for one in beginnings if one in following}))
        self.trunk.has_branches = bool(self.paths)
        self.unfinished: dict[int, _PathSequence] = {}  # by id, those that the scheduler has

    def likelihoods(self) -> list[float]:
        logprobs = self.trunk.logprobs
        return [
            math.fsum(logprobs[ending[: length + 1]] for length in range(len(ending)))
            for ending in self.request.endings
        ]


class EndingScorer:
    """Stands between the engine and its scheduler, which knows the branches as requests with negative ids."""

    def __init__(self, scheduler: Scheduler, add: Callable[..., None]) -> None:
        """`add` is the scheduler's, or what stands before it."""
        self._scheduler, self._add = scheduler, add
        self._trees: dict[int, _Tree] = {}  # by the request's id, and by that of each unfinished branch
        self._branch_ids = itertools.count(-1, -1)

    def add(self, request: Request, caller: int) -> None:
        tree = _Tree(request, caller)
        self._start(tree, tree.trunk)

    def sequence_ids(self, request_id: int) -> list[int]:
        """Under which the scheduler has any request."""
        return list(tree.unfinished) if (tree := self._trees.get(request_id)) else [request_id]

    def remove(self, request_id: int) -> None:
        """Ends any request, with its branches."""
        for sequence_id in self.sequence_ids(request_id):
            self._scheduler.remove(sequence_id)
            self._trees.pop(sequence_id, None)
        self._trees.pop(request_id, None)

    def join(self, updates: list[Update]) -> list[Update]:
        """Gives a request one update in place of those of its trunk and branches. Others' updates stay as they are."""
        return list(self._joined(updates)) if self._trees else updates

    def _joined(self, updates: Iterable[Update]) -> Iterator[Update]:
        for update in updates:
            if not (tree := self._trees.get(update.request_id)):
                if update.request_id >= 0:  # and otherwise another branch has just ended its request
                    yield update
                continue
            trunk, sequence = tree.trunk, tree.unfinished.pop(update.request_id)
            if sequence is not trunk:
                del self._trees[update.request_id]
                trunk.logprobs |= sequence.logprobs
            while tree.paths and len(tree.unfinished) < _MAX_BRANCHES and not update.error:
                branch = _PathSequence(replace(tree.request, id=next(self._branch_ids)), *tree.paths.pop())
                branch.num_cached_tokens = trunk.num_prompt_tokens  # so that the prompt is not counted again
                self._start(tree, branch)
            if update.error or not tree.unfinished:
                self.remove(tree.request.id)
                yield replace(
                    update,
                    request_id=tree.request.id,
                    num_cached_tokens=trunk.num_cached_tokens or 0,
                    admitted_at=trunk.admitted_at or update.admitted_at,
                    likelihoods=() if update.error else tree.likelihoods(),
                )

    def _start(self, tree: _Tree, sequence: _PathSequence) -> None:
        """A branch goes to the front of its caller's line, while the trunk's cache is still there."""
        sequence.caller = tree.caller
        self._add(sequence, at_front=sequence.is_branch)
        tree.unfinished[sequence.request.id] = sequence
        self._trees[sequence.request.id] = tree
