"""Several models on one port: examples/rag.py under a memory limit, two busy models, and an idle server.

python benchmarks/several_models.py [rag] [busy] [idle]
"""

import contextlib
import runpy
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
from local_server import LocalServer, local_server

from headrace.core.resources import format_bytes, usable_cores
from headrace.core.topology import processor_name

RAG = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "rag.py"))
THREE = [RAG["EMBEDDER"], RAG["RERANKER"], RAG["WRITER"]]
QUESTIONS = ["When does the ferry to Lundholm leave?", "What is the mill's wheel made from?"]
LIMIT = "1800M"
TWO = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
# Streams, and the tokens that each reads and writes. The smaller model gets more, so that both are busy for as long.
LOADS = {"one stream": (1, 16, 48), "8 streams": (8, 8, 16), "prompts": (1, 256, 1)}
NUM_REQUESTS = (5, 2)
NUM_ROUNDS = 3
IDLE_SECONDS = 20


def processes(server: LocalServer) -> list[psutil.Process]:
    return [server.processes[0], *server.processes[0].children(recursive=True)]


def resident_bytes(server: LocalServer) -> int:
    total = 0
    for process in processes(server):
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def rag() -> None:
    for flags in ((), ("--max-memory-bytes", LIMIT)):
        print(f"RAG {' '.join(flags) or 'without a limit'}")
        with local_server(*THREE, *flags) as server, ThreadPoolExecutor(1) as thread:
            peak = 0
            for question in QUESTIONS:
                started, answering = time.monotonic(), thread.submit(RAG["answer"], server.url, question)
                while wait([answering], 0.05).not_done:
                    peak = max(peak, resident_bytes(server))
                print(f"  {time.monotonic() - started:.1f} s: {answering.result()[1]!r}")
            num_loaded = sum(model["loaded"] for model in httpx.get(f"{server.url}/v1/models").json()["data"])
            num_loads = server.log.read_text().count("which may take up to")
            print(f"  {num_loads} loads, {num_loaded} models loaded, at most {format_bytes(peak)} resident", flush=True)


def busy() -> None:
    flags = "--quantization", "int8", "--no-enable-prefix-caching", "--speculative-config", '{"method": "none"}'
    with local_server(*TWO, *flags) as server, httpx.Client(timeout=None) as http, ThreadPoolExecutor() as threads:

        def work(model: str, num_requests: int, load: tuple[int, int, int]) -> None:
            num_streams, num_read, num_written = load
            prompts = [list(range(100 + index, 100 + index + num_read)) for index in range(num_streams)]
            body = {"model": model, "prompt": prompts, "max_tokens": num_written, "ignore_eos": True, "temperature": 0}
            for _ in range(num_requests):
                http.post(f"{server.url}/v1/completions", json=body).raise_for_status()

        def seconds(mapper, load: tuple[int, int, int]) -> float:
            started = time.monotonic()
            list(mapper(work, TWO, NUM_REQUESTS, [load] * 2))
            return time.monotonic() - started

        seconds(map, (1, 1, 1))
        for name, load in LOADS.items():
            ratios = sorted(seconds(map, load) / seconds(threads.map, load) for _ in range(NUM_ROUNDS))
            spread = f"{ratios[0]:.0%} to {ratios[-1]:.0%}"
            print(f"{name}: together {statistics.median(ratios):.0%} of the throughput in turn ({spread})", flush=True)


def idle() -> None:
    def used(process: psutil.Process) -> float:
        """Linux counts each thread's nanoseconds here, where `cpu_times` has only hundredths of a second."""
        return (
            sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
            / 1e6
        )

    def report(state: str) -> None:
        time.sleep(5)
        before = {process: used(process) for process in processes(server)}
        time.sleep(IDLE_SECONDS)
        own, *engines = (used(process) - earlier for process, earlier in before.items())
        print(f"idle for {IDLE_SECONDS} s, {state}: the server {own:.1f} ms, its engines {sum(engines):.1f} ms")

    with local_server(*THREE) as server:
        report("no model loaded")
        RAG["answer"](server.url, QUESTIONS[0])
        report("three loaded")


if __name__ == "__main__":
    print(f"{usable_cores()} cores of {processor_name()}")
    for part in (rag, busy, idle):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
