"""Sends a server input beyond each limit, and the heaviest within them, under a memory cap and beside another client.

python benchmarks/limits.py [WORD]     (Linux; only the cases whose name has WORD)

It fails unless each gets its status and the other client is served. A refusal that takes a second of processor time is
marked as slow.
"""

import json
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import httpx
import psutil
from local_server import LocalServer, local_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOM_BYTES = 1500 << 20  # of address space, of which a grammar's thread reserves 512 MB
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
# It has the marks of the tag form of tool calls, whose schemas take the most work.
TEMPLATE = (
    "{# <tool_call><function= tools #}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
HI = {"role": "user", "content": "Hi"}
FULL = (16 << 20) - 1000

Cases = dict[str, Callable[[], tuple[str, dict[str, Any] | bytes]]]


def text(**fields: Any) -> tuple[str, dict[str, Any]]:
    return TEXT, {"prompt": "a", "max_tokens": 1, **fields}


def chat(**fields: Any) -> tuple[str, dict[str, Any]]:
    return CHAT, {"messages": [HI], "max_tokens": 1, **fields}


def tools(*schemas: Any, **fields: Any) -> tuple[str, dict[str, Any]]:
    return chat(tools=[{"function": {"name": f"f{i}", "parameters": one}} for i, one in enumerate(schemas)], **fields)


def properties(count: int, each: Any) -> dict[str, Any]:
    return {"properties": {f"p{index}": each for index in range(count)}}


def unions() -> dict[str, Any]:
    a, b = ({"allOf": [{"$ref": f"#/$defs/{name}"}] * 32} for name in "ab")
    return a | {"$defs": {"a": b, "b": properties(1000, {"type": "string"})}}


def rules(count: int) -> str:
    return "root ::= a0\n" + "".join(f'a{i} ::= "a" a{i + 1}\n' for i in range(count)) + f'a{count} ::= "a"'


REFUSED: Cases = {
    "body": lambda: text(prompt="a" * 17_000_000),
    "nesting": lambda: (TEXT, b'{"a":' + b"[" * 90_000),
    "lists and objects": lambda: (TEXT, b'{"a":' + b"[" * FULL),
    "strings": lambda: text(other=["a"] * (FULL // 4)),
    "values": lambda: text(prompt=[1] * (FULL // 2)),
    "text: 16 MB prompt": lambda: text(prompt="mill " * (FULL // 5)),
    "text: 16 MB message": lambda: chat(messages=[HI | {"content": " " * FULL}]),
    "text: 16 MB to tokenize": lambda: ("/tokenize", {"prompt": "a" * FULL}),
    "text: one prompt": lambda: text(prompt=" " * 2_000_000),
    "context: 512 KB of words": lambda: text(prompt="mill " * 104_000),
    "context: 512 KB of spaces": lambda: text(prompt=" " * 524_000 + "a " * 100),
    "context: 2 million ids": lambda: text(prompt=[1] * 1_999_000),
    "context: the last of 4096 prompts": lambda: text(prompt=["mill " * 90] * 4095 + ["mill " * 9000]),
    "context: 130,000 text parts": lambda: chat(messages=[HI | {"content": ["a"] * 130_000}]),
    "context: 99,000 blocks": lambda: (
        "/v1/messages",
        {"max_tokens": 1, "messages": [HI | {"content": [{"type": "tool_result"}] * 99_000}]},
    ),
    "context: 4096 developer messages": lambda: chat(messages=[{"role": "developer", "content": "a " * 60}] * 4096),
    "tokens to detokenize": lambda: ("/detokenize", {"tokens": [1] * 1_999_000}),
    "n": lambda: text(n=10**9),
    "sequences": lambda: text(prompt=["a"] * 400_000),
    "prompt tokens times n": lambda: text(prompt=[[1] * 8000] * 32, n=128),
    "messages": lambda: chat(messages=[HI] * 99_000),
    "tools": lambda: tools(*[{}] * 30_000),
    "bytes of tools": lambda: tools({"description": "a" * FULL}),
    "expansion of tools": lambda: tools(unions()),
    "stop strings": lambda: text(stop=["a"] * 490_000),
    "stop ids": lambda: text(stop_token_ids=[1] * 1_999_000),
    "one stop string": lambda: text(stop="a" * FULL),
    "logit_bias": lambda: text(logit_bias=dict.fromkeys(range(490_000), 1)),
    "allowed_token_ids": lambda: text(allowed_token_ids=[1] * 1_999_000),
    "bad_words": lambda: text(bad_words=["a"] * 490_000),
    "one bad word": lambda: text(bad_words=["a" * FULL]),
    "bad_words times sequences": lambda: text(prompt=["a"] * 4096, bad_words=list(map(str, range(256)))),
    "alternatives": lambda: text(logprobs=10**9),
    "logprobs of prompts": lambda: text(prompt=[[1] * 8000] * 32, prompt_logprobs=100),
    "logprobs of outputs": lambda: text(n=128, max_tokens=8000, logprobs=100),
    "cache_salt": lambda: text(cache_salt="a" * FULL),
    "grammar: bytes of a schema": lambda: text(guided_json={"enum": list(range(1_900_000))}),
    "grammar: bytes of a regex": lambda: text(guided_regex="a" * FULL),
    "grammar: bytes of choices": lambda: text(guided_choice=["a"] * 490_000),
    "grammar: bytes of a tool's copies": lambda: tools(
        properties(1000, {"items": {"$ref": "#"}}) | {"title": "a" * 900_000}, tool_choice="required"
    ),
    "grammar: bytes of GBNF": lambda: text(guided_grammar="root ::= " + '"a" ' * 250_000),
    "grammar: lines": lambda: text(guided_grammar="start: a\n" + "a: b\n" * 5000),
    "grammar: GBNF rules": lambda: text(guided_grammar=rules(2000)),
    "grammar: blank lines": lambda: text(guided_grammar=(" " * 250 + "\n") * 4000),
    "grammar: references": lambda: text(guided_json={"anyOf": [{"$ref": f"#/{i}"} for i in range(40_000)]}),
    "grammar: properties of an object": lambda: text(guided_json=properties(50_000, {})),
    "grammar: properties in all": lambda: text(guided_json=properties(200, properties(200, {}))),
    "grammar: states of a regex": lambda: text(guided_regex="((a{1000}){1000}){1000}"),
    "grammar: unions": lambda: text(
        guided_json={"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in "abcd"]} for i in range(30)]}
    ),
    "grammar times sequences": lambda: text(prompt=["a"] * 4096, guided_regex="a" * 20_000),
}
ACCEPTED: Cases = {
    "2 MB to tokenize": lambda: ("/tokenize", {"prompt": "1" * 2_000_000, "return_token_strs": True}),
    "262,000 to detokenize": lambda: ("/detokenize", {"tokens": [1] * 262_000}),
    "long stop strings": lambda: text(
        stop=["a" * 1023 + "b", *(f"a{i}".ljust(1024, "b") for i in range(255))],
        logit_bias={81: 100},
        max_tokens=100,
    ),
    "logit_bias of many prompts": lambda: text(prompt=["a"] * 5, logit_bias=dict.fromkeys(range(49_000), 1)),
    "GBNF with 500 rules": lambda: text(guided_grammar=rules(500) + "\nb ::= " + '"a" ' * 13_000 + "b"),
    "a billion items": lambda: text(guided_json={"type": "array", "minItems": 10**9}),
    "1024 optional properties": lambda: text(guided_json=properties(1024, {"type": "integer"}), max_tokens=50),
    "50,000 choices": lambda: text(guided_choice=list(map(str, range(50_000)))),
    "100,000 prompt logprobs": lambda: text(prompt=[1] * 1000, prompt_logprobs=100, stream=True),
}
POOLING_REFUSED: Cases = {
    "text: a query times its documents": lambda: ("/rerank", {"query": "mill " * 8000, "documents": ["a"] * 4096}),
    "documents": lambda: ("/score", {"text_1": "a", "text_2": ["a"] * 400_000}),
}


def measure(server: LocalServer, name: str, path: str, body: Any, *, refused: bool) -> bool:
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    own, done = server.processes[0], threading.Event()
    waits, statuses, sizes = [], set(), [own.memory_info().rss]

    def stand_by() -> None:
        while not waits or not done.wait(0.05):
            response = bystander.post("/tokenize", json={"prompt": "a"})
            waits.append(response.elapsed.total_seconds())
            statuses.add(response.status_code)
            sizes.append(own.memory_info().rss)

    with _connect(server) as http, _connect(server) as bystander:
        (thread := threading.Thread(target=stand_by)).start()
        started, cpu = time.perf_counter(), sum(own.cpu_times()[:2])
        try:
            response = http.post(path, content=data)
            seconds, cpu = time.perf_counter() - started, sum(own.cpu_times()[:2]) - cpu
        finally:
            done.set()
            thread.join()
    passed = statuses == {200} and (response.is_client_error if refused else response.is_success)
    verdict = "FAILED" if not passed else "slow" if refused and cpu >= 1 else "ok"
    print(
        f"{verdict:7}{name:36}{response.status_code} {seconds:5.2f} s, processor {cpu:5.2f} s, "
        f"+{(max(sizes) - sizes[0]) / 1e6:3.0f} MB, other waited {max(waits):.2f} s",
        response.json()["error"]["message"][:90] if response.is_error else "",
        flush=True,
    )
    return passed


def _connect(server: LocalServer) -> httpx.Client:
    return httpx.Client(base_url=server.url, timeout=120, trust_env=False)


def run(flags: list[str], refused: Cases, accepted: Cases) -> list[bool]:
    word = sys.argv[1] if len(sys.argv) > 1 else ""
    flags = [*flags, "--speculative-config.method=none"]
    with local_server(MODEL, "-q", "int8", "--kv-cache-tokens", 8192, *flags) as server, _connect(server) as http:
        http.post(TEXT, json=text(guided_regex="a")[1])  # the first grammar reads the vocabulary
        for process in server.processes:
            process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + ROOM_BYTES,) * 2)
        cases = {name: make for name, make in (refused | accepted).items() if word in name}
        passes = [measure(server, name, *make(), refused=name in refused) for name, make in cases.items()]
        return [*passes, http.get("/health").is_success]


if __name__ == "__main__":
    reranker = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    results = run(["--chat-template", TEMPLATE], REFUSED, ACCEPTED)
    results += run(["--load-format", "dummy", "--hf-overrides", json.dumps(reranker)], POOLING_REFUSED, {})
    sys.exit(not all(results))
