"""Counts and times requests, under the names that vLLM's dashboards read."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from headrace.core.metrics import Counter, Gauge, Histogram, Metric, Vector
from headrace.core.request import Request, Update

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
    "external_prefix_cache_queries": ("num_disk_queried_tokens", "Prompt tokens looked for in the cache on disk."),
    "external_prefix_cache_hits": ("num_disk_cached_tokens", "Prompt tokens read from there."),
    "num_preemptions": ("num_preemptions", "Sequences that gave up their blocks."),
    "spec_decode_num_drafts": ("num_drafts", "Runs of draft tokens, one for a sequence and step."),
    "spec_decode_num_draft_tokens": ("num_draft_tokens", "Tokens drafted."),
    "spec_decode_num_accepted_tokens": ("num_accepted_draft_tokens", "Draft tokens accepted."),
}
_GAUGES = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences that wait.",
    "kv_cache_usage_perc": "The share of the cache in use, from 0 to 1.",
    "gpu_cache_usage_perc": "The former name of kv_cache_usage_perc.",
}
_OF_REPLICAS = {  # which only an engine with replicas has
    "replica_up": (Gauge, "is_up", "1 while the replica is serving, and 0 while it is being started again."),
    "replica_restarts": (Counter, "num_restarts", "Times that the replica has been started again."),
    "replica_failovers": (Counter, "num_moved", "Sequences that have gone on elsewhere after the replica's death."),
}
_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos"
DESCRIPTIONS = {
    **_HISTOGRAMS,
    **_GAUGES,
    **{name: description for name, (_, description) in _COUNTERS.items()},
    **{name: description for name, (*_, description) in _OF_REPLICAS.items()},
    _BY_POSITION: "Draft tokens accepted, by their position in the draft.",
    "request_success": "Sequences that have ended.",
}


class _Buckets:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += max(0.0, value)

    def histogram(self, name: str, labels: dict[str, str]) -> Histogram:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = dict(zip(bounds, accumulate(self._counts), strict=True))
        return Histogram(name, labels, buckets["+Inf"], self._sum, buckets)


class _ReplicaMetrics:
    def __init__(self) -> None:
        self.histograms = {name: _Buckets(_TOKENS if name.endswith("tokens") else _SECONDS) for name in _HISTOGRAMS}
        self.histograms["time_per_output_token_seconds"] = self.histograms["inter_token_latency_seconds"]
        self.num_finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self.histograms[name].observe(value)

    def snapshot(self, names: Mapping[str, str], stats: Mapping[str, Any], num_unfinished: int) -> list[Metric]:
        def labels(**others: str) -> dict[str, str]:
            return {**names, **others}

        running, usage = stats["num_running"], stats["kv_cache_tokens_in_use"] / stats["kv_cache_tokens"]
        gauges = zip(_GAUGES, (running, max(0, num_unfinished - running), usage, usage), strict=True)
        return [
            *(Gauge(f"vllm:{name}", labels(), float(value)) for name, value in gauges),
            *(Counter(f"vllm:{name}", labels(), stats[key]) for name, (key, _) in _COUNTERS.items()),
            *(
                Counter("vllm:request_success", labels(finished_reason=reason), count)
                for reason, count in self.num_finished.items()
            ),
            Vector(f"vllm:{_BY_POSITION}", labels(), stats["num_accepted_by_position"]),
            *(buckets.histogram(f"vllm:{name}", labels()) for name, buckets in self.histograms.items()),
            *(
                kind(f"vllm:{name}", labels(), int(stats[key]))
                for name, (kind, key, _) in _OF_REPLICAS.items()
                if key in stats
            ),
        ]


class Metrics:
    def __init__(self) -> None:
        self.by_replica: defaultdict[int, _ReplicaMetrics] = defaultdict(_ReplicaMetrics)

    def snapshot(self, model_name: str, stats: Mapping[str, Any], num_unfinished: int) -> list[Metric]:
        """`stats` are the engine's, which does not know of requests that are still on their way to it.

        Those that have no replica yet count as waiting, at each in turn.
        """
        replicas = stats.get("replicas", [stats])
        counts = [own.get("num_assigned", 0) for own in replicas]
        share, num_more = divmod(max(0, num_unfinished - sum(counts)), len(replicas))
        return [
            metric
            for index, (own, count) in enumerate(zip(replicas, counts, strict=True))
            for metric in self.by_replica[index].snapshot(
                {"model_name": model_name, "engine": str(index)}, own, count + share + (index < num_more)
            )
        ]


class SequenceClock:
    """Times one sequence. It counts for the replica that has made its latest update."""

    def __init__(self, metrics: Metrics, request: Request, arrived: float) -> None:
        self._by_replica = metrics.by_replica
        self._metrics = self._by_replica[0]
        self._num_prompt_tokens = len(request.prompt_token_ids) - request.num_virtual_tokens
        self._arrived = arrived
        self._admitted = self._first = self._latest = 0.0
        self._num_tokens = 0

    def tick(self, update: Update) -> None:
        now, self._metrics = time.monotonic(), self._by_replica[update.replica]
        if self._first:
            self._metrics.histograms["inter_token_latency_seconds"].observe(now - self._latest)
        else:
            self._admitted, self._first = update.admitted_at, now
            self._metrics.histograms["time_to_first_token_seconds"].observe(now - self._arrived)
        self._latest = now
        self._num_tokens += len(update.samples)

    def stop(self, reason: str) -> None:
        self._metrics.num_finished[reason] += 1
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
