"""The notice for a file's settings that Headrace has never heard of. Those known to change a result never get here."""

from collections.abc import Collection

from headrace.core.checks import show
from headrace.core.log import logger

_MAX_SHOWN = 12


def pass_over(keys: Collection[str], origin: object) -> None:
    if keys:
        more = f" and {len(keys) - _MAX_SHOWN} more" if len(keys) > _MAX_SHOWN else ""
        shown = ", ".join(map(show, sorted(keys)[:_MAX_SHOWN]))
        logger.info("Ignoring %s%s in %s: Headrace has no such setting.", shown, more, origin)
