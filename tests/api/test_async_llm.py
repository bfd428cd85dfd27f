"""`AsyncLLM`, whose engine has a process of its own."""

import asyncio
import gc
import weakref
from dataclasses import replace

import psutil
import pytest
from support.checkpoints import write_tiny
from support.scoring import random_tokens
from support.servers import wait_for

from headrace import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineDeadError,
    GenerationError,
    ModelError,
    OptionError,
    PoolingParams,
    RequestError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

ENDLESS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
SHORT = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("long"), "qwen2", max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def engine(model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, num_threads=1, kv_cache_tokens=100_000))
    yield engine
    engine.shutdown()


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model) as llm:
        yield llm


async def gather(outputs):
    return [output async for output in outputs]


async def assert_idle(engine):
    stats = await engine.stats()
    assert (stats["num_running"], stats["num_waiting"], stats["kv_cache_tokens_in_use"]) == (0, 0, 0)


def test_eight_streams_beside_a_cancelled_ninth_equal_generate(engine, llm):
    prompts = [random_tokens(5 + 9 * index, index) for index in range(8)]
    params = [replace(SHORT, seed=index, prompt_logprobs=1, n=1 + index % 2) for index in range(8)]

    async def main():
        ninth = asyncio.create_task(gather(engine.generate("x", ENDLESS, "ninth")))
        while not (await engine.stats())["num_running"]:
            pass
        streams = [engine.generate(prompts[index], params[index], str(index)) for index in range(8)]
        firsts = await asyncio.gather(*map(anext, streams))
        ninth.cancel()
        rests = await asyncio.gather(*map(gather, streams))
        with pytest.raises(asyncio.CancelledError):
            await ninth
        await assert_idle(engine)
        return [[first, *rest][-1] for first, rest in zip(firsts, rests, strict=True)]

    for index, (got, wanted) in enumerate(zip(asyncio.run(main()), llm.generate(prompts, params), strict=True)):
        assert (got.request_id, got.finished) == (str(index), True)
        assert (got.outputs, got.prompt_logprobs) == (wanted.outputs, wanted.prompt_logprobs)


def test_each_output_kind(engine, llm):
    params = replace(SHORT, n=2, stop="~~")
    whole = llm.generate("ab", params)[0].outputs

    def run(kind):
        return asyncio.run(gather(engine.generate("ab", replace(params, output_kind=kind), "a")))

    cumulative, deltas, final = map(run, RequestOutputKind)
    assert [output.outputs for output in final] == [whole] == [cumulative[-1].outputs]
    for outputs in (cumulative, deltas):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    for wanted in whole:
        parts = [part for output in deltas for part in output.outputs if part.index == wanted.index]
        assert "".join(part.text for part in parts) == wanted.text
        assert [step for part in parts for step in part.logprobs] == wanted.logprobs
        for so_far in (output.outputs[wanted.index] for output in cumulative):
            assert wanted.text.startswith(so_far.text)
            assert so_far.token_ids == wanted.token_ids[: len(so_far.logprobs)]


@pytest.mark.parametrize("how", ["abort", "early abort", "drop", "close", "stop string"])
def test_every_way_to_end_a_request_frees_its_blocks_and_its_id(engine, how):
    params = replace(ENDLESS, stop="aaa", logit_bias={97: 100}) if how == "stop string" else ENDLESS

    async def main():
        stream = engine.generate("x", params, "a")
        first = asyncio.ensure_future(anext(stream))
        await (asyncio.sleep(0) if how == "early abort" else first)
        if how == "drop":
            del stream, first
            while engine.num_sequences:
                await asyncio.sleep(0.01)
        elif how == "close":
            await stream.aclose()
        else:
            await engine.abort(["a", "unknown"] if "abort" in how else [])
            last = [await first, *await gather(stream)][-1]
            assert (last.finished, last.outputs[0].finish_reason) == (True, "abort" if "abort" in how else "stop")
        await assert_idle(engine)
        assert (await gather(engine.generate("x", SHORT, "a")))[-1].finished

    asyncio.run(main())


def test_an_id_is_free_as_soon_as_its_generator_is_dropped(engine):
    async def main():
        for _ in range(3):
            async for _ in engine.generate("x", ENDLESS, "a"):
                break
        assert (await gather(engine.generate("x", SHORT, "a")))[-1].finished
        await assert_idle(engine)

    asyncio.run(main())


def test_what_came_before_an_error_is_yielded_first(engine):
    async def main():
        stream = engine.generate("x", ENDLESS, "a")
        first = await anext(stream)
        (submission,) = engine._routes.values()
        while submission.inbox.empty():
            await asyncio.sleep(0.001)
        engine.fail_all(EngineDeadError("gone"))
        await asyncio.sleep(0)
        assert len((await anext(stream)).outputs[0].token_ids) > len(first.outputs[0].token_ids)
        with pytest.raises(EngineDeadError, match="gone"):
            await gather(stream)
        await assert_idle(engine)

    asyncio.run(main())


