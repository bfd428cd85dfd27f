"""A model's counters over all its loads. Otherwise what a model counted just before it left would never be scraped."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from headrace.core.metrics import Counter, Gauge, Histogram, Metric, Vector


def added(earlier: Sequence[Metric], latest: Iterable[Metric]) -> list[Metric]:
    """Gauges are those of `latest`, and otherwise zero."""
    totals = {_key(one): replace(one, value=0.0) if isinstance(one, Gauge) else one for one in earlier}
    for metric in latest:
        totals[_key(metric)] = _sum(totals.get(_key(metric)), metric)
    return list(totals.values())


def _key(metric: Metric) -> tuple[object, ...]:
    return metric.name, *metric.labels.items()


def _sum(old: Metric | None, new: Metric) -> Metric:
    if isinstance(old, Counter) and isinstance(new, Counter):
        return replace(new, value=old.value + new.value)
    if isinstance(old, Vector) and isinstance(new, Vector):
        return replace(new, values=list(map(sum, zip_longest(old.values, new.values, fillvalue=0))))
    if isinstance(old, Histogram) and isinstance(new, Histogram):
        buckets = {bound: count + old.buckets[bound] for bound, count in new.buckets.items()}
        return replace(new, count=old.count + new.count, sum=old.sum + new.sum, buckets=buckets)
    return new
