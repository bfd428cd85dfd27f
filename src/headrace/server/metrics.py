"""Prometheus metrics, under the names that vLLM's dashboards read."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from headrace.core.request import Request, Update
from headrace.server.engine_client import EngineClient

_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between two tokens of a sequence.",
    "time_per_output_token_seconds": "The former name of inter_token_latency_seconds.",
    "request_time_per_output_token_seconds": "A sequence's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the end.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in an output.",
    "request_max_num_generation_tokens": "Tokens in an output, as vLLM's dashboard asks for them.",
}
_COUNTERS = {
    "prompt_tokens": ("num_prompt_tokens", "Prompt tokens admitted."),
    "generation_tokens": ("num_generated_tokens", "Tokens generated."),
    "prefix_cache_queries": ("num_prompt_tokens", "Prompt tokens looked for in the prefix cache."),
    "prefix_cache_hits": ("num_cached_tokens", "Prompt tokens found there."),
    "num_preemptions": ("num_preemptions", "Sequences that gave up their blocks."),
    "spec_decode_num_drafts": ("num_drafts", "Runs of draft tokens, one for a sequence and step."),
    "spec_decode_num_draft_tokens": ("num_draft_tokens", "Tokens drafted."),
    "spec_decode_num_accepted_tokens": ("num_accepted_draft_tokens", "Draft tokens accepted."),
}
_LABELS = ("model_name", "engine")


class Metrics(prometheus_client.registry.Collector):
    def __init__(self, model_name: str, engine: EngineClient) -> None:
        self._labels = (model_name, "0")
        self._engine = engine
        self._registry = prometheus_client.CollectorRegistry()
        self._registry.register(self)
        self._histograms = {
            name: prometheus_client.Histogram(
                f"vllm:{name}",
                text,
                _LABELS,
                buckets=_TOKENS if name.endswith("tokens") else _SECONDS,
                registry=self._registry,
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        finished = prometheus_client.Counter(
            "vllm:request_success", "Sequences that have ended.", (*_LABELS, "finished_reason"), registry=self._registry
        )
        self.finished = {
            reason: finished.labels(*self._labels, reason) for reason in ("stop", "length", "abort", "error")
        }

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(max(0.0, value))

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        usage = stats["kv_cache_tokens_in_use"] / stats["kv_cache_tokens"]
        running = stats["num_running"]
        waiting = max(0, self._engine.num_sequences - running)
        families: Sequence[tuple[Any, str, str, float]] = [
            (GaugeMetricFamily, "num_requests_running", "Sequences in the batch.", running),
            (GaugeMetricFamily, "num_requests_waiting", "Sequences that wait.", waiting),
            (GaugeMetricFamily, "kv_cache_usage_perc", "The share of the cache in use, from 0 to 1.", usage),
            (GaugeMetricFamily, "gpu_cache_usage_perc", "The former name of kv_cache_usage_perc.", usage),
            *((CounterMetricFamily, name, text, stats[key]) for name, (key, text) in _COUNTERS.items()),
        ]
        for kind, name, text, value in families:
            family = kind(f"vllm:{name}", text, labels=_LABELS)
            family.add_metric(self._labels, value)
            yield family


class SequenceClock:
    """Times one sequence."""

    def __init__(self, metrics: Metrics, request: Request, arrived: float) -> None:
        self._metrics = metrics
        self._num_prompt_tokens = len(request.prompt_token_ids) - request.num_virtual_tokens
        self._arrived = arrived
        self._admitted = self._first = self._latest = 0.0
        self._num_tokens = 0

    def tick(self, update: Update) -> None:
        now = time.monotonic()
        if self._first:
            gap = now - self._latest
            self._metrics.observe(inter_token_latency_seconds=gap, time_per_output_token_seconds=gap)
        else:
            self._admitted, self._first = update.admitted_at, now
            self._metrics.observe(time_to_first_token_seconds=now - self._arrived)
        self._latest = now
        self._num_tokens += len(update.samples)

    def stop(self, reason: str) -> None:
        self._metrics.finished[reason].inc()
        if reason in ("abort", "error"):
            return
        decode = self._latest - self._first
        self._metrics.observe(
            e2e_request_latency_seconds=self._latest - self._arrived,
            request_queue_time_seconds=self._admitted - self._arrived,
            request_prefill_time_seconds=self._first - self._admitted,
            request_decode_time_seconds=decode,
            request_inference_time_seconds=self._latest - self._admitted,
            request_time_per_output_token_seconds=decode / max(1, self._num_tokens - 1),
            request_prompt_tokens=self._num_prompt_tokens,
            request_generation_tokens=self._num_tokens,
            request_max_num_generation_tokens=self._num_tokens,
        )
