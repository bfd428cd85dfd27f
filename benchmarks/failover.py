"""Kills one of two replicas every 20 seconds under mixed load. It fails if a request does, or a seeded reply changes.

python benchmarks/failover.py [--minutes 5] [--seed 0] [--ray]

The model is a small one with random weights that reads images. The requests are the soak test's, for four APIs, with
grammars, adapters and logprobs; some have an image, and some no seed. Each is first run alone on a single engine.
With --ray the replicas are on two Ray nodes, in network namespaces that reach nothing else. Halfway, the second node
is cut off, and a new one joins once Ray has given it up.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import psutil
from local_server import LocalServer, local_server
from prometheus_client.parser import text_string_to_metric_families
from random_adapters import write_adapters
from soak import Soak
from soak_requests import ADAPTERS, CHAT, Case, essence, random_case

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import cluster, media_inputs

NUM_CASES, NUM_CLIENTS, KILL_SECONDS = 300, 16, 20


def write_model(folder: Path) -> Path:
    path = media_inputs.write_dummy_vlm(folder) / "config.json"
    config = json.loads(path.read_text())
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "max_position_embeddings": 4096}
    path.write_text(json.dumps(config | {"text_config": config["text_config"] | sizes}))
    return folder


def make_cases(rng: random.Random) -> list[Case]:
    cases: list[Case] = []
    while len(cases) < NUM_CASES:
        if not (case := random_case(rng)).is_valid or "tools" in case.body or "seed" not in case.body:
            continue
        if case.path == CHAT and rng.random() < 0.4:
            asked = case.body["messages"][-1]
            image = {"type": "image_url", "image_url": {"url": media_inputs.data_url(len(cases))}}
            asked["content"] = [image, {"type": "text", "text": asked["content"]}]
        if rng.random() < 0.2:
            del case.body["seed"]
        cases.append(case)
    return cases


def connect(server: LocalServer) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=server.url, timeout=300, trust_env=False)


async def solo_replies(server: LocalServer, cases: list[Case]) -> list[Any]:
    """None for a case without a seed."""
    async with connect(server) as http:
        solo = Soak(http)
        replies = [await solo.ask(case) if "seed" in case.body else None for case in cases]
    if solo.faults:
        sys.exit("\n".join(solo.faults))
    return [events and essence(case.path, events) for case, events in zip(cases, replies, strict=True)]


async def total(http: httpx.AsyncClient, name: str) -> int:
    families = text_string_to_metric_families((await http.get("/metrics")).raise_for_status().text)
    return int(sum(one.value for family in families for one in family.samples if one.name == f"vllm:{name}"))


def engines() -> list[psutil.Process]:
    """The oldest first. All of them descend from this process."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "headrace.engine.process" in " ".join(process.cmdline()):
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


async def until_up(http: httpx.AsyncClient, count: int) -> None:
    while await total(http, "replica_up") != count:
        await asyncio.sleep(0.1)


async def cut_off(soak: Soak, nodes: cluster.Cluster) -> None:
    began = time.monotonic()
    nodes.set_far_link("down")
    await until_up(soak.http, 1)
    print(f"The node's requests moved {time.monotonic() - began:.1f} s after it was cut off.", flush=True)
    await asyncio.sleep(2 * KILL_SECONDS)
    cluster.kill(nodes.node)
    nodes.set_far_link("up")
    try:
        await asyncio.to_thread(nodes.start_other)
    except AssertionError:  # Ray gives a node 30 seconds to start, which a busy machine may miss
        await asyncio.to_thread(nodes.start_other)
    soak.counts["nodes cut off"] += 1


async def disturb(soak: Soak, end: float, nodes: cluster.Cluster | None) -> None:
    """A kill waits until both replicas are up, since with both down new requests are rightly refused."""
    due = time.monotonic() + KILL_SECONDS
    halfway = (time.monotonic() + end) / 2
    while due <= end:
        await asyncio.sleep(due - time.monotonic())
        await until_up(soak.http, 2)
        if nodes and due >= halfway and not soak.counts["nodes cut off"]:
            await cut_off(soak, nodes)
        else:
            engines()[0].kill()
            soak.counts["kills"] += 1
            await until_up(soak.http, 1)
        await until_up(soak.http, 2)
        due = max(due + KILL_SECONDS, time.monotonic())


async def load(
    server: LocalServer, cases: list[Case], expected: list[Any], seconds: float, nodes: cluster.Cluster | None
) -> bool:
    async def client(rng: random.Random) -> None:
        while not disturbing.done():
            index = rng.randrange(len(cases))
            events = await soak.ask(case := cases[index])
            if events and expected[index] is not None:
                soak.counts["seeded replies"] += 1
                if essence(case.path, events) != expected[index]:
                    different.append(f"{case!r:.600}")

    async with connect(server) as http:
        soak, different = Soak(http), list[str]()
        disturbing = asyncio.create_task(disturb(soak, time.monotonic() + seconds + 1, nodes))
        await asyncio.gather(disturbing, *(client(random.Random(seed)) for seed in range(NUM_CLIENTS)))
        num_moved, num_restarts = (
            await total(http, "replica_failovers_total"),
            await total(http, "replica_restarts_total"),
        )
    counts = ", ".join(f"{name}: {count}" for name, count in sorted(soak.counts.items()))
    soak.report(num_moved > 0, f"{counts}, restarts: {num_restarts}, sequences moved: {num_moved}")
    soak.faults += [log] if "Traceback" in (log := server.log.read_text()) else []
    soak.report(not soak.faults, "\n".join([f"{len(soak.faults)} requests failed", *soak.faults[:10]]))
    soak.report(not different, "\n".join([f"{len(different)} seeded replies differ from solo runs", *different[:10]]))
    return not soak.counts["failed checks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ray and not arguments.isolated:
        os.execvp(cluster.ISOLATED[0], [*cluster.ISOLATED, sys.executable, *sys.argv, "--isolated"])
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, cases = str(write_model(folder / "model")), make_cases(random.Random(arguments.seed))
        adapters = write_adapters(model, folder, len(ADAPTERS))
        modules = [f"{name}={adapter.lora_path}" for name, adapter in zip(ADAPTERS, adapters, strict=True)]
        flags = ["--load-format", "dummy", "--num-threads", 1, "--kv-cache-tokens", 16384]
        flags += ["--scheduling-policy", "priority", "--enable-lora", "--lora-modules", *modules]
        with local_server(model, *flags, "--no-enable-prefix-caching") as server:
            expected = asyncio.run(solo_replies(server, cases))
        nodes = stack.enter_context(cluster.Cluster(namespaces=True)) if arguments.ray else None
        flags += ["--data-parallel-backend", "ray", "--ray-address", nodes.address] if nodes else []
        with local_server(model, *flags, "--data-parallel-size", 2) as server:
            has_passed = asyncio.run(load(server, cases, expected, 60 * arguments.minutes, nodes))
            print("" if has_passed else server.log.read_text(), end="")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
