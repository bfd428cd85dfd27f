"""`priority` reaches the scheduler from every way in, and only `scheduling_policy` gives it an effect."""

import asyncio

import pytest

from headrace import LLM, EngineArgs, LLMEngine, OptionError, RequestError, SamplingParams
from headrace.api.async_llm import AsyncLLM
from headrace.engine.core import EngineCore
from headrace.server.options import ServiceOptions
from headrace.server.post_handler import header_fields
from headrace.server.protocols.common import ScheduledBody
from headrace.server.protocols.routes import ROUTES
from headrace.server.served_model import ServedModel

ONE = SamplingParams(max_tokens=1)
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(("policy", "expected"), [("priority", "cab"), ("fcfs", "abc")])
def test_requests_end_in_the_order_of_the_policy(tiny, policy, expected):
    engine = LLMEngine(EngineArgs(model=tiny("qwen2"), scheduling_policy=policy, max_num_seqs=1))
    for name, priority in zip("abc", (0, 7, -1), strict=True):
        engine.add_request(name, "Hi", ONE, priority=priority)
    assert "".join(output.request_id for _ in range(3) for output in engine.step()) == expected


def test_each_method_of_llm_passes_it_on(tiny, monkeypatch):
    seen, add = [], EngineCore.add
    monkeypatch.setattr(EngineCore, "add", lambda *given: (seen.append(given[1].priority), add(*given)))
    llm = LLM(tiny("qwen2"), scheduling_policy="priority")
    llm.generate(["a", "b"], ONE, priority=range(2))
    llm.chat([CHAT, CHAT], ONE, priority=2)
    list(llm.stream("a", ONE, priority=3))
    list(llm.stream_chat(CHAT, ONE, priority=4))
    assert seen == [0, 1, 2, 2, 3, 4]
    for bad, message in (([1], "2 prompts but 1 priorities"), ("high", "priority must be an integer"), (0.5, "0.5")):
        with pytest.raises(RequestError, match=message):
            llm.generate(["a", "b"], ONE, priority=bad)


def test_async_llm_and_every_route_pass_it_on(tiny, monkeypatch):
    assert all(issubclass(route.body_type, ScheduledBody) for route in ROUTES.values() if route.uses_engine)
    llm = AsyncLLM(EngineArgs(model=tiny("qwen2"), scheduling_policy="priority"))
    seen, add = [], llm.client.add
    monkeypatch.setattr(llm.client, "add", lambda requests: (seen.append(requests[0].priority), add(requests)))

    async def generate():
        return [output async for output in llm.generate("Hi", ONE, "a", priority=-4)]

    asyncio.run(generate())
    served = ServedModel(llm, ServiceOptions())
    for path, body in {
        "/v1/chat/completions": {"messages": CHAT},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/responses": {"input": "Hi"},
        "/v1/messages": {"messages": CHAT, "max_tokens": 1},
    }.items():
        seen.append(ROUTES[path].prepare(served, body | {"priority": -4}).job.requests[0].priority)
    llm.shutdown()
    assert seen == [-4] * 5


@pytest.mark.parametrize(
    ("text", "fields"), [(b"-2", {"priority": -2}), (b"high", {}), (b"9" * 5000, {})], ids=["int", "word", "huge"]
)
def test_a_header_can_give_it(text, fields):
    assert header_fields({"headers": [(b"x-vllm-priority", text)]}) == fields


@pytest.mark.parametrize("option", [{"scheduling_policy": "lifo"}, {"max_step_seconds": -1}], ids=str)
def test_bad_options_are_refused(tiny, option):
    with pytest.raises(OptionError, match=next(iter(option))):
        LLM(tiny("qwen2"), **option)
