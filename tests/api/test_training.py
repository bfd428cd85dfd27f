"""sleep, wake_up and update_weights. After an update, an engine must equal a fresh one on the same weights."""

import asyncio
import contextlib
import gc
import shutil
import threading
import weakref

import ml_dtypes
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file
from support import seeded, seeded_whisper
from support.policies import CONFIG, GREEDY, LONG, NEW, NORM, OLD, OPTIONS, PROMPT, SCORED, UP, fresh, outcome, write

from headrace import (
    LLM,
    AsyncLLM,
    BeamSearchParams,
    EngineArgs,
    HeadraceError,
    LLMEngine,
    LoRARequest,
    ModelError,
    RequestError,
)
from headrace.api.transcribing import run_async
from headrace.backends.cpu.backend import CpuBackend
from headrace.frontend.transcription import Transcriber
from headrace.weights.snapshot import Snapshot


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return write(tmp_path_factory.mktemp("old"), OLD)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return write(tmp_path_factory.mktemp("new"), NEW)


@pytest.fixture
def llm(old):
    with LLM(old, **OPTIONS) as llm:
        yield llm


def long_ids(folder):
    return LLM(folder, **OPTIONS).generate(PROMPT, LONG, use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantization": "int8"},
        {"quantization": "int4"},
        {"dtype": "bfloat16", "kv_cache_dtype": "int8"},
        {"backend": "reference"},
        {"backend": "torch"},
    ],
    ids=str,
)
def test_an_update_equals_a_fresh_engine(old, new, options):
    with LLM(old, **OPTIONS, **options) as llm, LLM(new, **OPTIONS, **options) as other:
        before, fingerprint = outcome(llm), llm.stats()["fingerprint"]
        llm.update_weights(NEW)
        assert outcome(llm) == outcome(other) != before
        assert llm.stats()["fingerprint"] != fingerprint
        llm.update_weights(old)
        assert (outcome(llm), llm.stats()["fingerprint"]) == (before, fingerprint)
        llm.update_weights(new)
        assert llm.stats()["fingerprint"] == other.stats()["fingerprint"]
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            other.reset_prefix_cache()
            assert outcome(llm) == outcome(other)
        assert llm.stats()["num_generated_tokens"] == 5 * 12


@pytest.mark.parametrize(
    "split",
    [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "quantization": "int4"},
        {"context_parallel_size": 2},
    ],
    ids=str,
)
def test_a_split_keeps_its_ranks(old, new, split):
    expected = fresh(new, quantization=split.get("quantization"))
    with LLM(old, **OPTIONS, **split) as llm:
        before, ranks = outcome(llm), set(psutil.Process().children())
        with pytest.raises(ModelError, match="not finite"):
            llm.update_weights(NEW | {UP: NEW[UP] * np.inf})
        assert outcome(llm) == before
        stream = llm.stream(PROMPT, LONG)
        next(stream)  # which leaves steps in flight
        llm.update_weights(NEW, mode="abort")
        assert outcome(llm) == expected
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            assert outcome(llm) == expected
        assert set(psutil.Process().children()) == ranks


def test_ranks_that_cannot_read_the_copy_are_sent_it(old, new, monkeypatch):
    def elsewhere(snapshot):
        """As a rank on another host would unpickle it."""
        is_ours = str(snapshot.path).startswith(f"/proc/{psutil.Process().pid}/")
        return vars(snapshot) | ({"path": snapshot.path / "none"} if is_ours else {})

    monkeypatch.setattr(Snapshot, "__getstate__", elsewhere, raising=False)
    monkeypatch.setattr("headrace.weights.snapshot._PIECE_BYTES", 1 << 19)
    with LLM(old, **OPTIONS, tensor_parallel_size=2) as llm:
        for weights, folder in ((NEW, new), (OLD, old)):
            llm.update_weights(weights)
            assert outcome(llm) == fresh(folder)


def test_arrays_of_any_float_type_and_layout(llm, tmp_path):
    import torch

    def as_torch(dtype):
        return lambda values: torch.nn.Parameter(torch.from_numpy(values).to(dtype))

    for convert, stored in [
        (lambda values: np.asfortranarray(values.astype(">f8")), np.float32),
        (lambda values: values.astype(ml_dtypes.bfloat16), ml_dtypes.bfloat16),
        (lambda values: values.astype(ml_dtypes.float8_e4m3fn), ml_dtypes.float8_e4m3fn),
        (as_torch(torch.float64), np.float32),
        (as_torch(torch.float16), np.float16),
        (as_torch(torch.float8_e5m2), ml_dtypes.float8_e5m2),
    ]:
        llm.update_weights((name, convert(values)) for name, values in NEW.items())
        folder = write(tmp_path, {name: values.astype(stored).astype(np.float32) for name, values in NEW.items()})
        assert outcome(llm) == fresh(folder)


