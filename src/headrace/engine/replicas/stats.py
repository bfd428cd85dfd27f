"""The replicas' statistics: each one's across its restarts, and their totals."""

from collections.abc import Callable, Iterator, Mapping
from itertools import zip_longest
from typing import Any

Stats = Mapping[str, Any]

_SETTINGS = ("num_threads", "num_decode_threads", "num_ranks", "num_recurrent_states")
_LEVELS = ("num_running", "num_waiting", "kv_cache_tokens_in_use", "tower_weight_bytes", "swap_bytes")
_SIZES = ("kv_cache_tokens", "weight_bytes")
_ADDED = ("num_restarts", "num_moved", "replicas")


def carried_on(earlier: Stats, latest: Stats) -> dict[str, Any]:
    """The `latest` process's, with the counts of the `earlier` ones added."""
    return {
        name: _total([earlier[name], value]) if name in earlier and _is_counter(name) else value
        for name, value in latest.items()
    }


def at_rest(stats: Stats) -> dict[str, Any]:
    """Of a replica that is down."""
    return {**stats, **dict.fromkeys(_LEVELS, 0)}


class Totals(Mapping[str, Any]):
    """A view, so that reading a setting takes no longer with more replicas. "replicas" has each one's own."""

    def __init__(self, settings: Stats, each: Callable[[], list[dict[str, Any]]]) -> None:
        self._settings, self._each = settings, each
        self._replicas: list[dict[str, Any]] = []

    def __getitem__(self, name: str) -> Any:
        if not (name == "replicas" or name in _LEVELS or name in _SIZES or _is_counter(name)):
            return self._settings[name]
        replicas = self._replicas = self._replicas or self._each()
        return replicas if name == "replicas" else _total([stats[name] for stats in replicas])

    def __iter__(self) -> Iterator[str]:
        return iter([*self._settings, *_ADDED])

    def __len__(self) -> int:
        return len(self._settings) + len(_ADDED)


def _is_counter(name: str) -> bool:
    return name.startswith("num_") and name not in _SETTINGS and name not in _LEVELS


def _total(values: list[Any]) -> Any:
    return list(map(sum, zip_longest(*values, fillvalue=0))) if isinstance(values[0], list) else sum(values)
