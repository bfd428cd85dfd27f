"""Every error that a user can cause. A message names the offending value and a remedy."""

from collections.abc import Sequence

from headrace.core.outputs import RequestOutput


class HeadraceError(Exception):
    """The base of all the errors below. `code` names the cause, where a program may want to act on it."""

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code


class OptionError(HeadraceError, ValueError):
    """An engine option has a value that cannot be used."""


class ModelError(HeadraceError, ValueError):
    """The model cannot be found, read or run."""


class RequestError(HeadraceError, ValueError):
    """A prompt or a sampling parameter is invalid. Nothing of the call was run."""


class GenerationError(HeadraceError, RuntimeError):
    """A request failed while it ran.

    `outputs` has the whole call's results, in which the failed completions have the finish reason "error".
    """

    def __init__(self, message: str, outputs: Sequence[RequestOutput] = ()) -> None:
        super().__init__(message, code="generation_failed")
        self.outputs = list(outputs)


class RankLostError(GenerationError):
    """A rank of a split model has been killed, stopped or cut off. It has not failed by itself."""


class EngineDeadError(HeadraceError, RuntimeError):
    """The engine's process has ended or has been shut down, so no request can run."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="engine_stopped")
