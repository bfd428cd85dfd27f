"""How requests may spell a model's name."""

from collections.abc import Collection, Sequence

from headrace.core.checks import show
from headrace.server.errors import ApiError

_MAX_LISTED = 50


def match_name(asked: str, names: Collection[str]) -> str | None:
    """Ollama's clients add or drop the tag `latest`, and its names ignore case. An exact spelling goes first."""
    if asked in names:
        return asked
    for simplify in (_without_latest, folded_name):
        wanted = simplify(asked)
        if len(found := {name for name in names if simplify(name) == wanted}) == 1:
            return found.pop()
    return None


def folded_name(name: str) -> str:
    return _without_latest(name.casefold())


def _without_latest(name: str) -> str:
    return name.removesuffix(":latest")


def listed(names: Sequence[str]) -> str:
    others = f", and {len(names) - _MAX_LISTED} more in /v1/models" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, names[:_MAX_LISTED])) + others


def unknown_model(asked: str, names: Sequence[str], remedy: str = "") -> ApiError:
    known = f"Use {'one of ' * (len(names) > 1)}{listed(names)}." if names else "This server has no models."
    message = f"The model {show(asked)} is not served here. {known} {remedy}".rstrip()
    return ApiError(404, message, param="model", code="model_not_found")
