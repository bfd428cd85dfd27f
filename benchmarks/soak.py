"""Keeps a server overloaded with mixed, bad and abandoned requests, and fails unless it comes out unharmed.

Beside them, 2,000 connections idle or crawl and 20 clients never read, while the server may open only 1024 files.
Requests have mixed priorities, some go on from stored responses, and a small prefix cache on disk keeps evicting.

python benchmarks/soak.py [--minutes 15] [--seed 0]

The seed decides each client's requests; how they interleave is up to the machine.
"""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import httpx
from local_server import LocalServer, local_server
from prometheus_client.parser import text_string_to_metric_families
from random_adapters import write_adapters
from soak_idlers import NUM_DEAF, NUM_IDLERS, deaf_client, idler
from soak_requests import (
    ADAPTERS,
    MAX_MODEL_LEN,
    RESPONSES,
    TEXT,
    Case,
    Json,
    essence,
    next_turn,
    random_case,
    response_of,
    token_ids,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_CLIENTS, NUM_REPLAYS, NUM_WINDOWS = 16, 100, 5
WARM_UP_SHARE, MAX_MEMORY_SPREAD = 0.25, 0.05
# The cache is one context long, so that a single request can fill it.
CROWDED = ["--kv-cache-tokens", MAX_MODEL_LEN, "--max-num-seqs", 12, "--max-num-batched-tokens", 128, "--max-loras", 2]
DISK_BYTES, RESPONSE_BYTES = 100 * 10**6, 200_000  # about four times the cache in memory, and some 60 responses
SERVER_FILES, MAX_HEALTH_SECONDS = 1024, 1.0
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
COUNTERS = ("prompt_tokens", "generation_tokens", "num_preemptions", "external_prefix_cache_hits")
ABANDONED_PROMPT_TOKENS = 900  # more than any other, so that the metrics show when it is admitted


class Soak:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.health_seconds: list[float] = []
        self.replies: list[tuple[Case, Any]] = []

    async def metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families((await self.http.get("/metrics")).raise_for_status().text)
        return {sample.name.removeprefix("vllm:"): sample.value for family in families for sample in family.samples}

    async def ask(self, case: Case) -> list[Json]:
        """The reply's events, or none if the request was refused or failed."""
        async with self.http.stream("POST", case.path, json=case.body) as response:
            self.counts[f"status {response.status_code}"] += 1
            events = [event async for event in _events(response)]
        errors = [event["error"] for event in events if event.get("error")]
        if case.is_valid and response.status_code == 200 and not errors:
            return events
        if case.is_valid or not (response.is_client_error and errors):
            self.faults.append(f"{response.status_code} {errors} for {case!r:.600}")
        return []

    async def abandon(self, case: Case, num_events: int) -> None:
        async with self.http.stream("POST", case.path, json=case.body | {"stream": True}) as response:
            events, num_seen = _events(response), 0
            while num_seen < num_events and (event := await anext(events, None)):
                num_seen += 1
                if event.get("error"):
                    self.faults.append(f"{event} for {case!r:.600}")
            if response.status_code != 200:
                self.faults.append(f"{response.status_code} for {case!r:.600}")
            if num_seen == num_events:
                self.counts["left in decode" if num_events else "left while queued"] += 1

    async def client(self, rng: random.Random, end: float) -> None:
        while time.monotonic() < end:
            case, fate = random_case(rng), rng.random()
            if case.is_valid and "stream" in case.body and fate < 0.15:
                await self.abandon(case, rng.choice([0, rng.randint(3, 12)]))
            elif fate < 0.2:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.ask(case), rng.uniform(0, 8))
                    continue
                self.counts["left at a random time"] += 1
            else:
                await self.converse(rng, case)

    async def converse(self, rng: random.Random, case: Case) -> None:
        """Keeps each reply, with a request that can be replayed on another server."""
        asked = case
        while events := await self.ask(asked):
            self.replies.append((case, essence(case.path, events)))
            self.counts["went on from a stored response"] += asked is not case
            if case.path != RESPONSES or "tools" in case.body or rng.random() < 0.3:
                return
            if (response := response_of(events))["usage"]["total_tokens"] > MAX_MODEL_LEN // 2:
                return
            asked, case = next_turn(rng, case, response)

    async def prefill_leaver(self, rng: random.Random, end: float) -> None:
        while time.monotonic() < end:
            body = {"prompt": token_ids(rng, ABANDONED_PROMPT_TOKENS), "stream": rng.random() < 0.5}
            asking = asyncio.create_task(self.ask(Case(TEXT, body | {"return_token_ids": True})))
            before = after = (await self.metrics())["prompt_tokens_total"]
            while after - before < ABANDONED_PROMPT_TOKENS and not asking.done():
                await asyncio.sleep(0.1)
                before, after = after, (await self.metrics())["prompt_tokens_total"]
            self.counts["left in prefill"] += asking.cancel()
            await asyncio.sleep(rng.uniform(5, 15))

    async def watch(self, server: LocalServer, end: float) -> list[list[int]]:
        """Each second's resident bytes, by process."""
        sizes = []
        while time.monotonic() < end:
            started = time.monotonic()
            health = await self.http.get("/health", headers={"Connection": "close"})
            self.health_seconds.append(time.monotonic() - started)
            if health.status_code != 200:
                self.faults.append(f"/health said {health.text}")
            sizes.append([process.memory_info().rss for process in server.processes])
            await asyncio.sleep(1)
        return sizes

    async def fill_cache(self, rng: random.Random) -> int:
        """The tokens of a sequence that needs every block. With one block lost it never ends."""
        body = {"prompt": token_ids(rng, MAX_MODEL_LEN - 8), "max_tokens": 8, "ignore_eos": True, "temperature": 0}
        with contextlib.suppress(httpx.TimeoutException):
            return (await self.http.post(TEXT, json=body)).raise_for_status().json()["usage"]["total_tokens"]
        return 0

    async def settled_metrics(self) -> dict[str, float]:
        deadline = time.monotonic() + 20
        while any(map((metrics := await self.metrics()).get, GAUGES)) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        return metrics

    def report(self, passed: bool, figures: str) -> None:
        print("ok    " if passed else "FAILED", figures, flush=True)
        self.counts["failed checks"] += not passed


