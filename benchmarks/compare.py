"""Alternates Headrace with its peers on the same GGUF file, and prints each row's median speeds and ratios.

python benchmarks/compare.py [--long Q4_0] [--llama-bench NAME=PATH] [--openvino PYTHON] [--vllm PYTHON] [--chart FILE]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import peers
from models import CACHE, MODELS, checkpoint_of, gguf_of
from peers import Run, Work

from headrace import LLM
from headrace.backends.cpu.instruction_sets import choose_isa
from headrace.core.topology import processor_name

Engine = Callable[[Work], AbstractContextManager[list[Run]]]


@dataclass
class Row:
    name: str
    rates: dict[str, list[float]]  # tokens a second, by engine and round

    def ratio(self, peer: str) -> float:
        return statistics.median(a / b for a, b in zip(self.rates["Headrace"], self.rates[peer], strict=True))

    def cell(self, engine: str) -> str:
        if engine not in self.rates:
            return ""
        median = statistics.median(self.rates[engine])
        return f"{median:.{int(median < 20)}f}" + (f" ({self.ratio(engine):.2f}×)" if engine != "Headrace" else "")


def alternate(engines: dict[str, Engine], work: Work, num_rounds: int) -> list[Row]:
    """A first round tries all of each peer's settings, and later ones only those that were best for a row."""
    with ExitStack() as stack:
        runs = {name: stack.enter_context(engine(work)) for name, engine in engines.items()}
        phases = [phase for phase, name in enumerate(work.rows) if name]
        rows = [Row(work.rows[phase], {name: [] for name in runs if runs[name]}) for phase in phases]
        for _ in range(num_rounds):
            for name in rows[0].rates:
                time.sleep(0.3)  # until the last engine's threads have stopped spinning
                seconds = {run: run() for run in runs[name]}
                best = [min(seconds, key=lambda run: seconds[run][phase]) for phase in phases]
                for row, phase, run in zip(rows, phases, best, strict=True):
                    row.rates[name].append(work.num_tokens[phase] / seconds[run][phase])
                runs[name] = list(dict.fromkeys(best))
    return rows


def limits(path: Path, num_threads: int, work: Work) -> list[float]:
    """For each row, the tokens a second if every op ran at this machine's peak bandwidth or multiply rate."""
    sizes = {
        "input-len": work.prompt_tokens,
        "context-len": work.prompt_tokens,
        "output-len": 8,
        "streams": work.num_streams,
    }
    flags = [f"--{name}={value}" for name, value in (sizes | {"num-threads": num_threads}).items()]
    command = [sys.executable, "-m", "headrace", "bench", path, "--profile", "--json", *flags]
    prefill, decode = (
        ops["all"]
        for ops in json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["profiles"].values()
    )
    steps = zip(work.rows, (min(512, work.prompt_tokens), work.num_streams), (prefill, decode), strict=True)
    return [1e3 * tokens / (step["milliseconds"] * step["share_of_limit"]) for name, tokens, step in steps if name]


def draw(rows: list[Row], title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    engines = list(rows[0].rates)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "headrace", "font.family": "sans-serif"}
    figure, panels = plt.subplots(
        1, len(rows), figsize=(1.2 + 2 * len(rows), 2.2), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, row in zip(panels[0], rows, strict=True):
        medians = [statistics.median(row.rates.get(engine, [0])) for engine in engines]
        panel.bar_label(
            panel.barh(engines, medians, color=["#1f6fb2"] + ["#a9b1b8"] * len(engines)), fmt="%.0f", padding=3
        )
        panel.set(
            title=row.name, xticks=[], xlim=(0, 1.25 * max(medians)), ylim=(len(engines) - 0.5, -0.5), frame_on=False
        )
        panel.tick_params(length=0)
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    parser.add_argument("--weights", nargs="+", default=["Q4_0", "Q8_0", "F16"], help="types of GGUF file")
    parser.add_argument("--prefill", type=int, default=512, help="tokens; 0 leaves the row out")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 16])
    parser.add_argument("--steps", type=int, default=64, help="of one stream; more streams take fewer")
    parser.add_argument("--long", nargs="*", default=[], help="types that also get the 4096-token rows, in minutes")
    parser.add_argument("--llama-bench", action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--openvino", type=Path, metavar="PYTHON", help="with openvino-genai and optimum-intel")
    parser.add_argument("--vllm", type=Path, metavar="PYTHON", help="with a CPU build of vLLM, for the F16 rows")
    parser.add_argument("--chart", type=Path, help="draws the first type's rows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    programs = {
        name or Path(path).name: Path(path) for name, _, path in (one.rpartition("=") for one in arguments.llama_bench)
    }
    names = ["Headrace", "llama.cpp", *programs, *["OpenVINO GenAI"] * bool(arguments.openvino)]
    names += ["vLLM"] * bool(arguments.vllm)
    machine = f"{processor_name()}; {choose_isa()} kernels"
    print(f"{arguments.model} on {machine}\n")
    print(f"| Weights | Work | {' | '.join(names)} | Of the limit |\n{'|---' * (len(names) + 3)}|")
    for weights in arguments.weights:
        works = [Work(1, arguments.prefill, 0)] * bool(arguments.prefill)
        works += [Work(count, 8, max(8, round(arguments.steps / count**0.35))) for count in arguments.streams]
        works += [Work(1, 4096, arguments.steps)] * (weights in arguments.long)
        path, table = gguf_of(arguments.model, weights), []
        options = {"enable_prefix_caching": False, "speculative_config": {"method": "none"}}
        with LLM(path, **options, num_threads=arguments.threads) as llm, ExitStack() as stack:
            threads = llm.stats()["num_threads"]
            engines = {"Headrace": partial(peers.headrace, llm), "llama.cpp": partial(peers.llama_cpp, path, threads)}
            engines |= {name: partial(peers.llama_bench, program, path, threads) for name, program in programs.items()}
            if arguments.openvino:
                folders = checkpoint_of(arguments.model), CACHE / arguments.model / f"openvino-{weights}"
                peer = peers.ScriptedPeer(arguments.openvino, "openvino_peer.py", *folders, weights, threads)
                engines["OpenVINO GenAI"] = stack.enter_context(closing(peer))
            if arguments.vllm and weights == "F16":
                peer = peers.ScriptedPeer(arguments.vllm, "vllm_peer.py", checkpoint_of(arguments.model), threads)
                engines["vLLM"] = stack.enter_context(closing(peer))
            for work in works:
                table += (rows := alternate(engines, work, arguments.rounds))
                for row, limit in zip(rows, limits(path, threads, work), strict=True):
                    share = statistics.median(row.rates["Headrace"]) / limit
                    print(f"| {weights} | {row.name} | {' | '.join(map(row.cell, names))} | {share:.0%} |", flush=True)
        if arguments.chart and weights == arguments.weights[0]:
            draw(table, f"Tokens a second: {arguments.model}, {weights}, {threads} threads\n{machine}", arguments.chart)


if __name__ == "__main__":
    main()