def test_the_engine_keeps_its_own_copy(llm, new, tmp_path):
    arrays = {name: values.copy() for name, values in NEW.items()}
    folder = write(tmp_path / "step", NEW)
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.json"))
    single = shutil.copy(bare / "model.safetensors", tmp_path)
    for weights, spoil in [
        (arrays, lambda: [values.fill(0) for values in arrays.values()]),
        (folder, lambda: write(folder, OLD)),
        (bare, lambda: shutil.rmtree(bare)),
        (single, lambda: shutil.rmtree(tmp_path)),
    ]:
        llm.sleep(2)
        llm.update_weights(weights)
        spoil()
        llm.wake_up()
        assert outcome(llm) == fresh(new)


def test_updates_leave_nothing_behind(llm):
    llm.update_weights(NEW)
    num_files, backend = psutil.Process().num_fds(), weakref.ref(llm._engine.client.core.backend)
    llm.update_weights(OLD)
    assert psutil.Process().num_fds() <= num_files
    assert backend() is None


def test_an_updated_engine_goes_with_its_last_reference(old):
    llm = LLM(old, **OPTIONS)
    llm.update_weights(NEW)
    backend = weakref.ref(llm._engine.client.core.backend)
    gc.disable()
    try:
        del llm
        assert backend() is None
    finally:
        gc.enable()


def test_a_bad_update_changes_nothing(old, tmp_path):
    deeper = CONFIG | {"num_hidden_layers": 3}
    with LLM(old, **OPTIONS, quantization="int8") as llm:
        before, fingerprint = outcome(llm), llm.stats()["fingerprint"]
        stream = llm.stream(PROMPT, LONG)
        next(stream)
        for weights, message in [
            ({name: values for name, values in NEW.items() if name != UP}, f"lacks the tensors '{UP}'"),
            ({}, "lacks the tensors"),
            (NEW | {UP: NEW[UP].T}, rf"{UP} .* has shape \[160, 216\]"),
            (NEW | {"value_head.weight": NEW[NORM]}, "'value_head.weight'.* no place"),
            (NEW | {NORM: NEW[NORM] * np.nan}, f"'{NORM}' has values that are not finite"),
            (NEW | {UP: np.full(NEW[UP].shape, -1e300)}, f"'{UP}' has values that are not finite"),
            (NEW | {UP: NEW[UP] * 1e9}, "takes up to 65504"),
            (NEW | {UP: NEW[UP].astype(np.int32)}, "stored as 'int32'"),
            (NEW | {UP: NEW[UP].astype(complex)}, "stored as 'complex128'"),
            (NEW | {NORM: [1.0]}, "of type list"),
            ([*NEW.items(), (UP, NEW[UP])], "twice"),
            (NEW.values(), "without a name"),
            (None, "NoneType"),
            (tmp_path / "nowhere", "no folder"),
            (write(tmp_path / "nan", NEW | {NORM: NEW[NORM] * np.nan}), "not finite"),
            (write(tmp_path / "deeper", seeded.tensors_of(deeper), deeper), "names or shapes"),
        ]:
            with pytest.raises(ModelError, match=f"have not been changed.*{message}"):
                llm.update_weights(weights, mode="abort")
        assert list(stream)[-1].finish_reason == "length"
        assert (outcome(llm), llm.stats()["fingerprint"]) == (before, fingerprint)


def test_a_load_that_fails_is_undone(llm, old, new, monkeypatch):
    failures, build = [], CpuBackend.__init__

    def failing(*arguments):
        if failures and failures.pop():
            raise MemoryError
        build(*arguments)

    monkeypatch.setattr(CpuBackend, "__init__", failing)
    failures[:] = [True]
    with pytest.raises(ModelError, match="refused the memory"):
        llm.update_weights(NEW)
    assert outcome(llm) == fresh(old)
    failures[:] = [True, True]
    with pytest.raises(ModelError, match="sleeps until"):
        llm.update_weights(NEW)
    assert llm.is_sleeping()
    llm.update_weights(NEW)
    assert (llm.wake_up(), outcome(llm)) == (True, fresh(new))


