"""`headrace bench --url`: a load on any OpenAI-compatible server."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.cli.openai_server import OpenAiServer
from headrace.core.errors import HeadraceError
from headrace.core.progress import progress_bar

# One token each in every common vocabulary.
_WORDS = "the of and to in is that it for on with as at by from water wheel river mill stone time day".split()  # noqa: SIM905
_PERCENTILES = (50, 90, 99)


@dataclass
class Timing:
    sent: float
    chunk_times: list[float]
    usage: dict[str, Any]


class Target:
    def __init__(self, url: str, model: str | None, api_key: str | None, *, chat: bool) -> None:
        self._server = OpenAiServer(url, api_key)
        self._chat = chat
        self.model = model or self._server.usual_model()

    def time_request(self, prompt: str, output_len: int) -> Timing:
        body = {
            "model": self.model,
            **({"messages": [{"role": "user", "content": prompt}]} if self._chat else {"prompt": prompt}),
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": True,
        }
        timing = Timing(time.perf_counter(), [], {})
        with self._server.stream("/v1/chat/completions" if self._chat else "/v1/completions", body) as chunks:
            for chunk in chunks:
                timing.chunk_times += [time.perf_counter()] if chunk.get("choices") else []
                timing.usage = chunk.get("usage") or timing.usage
        if not timing.chunk_times:
            raise HeadraceError(f"{self._server.url} streamed no tokens. Check that it speaks OpenAI's API.")
        return timing


def measure(target: Target, *, num_prompts: int, concurrency: int, input_len: int, output_len: int) -> dict[str, Any]:
    """The prompts are fresh random words, so that no prefix cache helps."""
    prompts = [" ".join(random.choices(_WORDS, k=input_len)) for _ in range(1 + num_prompts)]
    target.time_request(prompts.pop(), 1)  # fails early, and warms the server
    timings, failures = [], []
    started = time.perf_counter()
    clients = ThreadPoolExecutor(concurrency)
    try:
        with progress_bar("Measuring", num_prompts) as advance:
            for future in as_completed([clients.submit(target.time_request, prompt, output_len) for prompt in prompts]):
                try:
                    timings.append(future.result())
                except HeadraceError as error:
                    failures.append(str(error))
                advance(1)
    finally:
        clients.shutdown(wait=False, cancel_futures=True)
    seconds = time.perf_counter() - started
    if not timings:
        raise HeadraceError(f"Every request failed. The first: {failures[0]}")
    return {
        "model": target.model,
        "completed": len(timings),
        "failed": len(failures),
        **({"first_failure": failures[0]} if failures else {}),
        "seconds": seconds,
        "requests_per_second": len(timings) / seconds,
        "input_tokens_per_second": sum(one.usage.get("prompt_tokens", input_len) for one in timings) / seconds,
        "output_tokens_per_second": sum(one.usage.get("completion_tokens", len(one.chunk_times)) for one in timings)
        / seconds,
        "first_token_ms": _percentiles([one.chunk_times[0] - one.sent for one in timings]),
        "inter_token_ms": _percentiles([b - a for one in timings for a, b in itertools.pairwise(one.chunk_times)]),
    }


def format_report(report: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return "  ".join(f"{name} {number:.1f}" for name, number in value.items())
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    return "\n".join(f"{name.replace('_', ' '):<26}{shown(value)}" for name, value in report.items())


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in _PERCENTILES if seconds}