async def _events(response: httpx.Response) -> AsyncIterator[Json]:
    if not response.headers["content-type"].startswith("text/event-stream"):
        yield json.loads(await response.aread())
        return
    pending = b""
    async for data in response.aiter_bytes():
        *events, pending = (pending + data).split(b"\n\n")
        for event in events:
            if (text := event.partition(b"data: ")[2]) not in (b"", b"[DONE]"):
                yield json.loads(text)


def _connect(server: LocalServer) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=server.url, timeout=300, trust_env=False)


async def load(server: LocalServer, seconds: float, seed: int) -> Soak:
    async with _connect(server) as http:
        soak, rng = Soak(http), random.Random(seed)
        await soak.fill_cache(rng)  # the cache's memory and the head's screen (20 MB) come with their first use
        end, port = time.monotonic() + seconds, httpx.URL(server.url).port or 0
        sizes, *_ = await asyncio.gather(
            soak.watch(server, end),
            soak.prefill_leaver(random.Random(rng.random()), end),
            *(idler(port, random.Random(rng.random()), end, soak.counts) for _ in range(NUM_IDLERS)),
            *(deaf_client(port, random.Random(rng.random()), end, soak.counts) for _ in range(NUM_DEAF)),
            *(soak.client(random.Random(rng.random()), end) for _ in range(NUM_CLIENTS)),
        )
        metrics, num_filled = await soak.settled_metrics(), await soak.fill_cache(rng)
    counts = +soak.counts + Counter({name: int(metrics[f"{name}_total"]) for name in COUNTERS})
    stressed = {"num_preemptions", "status 400", "left while queued", "left in prefill", "left in decode"}
    stressed |= {"external_prefix_cache_hits", "went on from a stored response"}
    soak.report(stressed <= counts.keys(), ", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    soak.faults += [log] if "Traceback" in (log := server.log.read_text()) else []
    soak.faults += ["a slow client got a 5xx"] * soak.counts["server errors to slow clients"]
    slowest = max(soak.health_seconds)
    soak.report(
        slowest < MAX_HEALTH_SECONDS, f"the slowest of {len(soak.health_seconds)} health checks took {slowest:.2f} s"
    )
    soak.report(not soak.faults, "\n".join([f"{len(soak.faults)} server errors or wrong statuses", *soak.faults[:10]]))
    soak.report(not any(map(metrics.get, GAUGES)), ", ".join(f"{name}: {metrics[name]:g}" for name in GAUGES))
    soak.report(num_filled == MAX_MODEL_LEN, f"one sequence then filled {num_filled} of {MAX_MODEL_LEN} cache tokens")
    warm = sizes[int(WARM_UP_SHARE * len(sizes)) :]
    for name, own in zip(("server", "engine"), zip(*warm, strict=True), strict=True):
        step = len(own) // NUM_WINDOWS
        medians = [statistics.median(own[at * step : (at + 1) * step]) / 1e6 for at in range(NUM_WINDOWS)]
        spread, listed = max(medians) / min(medians) - 1, " ".join(f"{median:.1f}" for median in medians)
        soak.report(spread <= MAX_MEMORY_SPREAD, f"{name}'s MB in each fifth after warm-up: {listed} ({spread:.1%})")
    return soak


async def replay(server: LocalServer, soak: Soak, seed: int) -> None:
    """One at a time and unstreamed, where nothing is cached, cut into chunks or preempted."""
    sample = random.Random(seed).sample(soak.replies, min(NUM_REPLAYS, len(soak.replies)))
    async with _connect(server) as http:
        solo = Soak(http)
        different = [
            f"{case!r:.600}"
            for case, reply in sample
            if not (events := await solo.ask(Case(case.path, case.body | {"stream": False})))
            or essence(case.path, events) != reply
        ]
    figures = f"{len(sample) - len(different)} of {len(sample)} replies have the bits of a solo run on a fresh engine"
    soak.report(bool(sample) and not different, "\n".join([figures, *different[:10]]))


def check_disk(soak: Soak, folder: Path) -> None:
    """It must be nearly full too, or the bound was never tried."""
    num_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    figures = f"the prefix cache on disk ended with {num_bytes / 1e6:.1f} of {DISK_BYTES / 1e6:.0f} MB"
    soak.report(0.9 * DISK_BYTES < num_bytes <= DISK_BYTES, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not arguments.minutes >= 0.5:
        parser.error(f"--minutes is {arguments.minutes}, too few to judge memory. Give at least 0.5.")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * NUM_IDLERS, most) if most > 0 else 2 * NUM_IDLERS, most))
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(MODEL, Path(folder), len(ADAPTERS))
        modules = [f"{name}={adapter.lora_path}" for name, adapter in zip(ADAPTERS, adapters, strict=True)]
        flags = ["-q", "int8", "--max-model-len", MAX_MODEL_LEN, "--enable-lora", "--lora-modules", *modules]
        flags += ["--scheduling-policy", "priority", "--max-stored-response-bytes", RESPONSE_BYTES]
        prefixes = Path(folder) / "prefixes"
        on_disk = ["--prefix-cache-dir", prefixes, "--prefix-cache-dir-bytes", DISK_BYTES]
        with local_server(MODEL, *flags, *CROWDED, *on_disk, max_files=SERVER_FILES) as server:
            soak = asyncio.run(load(server, 60 * arguments.minutes, arguments.seed))
            server.processes[0].terminate()  # which waits for the writes
            server.processes[0].wait(60)
        check_disk(soak, prefixes)
        with local_server(MODEL, *flags, "--no-enable-prefix-caching", "--max-num-batched-tokens", 4096) as server:
            asyncio.run(replay(server, soak, arguments.seed))
    sys.exit(1 if soak.counts["failed checks"] else 0)


if __name__ == "__main__":
    main()