def test_a_folders_config_counts(llm, tmp_path):
    folder = write(tmp_path, NEW, CONFIG | {"rope_theta": 500.0})
    for weights in (folder, NEW):
        llm.update_weights(weights)
        assert outcome(llm) == fresh(folder)


def test_from_dummy_weights(old, new):
    with LLM(old, **OPTIONS, load_format="dummy") as llm:
        llm.update_weights(NEW)
        assert outcome(llm) == fresh(new)


def test_prefixes_on_disk_belong_to_their_weights(old, new, tmp_path):
    with LLM(old, **OPTIONS, prefix_cache_dir=tmp_path) as llm:
        before = outcome(llm)
        llm.update_weights(NEW)
        assert (outcome(llm), llm.stats()["num_disk_cached_tokens"]) == (fresh(new), 0)
        llm.update_weights(old)
        llm.sleep(1)
        llm.wake_up()
        assert llm.generate(PROMPT, GREEDY, use_tqdm=False)[0].outputs == before[1][1]
        assert llm.stats()["num_disk_cached_tokens"] > 0


def test_adapters_and_a_draft_model_go_on(old, new, tmp_path):
    adapter = {"lora_request": LoRARequest("a", 1, seeded.write_lora(tmp_path / "a", OLD))}
    options = OPTIONS | {"enable_lora": True, "quantization": "int4"}
    with LLM(old, **options, speculative_config={"model": str(old), "num_speculative_tokens": 2}) as llm:
        before = outcome(llm, **adapter)
        llm.update_weights(NEW)
        assert before != outcome(llm, **adapter) == outcome(LLM(new, **options), **adapter) != outcome(llm)


def test_waking_needs_the_weights(tmp_path, new):
    with LLM(write(tmp_path, OLD), **OPTIONS) as llm:
        before = outcome(llm)
        write(tmp_path, NEW)
        llm.sleep(1)
        assert (llm.wake_up(), outcome(llm)) == (True, before)
        llm.sleep(2)
        with pytest.raises(ModelError, match="call update_weights first"):
            llm.wake_up()
        assert llm.is_sleeping()
        llm.update_weights(tmp_path)
        assert (llm.wake_up(), outcome(llm)) == (True, fresh(new))


def test_sleeping_as_in_vllm(llm, new):
    assert (llm.is_sleeping(), llm.wake_up()) == (False, True)
    stream = llm.stream(PROMPT, LONG)
    next(stream)
    llm.sleep(level=2)
    assert list(stream)[-1].finish_reason == "abort"
    assert (llm.wake_up(tags=["weights"]), llm.is_sleeping()) == (False, True)
    with pytest.raises(HeadraceError, match="asleep") as caught:
        outcome(llm)
    assert caught.value.code == "engine_sleeping"
    llm.update_weights(new)
    assert llm.stats()["fingerprint"] == LLM(new, **OPTIONS).stats()["fingerprint"]
    assert (llm.reset_prefix_cache(), llm.stats()["num_running"], bool(llm.get_metrics())) == (True, 0, True)
    assert (llm.wake_up(tags=["kv_cache"]), llm.is_sleeping(), outcome(llm)) == (True, False, fresh(new))
    for call, message in [
        (lambda: llm.sleep(3), "level"),
        (lambda: llm.sleep(1, "keep"), "level 0"),
        (lambda: llm.sleep(mode="later"), "mode"),
        (lambda: llm.wake_up(["cache"]), "tags"),
        (lambda: llm.wake_up("weights"), "a list"),
        (lambda: llm.update_weights(NEW, mode="keep"), "would mix"),
    ]:
        with pytest.raises(RequestError, match=message):
            call()
    assert not llm.is_sleeping()


