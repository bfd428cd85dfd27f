"""The rules of a pool of models, with engines that only pretend to load."""

import asyncio
import contextlib
import functools
import math
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.errors import EngineDeadError, HeadraceError, ModelError
from headrace.core.metrics import Counter, Gauge, Histogram, Vector
from headrace.core.options import EngineOptions
from headrace.server.errors import ApiError
from headrace.server.hosting import catalog, resident
from headrace.server.hosting.footprint import Footprint
from headrace.server.hosting.pool import ModelPool
from headrace.server.hosting.room import MEMORY, equal_shares
from headrace.server.hosting.specs import ModelSpec, ServingPlan
from headrace.server.hosting.totals import added
from headrace.server.options import ServerOptions

GB = 10**9
WEIGHTS = {"a": 4 * GB, "b": 4 * GB, "c": 4 * GB, "small": GB // 10, "large": 9 * GB, "huge": 11 * GB, "bad": GB}


def footprint(options, weight_bytes, token_bytes=1, max_model_len=512):
    return Footprint(
        options=options,
        capabilities=("embedding",) if options.model == "small" else ("completion",),
        max_model_len=max_model_len,
        is_causal=True,
        weight_bytes=weight_bytes,
        other_bytes=0,
        token_bytes=token_bytes,
        state_bytes=0,
    )


class Engine:
    """It stands for the client, and for the served model."""

    def __init__(self, running, options, **_):
        self.name, self.ended, self.num_threads, self.is_stalled = options.model, Future(), None, False
        self.llm, self.client, self.controls = self, self, SimpleNamespace(is_pinned=False, snapshot=None)
        self.adapters, self.errors, self._running = SimpleNamespace(by_name={}), [], running
        running[self.name] = self
        assert sum(map(WEIGHTS.get, running)) <= 10 * GB

    def load(self, *_):
        if self.name == "bad":
            raise ModelError("It is damaged.")
        return self

    def call(self, name, count):
        self.num_threads = count

    def check_alive(self):
        if self.ended.done():
            raise EngineDeadError("dead")

    def check_health(self):
        self.check_alive()
        if self.is_stalled:
            raise HeadraceError("stalled", code="engine_stalled")

    def fail_all(self, error):
        self.errors.append(error)

    def metrics(self):
        return []

    def close(self):
        del self._running[self.name]


@pytest.fixture
def running(monkeypatch):
    """The engines by name, on a machine of 10 GB and 8 cores."""
    engines = {}
    monkeypatch.setattr(catalog, "measure", lambda spec: footprint(spec.engine, WEIGHTS[spec.engine.model]))
    monkeypatch.setattr(resident, "start_client", functools.partial(Engine, engines))
    monkeypatch.setattr(resident.Resident, "_load", lambda self, engine, *_: engine.load())
    monkeypatch.setattr(ModelPool, "_budget", lambda self: 10 * GB)
    monkeypatch.setattr("headrace.core.resources.usable_cores", lambda: 8)
    monkeypatch.setattr("gc.collect", lambda: None)  # which is slow beside the other tests' objects
    return engines


def with_pool(num_replicas=1, **flags):
    """Runs an asynchronous test on a new pool, and checks that closing it ends every engine."""

    def decorate(test):
        def run(running):
            async def main():
                options = ServerOptions(**flags)
                specs = [
                    ModelSpec(EngineOptions(model=name, data_parallel_size=num_replicas), options) for name in WEIGHTS
                ]
                plan = ServingPlan(specs, specs[0].engine, options)
                pool = ModelPool(catalog.Catalog(plan), plan)
                await asyncio.wait_for(test(pool, running), 120)
                await pool.close()

            asyncio.run(main())
            assert not running

        return run

    return decorate


async def use(pool, *names, **settings):
    for name in names:
        async with pool.lend(name, **settings) as served:
            assert not served.ended.done()
    return served


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@with_pool()
async def test_requests_share_one_load_and_the_least_recently_used_leaves(pool, running):
    assert len(set(await asyncio.gather(*(use(pool, "a") for _ in range(5))))) == 1
    await use(pool, "b", "a", "c")
    assert set(running) == {"a", "c"}
    await use(pool, "small", "large")
    assert set(running) == {"small", "large"}


@with_pool(max_loaded_models=2)
async def test_their_count_can_be_bounded_and_one_that_is_kept_for_ever_leaves_last(pool, running):
    await use(pool, "a", keep_alive=math.inf)
    await use(pool, "small", "b")
    assert set(running) == {"a", "b"}


@with_pool()
async def test_none_leaves_under_a_request_and_new_requests_starve_no_model(pool, running):
    async with pool.lend("a") as first:
        waiting = asyncio.create_task(use(pool, "large"))
        await pool.wanted_back(first)
        later = asyncio.create_task(use(pool, "a"))
        await use(pool, "small")  # which is in nobody's way
        assert (waiting.done(), later.done(), running["a"], pool.num_waiting) == (False, False, first, 2)
    await waiting
    assert await later is not first


@with_pool()
async def test_a_request_that_gives_up_takes_no_room(pool, running):
    async with pool.lend("a") as first:
        waiting = asyncio.create_task(use(pool, "large"))
        await pool.wanted_back(first)
        waiting.cancel()
        assert await use(pool, "a") is first
    assert (set(running), pool.num_waiting) == ({"a"}, 0)


@with_pool(keep_alive="10ms")
async def test_an_idle_model_leaves(pool, running):
    async with pool.lend("a"):
        await use(pool, "b")
        await until(lambda: "b" not in running)
        await pool.unload("a")
        assert "a" in running
    await until(lambda: not running)
    await use(pool, "a", keep_alive=3600)
    await pool.unload("a")
    assert not running


@with_pool()
async def test_a_model_that_cannot_load_harms_no_other(pool, running):
    first = await use(pool, "a")
    for name, code, words in (("huge", "model_too_large", r"11\.1 GB.*10\.0 GB"), ("bad", "model_load_failed", "dam")):
        with pytest.raises(ApiError, match=words) as refusal:
            await use(pool, name)
        assert (refusal.value.status, refusal.value.code) == (503, code)
    assert await use(pool, "a") is first


@with_pool()
async def test_an_engine_that_stalls_or_dies_is_replaced(pool, running):
    first = await use(pool, "a")
    first.is_stalled = True
    async with pool.lend("a") as second:
        second.ended.set_result("dead")
        assert (second is not first, second.errors[0].code) == (True, "engine_stopped")
    assert await use(pool, "a") is not second


@with_pool(num_replicas=2)
async def test_replicas_that_are_all_down_keep_their_requests(pool, running):
    async with pool.lend("small") as first:
        first.is_stalled = True
        assert (await use(pool, "small"), first.errors) == (first, [])


@with_pool()
async def test_a_model_with_new_weights_stays(pool, running):
    (await use(pool, "a")).controls.is_pinned = True
    await use(pool, "b", "c")
    await pool.unload("a")
    with pytest.raises(ApiError, match="does not fit beside a"):
        await use(pool, "large")
    assert set(running) == {"a", "c"}


@with_pool()
async def test_busy_models_divide_the_cores_and_a_batch_takes_none(pool, running):
    async def has_threads(**counts):
        await until(lambda: {name: running[name].num_threads for name in counts} == counts)

    async with pool.lend("small", is_background=True):
        await has_threads(small=8)
        async with pool.lend("a"):
            async with pool.lend("b"):
                await has_threads(a=4, b=4, small=1)
            await has_threads(a=8, small=1)
        await has_threads(small=8)


@with_pool()
async def test_a_request_without_a_model_gets_the_first_that_suits_its_route(pool, running):
    assert [(await pool.card(None, [need])).name for need in ("completion", "embedding")] == ["a", "small"]
    with pytest.raises(ApiError, match="capability transcription"):
        await pool.card(None, ["transcription"])


@with_pool()
async def test_any_crowd_of_requests_gets_through(pool, running):
    async def request(index):
        name = ("a", "b", "large", "c", "small", "bad", "a")[index % 7]
        await asyncio.sleep(index % 11 / 1000)
        with pytest.raises(ApiError) if name == "bad" else contextlib.nullcontext():
            async with pool.lend(name, keep_alive=index % 2, is_background=index % 5 == 0) as served:
                await asyncio.sleep(index % 3 / 1000)
                assert running[name] is served

    await asyncio.gather(*map(request, range(200)))


def test_default_caches_let_the_named_models_fit_together():
    models = [footprint(EngineOptions(model=name), 4 * GB, 128 << 10, 128 << 10) for name in "abcd"]

    def fitted(budget, others):
        options, claim = models[0].fitted("a", budget * GB, others)
        return options.kv_cache_memory_bytes // (128 << 10), claim[MEMORY] / GB

    assert fitted(1000, models[1:])[0] == fitted(1000, None)[0] == 128 << 10
    num_tokens, claim = fitted(32, models[1:])
    assert (num_tokens > 16000, 4 * claim < 32) == (True, True)
    assert 2 * fitted(32, None)[1] < 32
    assert fitted(5, models[1:]) == (4096, pytest.approx(4.74, abs=0.01))
    asked = replace(models[0], options=EngineOptions(model="a", kv_cache_tokens=100))
    assert asked.fitted("a", 32 * GB, None)[0] == asked.options


@given(st.integers(0, 200), st.lists(st.integers(0, 100), min_size=1, max_size=6))
def test_shares_waste_nothing_and_favour_nobody(total, wanted):
    shares = equal_shares(total, dict(enumerate(wanted)))
    assert sum(shares.values()) == min(total, sum(wanted))
    assert all(
        share == wanted[user] or max(shares.values()) - 1 <= share < wanted[user] for user, share in shares.items()
    )


def test_counts_add_up_over_loads():
    def metrics(count, gauge, positions):
        histogram = Histogram("h", {}, count, count / 2, {"+Inf": count})
        return [Counter("c", {}, count), Gauge("g", {}, gauge), Vector("v", {}, positions), histogram]

    assert added(metrics(2, 7, [1]), metrics(3, 4, [2, 1])) == metrics(5, 4, [3, 1])
    assert added(metrics(2, 7, [1]), []) == metrics(2, 0, [1])


def test_newer_files_do_not_replace_a_model_with_updated_weights(running, monkeypatch):
    local = SimpleNamespace(name="a", location="a", digest="old")
    monkeypatch.setattr(catalog, "local_models", lambda _: [local])

    async def main():
        plan = ServingPlan([], EngineOptions(model="a"), ServerOptions())
        pool = ModelPool(catalog.Catalog(plan), plan)
        async with pool.lend("a") as updated:
            updated.controls.is_pinned = True
        local.digest = "new"
        await pool.rescan()
        async with pool.lend("a") as later:
            assert later is updated
        await pool.close()

    asyncio.run(main())
