"""What a long prompt costs a server's other requests, and they it, on Qwen2.5-0.5B's shape in Q4_0.

python benchmarks/fairness.py
"""

import argparse
import itertools
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from local_server import local_server
from models import MODELS, gguf_of

SHORT_TOKENS, NUM_SHORT = 5, 5


class Client:
    def __init__(self, url: str) -> None:
        self._url = f"{url}/v1/completions"
        self._http = httpx.Client(timeout=600, trust_env=False)
        self._random = random.Random(0)

    def first_token(self, prompt_tokens: int) -> float:
        """Its seconds, for a new prompt."""
        started = time.perf_counter()
        self._http.post(self._url, json=self._body(prompt_tokens, 1)).raise_for_status()
        return time.perf_counter() - started

    def stream(self, times: list[float], stop: threading.Event) -> None:
        """Notes when each token comes. Logprobs make an event of every token, whatever its text."""
        with self._http.stream("POST", self._url, json=self._body(32, 8000) | {"stream": True, "logprobs": 0}) as reply:
            for line in reply.iter_lines():
                if line.startswith("data:"):
                    times.append(time.perf_counter())
                    if stop.is_set():
                        return

    def _body(self, prompt_tokens: int, max_tokens: int) -> dict[str, object]:
        prompt = self._random.choices(range(40000), k=prompt_tokens)
        return {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 1, "seed": 0}


def beside(client: Client, prompt_tokens: int, usual: float, *, streams: bool) -> tuple[float, float, float]:
    """The long prompt's time, the longest wait of a short request, and the longest gap of a stream."""
    times: list[float] = []
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        if streams:
            streaming = pool.submit(client.stream, times, stop)
            while len(times) < 5 and not streaming.done():
                time.sleep(0.01)
        long = pool.submit(client.first_token, prompt_tokens)
        waits = []
        for _ in range(NUM_SHORT):
            time.sleep(usual / (NUM_SHORT + 1))
            waits.append(client.first_token(SHORT_TOKENS))
        seconds = long.result()
        stop.set()
    return seconds, max(waits), max((later - earlier for earlier, later in itertools.pairwise(times)), default=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt-tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    path, length = str(gguf_of(MODELS[0], "Q4_0")), arguments.prompt_tokens
    shares: dict[str, list[float]] = {}
    with local_server(path) as server, local_server(path, "--max-step-seconds", 0) as unbounded:
        client, reference = Client(server.url), Client(unbounded.url)
        reference.first_token(512)  # only this one is warmed up: the other must keep the bound from its first steps
        for _ in range(arguments.rounds):
            full_steps = reference.first_token(length)
            shared, wait, gap = beside(client, length, full_steps, streams=True)
            alone = client.first_token(length)
            _, lone_wait, _ = beside(client, length, alone, streams=False)
            print(f"The prompt alone took {alone:.1f} s.", flush=True)
            for name, share in {
                "a stream's longest gap": gap / alone,
                "a short request's longest wait, beside the stream": wait / alone,
                "a short request's longest wait, without a stream": lone_wait / alone,
                "the prompt, beside both": shared / alone,
                "the prompt alone, with --max-step-seconds 0": full_steps / alone,
            }.items():
                shares.setdefault(name, []).append(share)
    for name, values in shares.items():
        print(f"{name}: {statistics.median(values):.1%} of that, at most {max(values):.1%}")


if __name__ == "__main__":
    main()
