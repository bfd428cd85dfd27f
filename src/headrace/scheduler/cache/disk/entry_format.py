"""How a back end's planes lie in an entry: each op's whole heads or channels, one op after another."""

import math
from itertools import accumulate, pairwise

import numpy as np

from headrace.core.cache_groups import Planes
from headrace.scheduler.cache.disk.folder import Bytes

# The most that is copied out of the back end or into it between two steps, unless one entry is larger or the step has
# computed more. It takes about 20 ms where the memory has yet to be committed.
PIECE_BYTES = 32 << 20


class EntryFormat:
    def __init__(self, example: Planes) -> None:
        """`example` may be of no entries."""
        self._shapes = [plane.shape[1:] for plane in example]
        self._types = [plane.dtype for plane in example]
        self._bounds = list(accumulate((math.prod(one.shape[1:]) * one.itemsize for one in example), initial=0))
        self.num_bytes = self._bounds[-1]
        self.num_in_piece = max(1, PIECE_BYTES // max(1, self.num_bytes))

    def pack(self, planes: Planes, index: int) -> Bytes:
        """One entry of those that the planes have."""
        return np.concatenate([np.empty(0, np.uint8), *(plane[index].ravel().view(np.uint8) for plane in planes)])

    def unpack(self, entries: Bytes) -> Planes:
        """Views of `entries`, which has a row for each."""
        return [
            entries[:, first:end].view(dtype).reshape(len(entries), *shape)
            for (first, end), dtype, shape in zip(pairwise(self._bounds), self._types, self._shapes, strict=True)
        ]
