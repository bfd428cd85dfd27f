"""Whether a model has room for one more request, and the batches that make way for it."""

import contextlib
from collections import Counter

from headrace.server.batch.background import Background
from headrace.server.errors import overloaded
from headrace.server.served_model import ServedModel

_NUM_WAITING = 512


class Admission:
    """Each model has a queue of its own, so a flood for one shuts no other out."""

    def __init__(self, max_sequences: int | None, background: Background | None) -> None:
        self._max_sequences = max_sequences
        self._background = background

    def check(self, served: ServedModel, num_sequences: int) -> None:
        """No other request counts for more sequences than this one has, so a large one shuts out no small one."""
        llm, most = served.llm, self._max_sequences
        if most is None:
            most = served.inputs.model.options.total_num_seqs + _NUM_WAITING
        llm.client.check_health()
        sizes = self.interactive_sizes(served) if llm.num_sequences >= most else []
        if sum(min(size, num_sequences) for size in sizes) >= most:
            raise overloaded(f"{llm.num_sequences} sequences are running or waiting.")

    def interactive_sizes(self, served: ServedModel) -> list[int]:
        """The unfinished sequences of each request. The rows of batches make way, so they are no load."""
        rows = Counter(self._background.submission_sizes(served.llm) if self._background else ())
        return list((Counter(served.llm.submission_sizes()) - rows).elements())

    def interactive(self) -> contextlib.AbstractContextManager[None]:
        """For the time that a request runs."""
        return self._background.making_way() if self._background else contextlib.nullcontext()
