"""Which models fit together, and how the busy ones divide the cores. It is pure functions."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

# Amounts by resource: bytes of MEMORY, a count of MODELS, and under a device's name a share of it.
Claim = Mapping[str, float]
MEMORY, MODELS = "memory", "models"
_WHOLE_DEVICE = 1.0


def fits(claims: Iterable[Claim], capacity: Claim) -> bool:
    """Only the resources of the first claim count."""
    first, *others = claims
    return all(
        amount + sum(other.get(resource, 0) for other in others) <= capacity.get(resource, _WHOLE_DEVICE)
        for resource, amount in first.items()
    )


def choose_leavers(claim: Claim, capacity: Claim, holders: Mapping[T, Claim]) -> list[T]:
    """Those that must go for `claim` to fit. `holders` begins with the one that should stay most."""
    staying, leavers = [claim], []
    for holder, held in holders.items():
        if fits([*staying, held], capacity):
            staying.append(held)
        else:
            leavers.append(holder)
    return leavers


def equal_shares(total: int, wanted: Mapping[T, int]) -> dict[T, int]:
    """What one does not want goes to the others."""
    shares: dict[T, int] = {}
    for index, user in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[user] = min(wanted[user], total // (len(wanted) - index))
        total -= shares[user]
    return shares
