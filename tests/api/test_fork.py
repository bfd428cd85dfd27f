"""After a fork, the child works or raises, and never hangs."""

import subprocess
import sys

SCRIPT = """
import asyncio, os, signal, sys, threading, warnings
from headrace import *
warnings.simplefilter("ignore", DeprecationWarning)
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)

def in_child(action):
    sys.stdout.flush()
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    signal.alarm(60)
    try:
        print(action())
    except HeadraceError as error:
        print("forked process" in str(error) and "refused")
    sys.exit()
"""


def run(model, script):
    result = subprocess.run([sys.executable, "-c", SCRIPT + script, model], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_an_llm_works_if_it_was_idle_and_refuses_if_it_was_in_a_step(tiny):
    script = """
llm = LLM(sys.argv[1], num_threads=2)
tokens = lambda params=params: llm.generate("a", params, use_tqdm=False)[0].outputs[0].token_ids
wanted, entered, forked = tokens(), threading.Event(), threading.Event()
in_child(lambda: tokens() == wanted)

def hold(ids, logits):
    entered.set()
    forked.wait()
    return logits

other = threading.Thread(target=tokens, args=[SamplingParams(logits_processors=[hold])])
other.start()
entered.wait()
in_child(tokens)
forked.set()
print(tokens() == wanted)
"""
    assert run(tiny("qwen2"), script) == ["True", "refused", "True"]


def test_an_async_llm_refuses_and_its_parent_keeps_the_engine(tiny):
    script = """
engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=sys.argv[1]))

async def finishes():
    return [output async for output in engine.generate("a", params, "a")][-1].finished

in_child(lambda: asyncio.run(finishes()))
in_child(lambda: asyncio.run(engine.stats()))
print(asyncio.run(finishes()))
"""
    assert run(tiny("qwen2"), script) == ["refused", "refused", "True"]


def test_a_grammar_compiles_although_the_parent_was_compiling_one(tiny):
    script = """
from headrace.loading.tokenization import _COMPILER_LOCK
from headrace.text.constraint import _STACK_SETTING
llm = LLM(sys.argv[1], num_threads=1)
choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))
with _COMPILER_LOCK, _STACK_SETTING:
    in_child(lambda: [print(llm.generate("a", choice, use_tqdm=False)[0].outputs[0].text, flush=True), os._exit(0)])
"""
    assert run(tiny("qwen2"), script) == ["yes"]
