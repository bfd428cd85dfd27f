"""Chooses the kernels for this processor."""

import os
from functools import cache

from headrace.backends.cpu import _native
from headrace.core.checks import Checker
from headrace.core.errors import OptionError
from headrace.core.log import logger

# These have run only under emulation, so each must first show that it gives the portable kernels' bits.
UNPROVEN = frozenset({"amx", "i8mm", "neon"})


def choose_isa() -> str:
    """The fastest instruction set that can be trusted, from the one that HEADRACE_ISA names downwards."""
    supported = _native.supported_isas()
    forced = os.environ.get("HEADRACE_ISA") or supported[0]
    Checker(OptionError, "On this processor and operating system, ").choice("HEADRACE_ISA", forced, supported)
    return next(isa for isa in supported[supported.index(forced) :] if isa not in UNPROVEN or passes_self_check(isa))


@cache
def passes_self_check(isa: str) -> bool:
    own, portable = _native.digest_kernels(isa, False), _native.digest_kernels("portable", False)
    wrong = [line.rpartition(" ")[0] for line, expected in zip(own, portable, strict=True) if line != expected]
    if wrong:
        logger.warning(
            "The %s kernels failed their self-check (%s), so slower ones are used. Results are not affected. "
            "Please report this, with the output of `headrace doctor --json`.",
            isa,
            wrong[0],
        )
    return not wrong
