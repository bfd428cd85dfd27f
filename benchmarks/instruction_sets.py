"""Alternates the instruction sets that this processor has, on Qwen2.5-0.5B's shape.

python benchmarks/instruction_sets.py [--weights Q4_0 Q8_0]
"""

import argparse
import os
from contextlib import ExitStack
from functools import partial

import peers
from compare import alternate
from models import MODELS, gguf_of
from peers import Work

from headrace import LLM
from headrace.backends.cpu import _native
from headrace.core.topology import processor_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--weights", nargs="+", default=["Q4_0", "Q8_0"], help="types of GGUF file")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    fastest, *others = (isa for isa in _native.supported_isas() if isa != "portable")
    names = {"Headrace": fastest} | {isa: isa for isa in others}  # ratios are of the engine with the first name
    works = [Work(1, 512, 0), Work(1, 8, 64), Work(4, 8, 32), Work(16, 8, 24)]
    print(f"{processor_name()}\n\n| Weights | Work | {' | '.join(names.values())} |\n{'|---' * (len(names) + 2)}|")
    for weights in arguments.weights:
        with ExitStack() as stack:
            engines = {}
            for name, isa in names.items():
                os.environ["HEADRACE_ISA"] = isa
                options = {"enable_prefix_caching": False, "speculative_config": {"method": "none"}}
                llm = stack.enter_context(LLM(gguf_of(MODELS[0], weights), kv_cache_tokens=4096, **options))
                engines[name] = partial(peers.headrace, llm)
            for work in works:
                (row,) = alternate(engines, work, arguments.rounds)
                print(f"| {weights} | {row.name} | {' | '.join(map(row.cell, names))} |", flush=True)


if __name__ == "__main__":
    main()