def test_sleep_gives_memory_back(tmp_path):
    """Each of 4,096 tokens has 16 kB of cache, and the weights are 34 MB."""
    sizes = {"hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    config = CONFIG | sizes | {"vocab_size": 1 << 18}
    llm = LLM(write(tmp_path, {}, config), num_threads=1, load_format="dummy", dtype="float32", kv_cache_tokens=4096)
    llm.generate([{"prompt_token_ids": [first] * 127} for first in range(32)], GREEDY, use_tqdm=False)
    stats, sizes = llm.stats(), []
    for level in (0, 1, 2):
        llm.sleep(level)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[0] - sizes[1] > 0.8 * 4096 * stats["kv_cache_bytes_per_token"]
    assert sizes[1] - sizes[2] > 0.8 * stats["weight_bytes"]


def test_an_engines_requests_end_on_the_weights_that_they_came_to(old, new):
    engine = LLMEngine(EngineArgs(model=old, max_num_seqs=1, **OPTIONS))
    for name in ("running", "waiting"):
        engine.add_request(name, PROMPT, LONG)
    engine.step()
    engine.sleep(0, "keep")
    engine.add_request("queued", PROMPT, LONG)
    assert engine.step() == []
    engine.update_weights(NEW)
    engine.wake_up(["scheduling"])
    ends = {}
    while engine.has_unfinished_requests():
        ends |= {output.request_id: output.outputs[0].token_ids for output in engine.step()}
    assert ends == {"running": long_ids(old), "waiting": long_ids(old), "queued": long_ids(new)}


def test_no_thread_sees_a_mix(llm, old, new):
    def search(llm):
        return llm.beam_search([PROMPT], BeamSearchParams(beam_width=2, max_tokens=5))

    def sample(llm):
        return llm.generate(PROMPT, SCORED, use_tqdm=False)[0].outputs

    def repeat(work):
        while not is_over.is_set():
            results[work].append(work(llm))

    results, is_over = {search: [], sample: []}, threading.Event()
    threads = [threading.Thread(target=repeat, args=(work,)) for work in results]
    for thread in threads:
        thread.start()
    for weights in (NEW, OLD, NEW):
        llm.update_weights(weights)
    is_over.set()
    for thread, (work, own) in zip(threads, results.items(), strict=True):
        thread.join()
        pure = [work(LLM(folder, **OPTIONS)) for folder in (old, new)]
        assert own
        assert all(result in pure for result in own)


def test_async_llm(old, new):
    async def last(outputs):
        return [output async for output in outputs][-1].outputs[0]

    async def run(llm):
        with pytest.raises(ModelError, match="lacks"):
            await llm.update_weights({})
        unread = llm.generate(PROMPT, LONG, "unread")  # for long enough that it is paused
        await anext(unread)
        await llm.update_weights(NEW)
        assert (await last(unread)).token_ids == long_ids(old)
        await llm.sleep(0, "keep")
        queued = asyncio.create_task(last(llm.generate(PROMPT, LONG, "queued")))
        assert (await llm.is_sleeping(), await llm.wake_up()) == (True, True)
        assert (await queued).token_ids == long_ids(new)
        await llm.sleep(2)
        with pytest.raises(HeadraceError, match="asleep"):
            await last(llm.generate(PROMPT, LONG, "refused"))
        await llm.check_health()
        await llm.wake_up()
        assert (await last(llm.generate(PROMPT, LONG, "awake"))).token_ids == long_ids(new)

    llm = AsyncLLM(EngineArgs(model=old, **OPTIONS))
    try:
        asyncio.run(run(llm))
    finally:
        llm.shutdown()


def test_a_transcript_is_of_one_set_of_weights(tmp_path):
    """Its windows are requests in turn, so an update could fall between two."""
    folder, sound = seeded_whisper.write_whisper(tmp_path), seeded_whisper.wav(seeded_whisper.babble("talk", 7))
    weights = {name: values / 2 for name, values in load_file(folder / "model.safetensors").items()}

    async def heard(llm, mode):
        """With an update after its first window."""
        transcription = Transcriber(llm.inputs, None).open("The sound", sound)
        async with contextlib.aclosing(run_async(llm, transcription, is_streamed=True)) as windows:
            await anext(windows)
            update = asyncio.create_task(llm.update_weights(weights, mode=mode))
            if mode == "abort":
                await update
            async for _ in windows:
                pass
        await update
        return transcription.result()

    async def run(llm):
        before = await llm.transcribe(sound)
        assert await heard(llm, "wait") == before != await llm.transcribe(sound)
        with pytest.raises(HeadraceError, match="aborted"):
            await heard(llm, "abort")

    llm = AsyncLLM(EngineArgs(model=folder, num_threads=1))
    try:
        asyncio.run(run(llm))
    finally:
        llm.shutdown()


def test_a_search_that_an_update_has_passed_fails(llm):
    with pytest.raises(HeadraceError, match="aborted"), llm._engine.controls.same_weights():
        llm.update_weights(NEW, mode="abort")


def test_the_example_learns(old):
    from policy_gradient import train

    settings = {"steps": 6, "group_size": 8, "max_tokens": 3, "learning_rate": 3e-3, "pattern": "^[a-zA-Z]"}
    rewards, gaps = zip(*train(old, **settings), strict=True)  # which itself compares rescoring with sampling
    assert rewards[-1] > rewards[0] + 0.3
    assert max(gaps) < 1e-3
