"""The one internal form of an HTTP request, into which every API translates."""

import time
from collections.abc import Sequence

from headrace.frontend.outputs import Generation, OutputProcessor, Progress
from headrace.frontend.reply import new_id
from headrace.server.errors import ApiError


class Job(OutputProcessor):
    def __init__(self, generations: Sequence[Generation]) -> None:
        super().__init__(generations)
        self.created = int(time.time())
        self.request_id = new_id("")  # the HTTP request's takes its place
        self.received_at = self.arrived  # when the HTTP request came, by time.monotonic
        self.load_seconds = 0.0  # that it then waited for its model


def check_progress(progress: Progress) -> Progress:
    """A reply fails as a whole when one of its completions does."""
    generation = progress.generation
    if progress.delta.finish_reason == "abort":  # which no API could tell from a whole reply
        message = "The request was aborted, since the model went to sleep or got new weights. Send it again."
        raise ApiError(503, message, code="engine_sleeping")
    if generation.error:
        raise ApiError(500 if generation.is_models_fault else 400, generation.error, code="generation_failed")
    return progress
