"""The engines that compare.py times. A peer may have several settings, of which its fastest counts."""

import json
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llama_peer import LlamaPeer

from headrace import LLM, SamplingParams

LONG_TOKENS = 2048  # from here on, the noise of two prefills would drown their difference


@dataclass(frozen=True)
class Work:
    num_streams: int
    prompt_tokens: int
    num_steps: int  # after the first token

    @property
    def prompts(self) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(1000, 40000), k=self.prompt_tokens) for _ in range(self.num_streams)]

    @property
    def rows(self) -> tuple[str | None, str | None]:
        """The names of its prefill and decode rows."""
        prefill = f"prefill {self.prompt_tokens}"
        if self.prompt_tokens >= LONG_TOKENS:
            return prefill, f"decode after {self.prompt_tokens}"
        return (
            (None, f"decode, {self.num_streams} stream{'s' * (self.num_streams > 1)}")
            if self.num_steps
            else (prefill, None)
        )

    @property
    def num_tokens(self) -> tuple[int, int]:
        return self.num_streams * self.prompt_tokens, self.num_streams * self.num_steps

    def warm_up(self) -> "Work":
        return Work(self.num_streams, min(32, self.prompt_tokens), 2)


# Runs the work, and returns the seconds to the first tokens and from there to the last.
Run = Callable[[], tuple[float, float]]


def time_headrace(llm: LLM, work: Work) -> tuple[float, float]:
    def params(max_tokens: int) -> SamplingParams:
        return SamplingParams(temperature=0, repetition_penalty=1, max_tokens=max_tokens, ignore_eos=True)

    def seconds(max_tokens: int) -> float:
        started = time.perf_counter()
        llm.generate(prompts, params(max_tokens), use_tqdm=False)
        return time.perf_counter() - started

    prompts = work.prompts
    if work.prompt_tokens >= LONG_TOKENS:
        started = time.perf_counter()
        times = [time.perf_counter() for _ in llm.stream(prompts[0], params(1 + work.num_steps))]
        return times[0] - started, times[-1] - times[0]
    prefill = seconds(1)
    return prefill, seconds(1 + work.num_steps) - prefill if work.num_steps else 0.0


@contextmanager
def headrace(llm: LLM, work: Work) -> Iterator[list[Run]]:
    time_headrace(llm, work.warm_up())
    yield [partial(time_headrace, llm, work)]


@contextmanager
def llama_cpp(path: Path, num_threads: int, work: Work) -> Iterator[list[Run]]:
    """With and without flash attention."""
    sizes = {"num_streams": work.num_streams, "stream_tokens": work.prompt_tokens + 256}
    with ExitStack() as stack:
        peers = [
            stack.enter_context(closing(LlamaPeer(path, num_threads=num_threads, flash=on, **sizes)))
            for on in (False, True)
        ]
        for peer in peers:
            peer.run(work.warm_up().prompts, 1)
        yield [partial(peer.run, work.prompts, work.num_steps) for peer in peers]


def _output(*command: object, with_log: bool = False) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    return result.stdout + result.stderr * with_log


@contextmanager
def llama_bench(program: Path, path: Path, num_threads: int, work: Work) -> Iterator[list[Run]]:
    """With and without ik_llama.cpp's repacking, if it has that. Several streams need llama-batched-bench beside it."""
    usage, batched = _output(program, "--help"), program.with_name("llama-batched-bench")
    common = ["-m", path, "-t", num_threads]

    def seconds(repack: bool, *test: object) -> float:
        (result,) = json.loads(_output(program, *common, *["-rtr", 1] * repack, "-r", 1, "-o", "json", *test))
        return result["avg_ns"] / 1e9

    def run(repack: bool) -> tuple[float, float]:
        (prefill, decode), depth, steps = work.rows, work.prompt_tokens, work.num_steps
        if batched.exists() and (work.num_streams > 1 or (prefill and decode)):
            sizes = ["-npp", depth, "-ntg", steps, "-npl", work.num_streams, "-c", work.num_streams * (depth + 256)]
            header, *_, last = (
                line.split("|")
                for line in _output(batched, *common, *["-rtr"] * repack, *sizes, with_log=True).splitlines()
                if line.startswith("|")
            )
            values = {name.strip(): value for name, value in zip(header, last, strict=True)}
            return float(values["T_PP s"]), float(values["T_TG s"])
        after = ["-n", 0, "-gp", f"{depth},{steps}"] if "-gp" in usage else ["-n", steps, "-d", depth]
        return seconds(repack, "-p", depth, "-n", 0) if prefill else 0.0, seconds(
            repack, "-p", 0, *after
        ) if decode else 0.0

    settings = (False, True) if "-rtr" in usage else (False,)
    yield [partial(run, repack) for repack in settings if work.num_streams == 1 or batched.exists()]


class ScriptedPeer:
    """A script of this folder, in another Python environment, since such peers pin other versions of our packages."""

    def __init__(self, python: Path, script: str, *arguments: object) -> None:
        command = [python, Path(__file__).with_name(script), *map(str, arguments)]
        # These turn off the telemetry of OpenVINO, NNCF and vLLM.
        quiet = {"CI": "true", "NNCF_CI": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
        environment = os.environ | quiet
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def close(self) -> None:
        self._process.communicate()

    def run(self, work: Work) -> tuple[float, float]:
        print(json.dumps([work.prompts, work.num_steps]), file=self._process.stdin, flush=True)
        return tuple(json.loads(self._process.stdout.readline()))

    @contextmanager
    def __call__(self, work: Work) -> Iterator[list[Run]]:
        self.run(work.warm_up())
        yield [partial(self.run, work)]
