"""The engine's metrics in Prometheus' text format."""

from collections.abc import Iterable, Sequence
from typing import Any

import prometheus_client
from prometheus_client import core

from headrace.core.metrics import Counter, Gauge, Histogram, Metric, Vector
from headrace.frontend.metrics import DESCRIPTIONS

_FAMILIES: dict[type[Metric], Any] = {
    Counter: core.CounterMetricFamily,
    Gauge: core.GaugeMetricFamily,
    Histogram: core.HistogramMetricFamily,
}


class _Snapshot(prometheus_client.registry.Collector):
    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[core.Metric]:
        families: dict[str, Any] = {}
        for metric in (one for given in self._metrics for one in _without_vectors(given)):
            if metric.name not in families:
                description = DESCRIPTIONS[metric.name.removeprefix("vllm:")]
                families[metric.name] = _FAMILIES[type(metric)](metric.name, description, labels=list(metric.labels))
            family, labels = families[metric.name], list(metric.labels.values())
            if isinstance(metric, Histogram):
                family.add_metric(labels, list(metric.buckets.items()), metric.sum)
            elif isinstance(metric, Counter | Gauge):
                family.add_metric(labels, metric.value)
        return families.values()


def _without_vectors(metric: Metric) -> list[Metric]:
    if not isinstance(metric, Vector):
        return [metric]
    return [
        Counter(metric.name, metric.labels | {"position": str(at)}, value) for at, value in enumerate(metric.values)
    ]


def render(metrics: Sequence[Metric]) -> bytes:
    return prometheus_client.generate_latest(_Snapshot(metrics))
