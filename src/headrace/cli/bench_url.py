"""`headrace bench --url`: a load on any OpenAI-compatible server."""

import http.client
import itertools
import json
import random
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.core.errors import HeadraceError, OptionError
from headrace.core.progress import progress_bar

# One token each in every common vocabulary.
_WORDS = "the of and to in is that it for on with as at by from water wheel river mill stone time day".split()  # noqa: SIM905
_PERCENTILES = (50, 90, 99)
_TIMEOUT_SECONDS = 600


@dataclass
class Timing:
    sent: float
    chunk_times: list[float]
    usage: dict[str, Any]


class Target:
    def __init__(self, url: str, model: str | None, api_key: str | None, *, chat: bool) -> None:
        if not url.startswith(("http://", "https://")):
            raise OptionError(f"--url is {url!r}. Give one such as http://127.0.0.1:8000.")
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._api_key = api_key
        self._chat = chat
        if model is None:
            with self._open("/models") as response:
                model = json.load(response)["data"][0]["id"]
        self.model = model

    def time_request(self, prompt: str, output_len: int) -> Timing:
        body = {
            "model": self.model,
            **({"messages": [{"role": "user", "content": prompt}]} if self._chat else {"prompt": prompt}),
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        timing = Timing(time.perf_counter(), [], {})
        with self._open("/chat/completions" if self._chat else "/completions", body) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    chunk = json.loads(data)
                    if chunk.get("error"):
                        raise HeadraceError(f"The stream ended with {chunk['error']!r}.")
                    timing.chunk_times += [time.perf_counter()] if chunk.get("choices") else []
                    timing.usage = chunk.get("usage") or timing.usage
        if not timing.chunk_times:
            raise HeadraceError(f"{self._base} streamed no tokens. Check that it speaks OpenAI's API.")
        return timing

    @contextmanager
    def _open(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        url = self._base + path
        try:
            request = urllib.request.Request(
                url, json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
            )
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise HeadraceError(f"{url} answered {error.code}: {error.read(400).decode(errors='replace')!r}") from None
        except (OSError, http.client.HTTPException) as error:
            raise HeadraceError(f"Cannot reach {url} ({error}). Check --url, and that the server is running.") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise HeadraceError(f"{url} does not answer as OpenAI's API does ({error!r}). Check --url.") from None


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