def test_a_stream_that_is_not_read_waits_and_then_goes_on_unchanged(engine, llm):
    params = replace(SHORT, max_tokens=3000, output_kind=RequestOutputKind.DELTA)

    async def main():
        stream = engine.generate("x", params, "a")
        outputs = [await anext(stream)]
        while (await engine.stats())["kv_cache_tokens_in_use"]:
            pass
        before = (await engine.stats())["num_generated_tokens"]
        outputs += await gather(stream)
        assert (await engine.stats())["num_generated_tokens"] > before
        return [step for output in outputs for step in output.outputs[0].logprobs]

    assert asyncio.run(main()) == llm.generate("x", params)[0].outputs[0].logprobs


def test_bad_requests_harm_no_other(engine, llm):
    async def main():
        stream = engine.generate("x", ENDLESS, "a")
        await anext(stream)
        for request_id, prompt, params, message in (
            ("a", "y", SHORT, "'a' is in use"),
            (7, "y", SHORT, "request_id"),
            ("b", "", SHORT, "empty"),
            ("b", "y", None, "sampling_params"),
            ("b", "y", SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")), "grammar"),
            ("b", "y", SamplingParams(logits_processors=[lambda ids, logits: logits]), "import path"),
        ):
            with pytest.raises(RequestError, match=message):
                await gather(engine.generate(prompt, params, request_id))
        for path, message in (("absent:f", "absent"), ("support.processors:explode", "boom")):
            with pytest.raises(GenerationError, match=message):
                await gather(engine.generate("y", SamplingParams(logits_processors=[path]), "b"))
        output = (await anext(stream)).outputs[0]
        await stream.aclose()
        await assert_idle(engine)
        return output.token_ids

    token_ids = asyncio.run(main())[:200]
    assert token_ids == llm.generate("x", replace(ENDLESS, max_tokens=len(token_ids)))[0].outputs[0].token_ids


def test_logits_processors_come_by_import_path(engine):
    params = SamplingParams(n=2, max_tokens=3, logits_processors=["support.processors:Counting"])
    last = asyncio.run(gather(engine.generate("x", params, "a")))[-1]
    assert [output.text for output in last.outputs] == ["abc", "abc"]


def test_metrics_and_the_prefix_cache(engine):
    async def cached():
        return (await gather(engine.generate(random_tokens(40, 99), SHORT, "a")))[-1].num_cached_tokens

    async def main():
        return await cached(), await cached(), await engine.reset_prefix_cache(), await cached()

    def num_ended():
        return sum(metric.value for metric in engine.get_metrics() if metric.name == "vllm:request_success")

    before = num_ended()
    assert asyncio.run(main()) == (0, 32, True, 0)
    assert num_ended() == before + 3


def test_encoding_and_shutting_down(model):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, runner="pooling", num_threads=1))
    (result,) = asyncio.run(gather(engine.encode("abc", PoolingParams(dimensions=8), "a")))
    (wanted,) = LLM(model, runner="pooling").embed("abc", pooling_params=PoolingParams(dimensions=8))
    assert (result.request_id, result.outputs.data.tolist()) == ("a", wanted.outputs.embedding)
    assert (engine.is_running, engine.errored) == (True, False)
    engine.shutdown()
    engine.shutdown()
    assert engine.errored
    for use in (gather(engine.encode("abc", PoolingParams(), "a")), engine.check_health(), engine.stats()):
        with pytest.raises(EngineDeadError, match="shut down"):
            asyncio.run(use)


@pytest.mark.parametrize("how", ["shut down", "signal 9"])
def test_the_engines_end_fails_its_streams(model, how):
    others = set(psutil.Process().children())
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, num_threads=1))
    (child,) = set(psutil.Process().children()) - others

    async def main():
        stream = engine.generate("x", ENDLESS, "a")
        await anext(stream)
        engine.shutdown() if how == "shut down" else child.kill()
        await gather(stream)

    with pytest.raises(EngineDeadError, match=how):
        asyncio.run(main())
    assert (engine.errored, child.is_running()) == (True, False)


def test_a_dropped_engine_ends_its_process(model):
    others = set(psutil.Process().children())
    reference = weakref.ref(AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, num_threads=1)))
    gc.collect()
    assert reference() is None
    wait_for(lambda: set(psutil.Process().children()) <= others)


def test_a_failed_load_keeps_its_errors_class(model, tmp_path):
    with pytest.raises(ModelError, match=r"config\.json"):
        AsyncLLM.from_engine_args(AsyncEngineArgs(model=tmp_path))
    with pytest.raises(OptionError, match="max_model_len"):
        AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, max_model_len=200_000))
