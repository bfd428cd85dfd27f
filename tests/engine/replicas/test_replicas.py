"""Real replicas, through `LLM`, the server and `run-batch`."""

import contextlib
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import pinned, seeded, seeded_encoders
from support.commands import headrace
from support.servers import Server, wait_for
from support.workloads import outcomes

from headrace import (
    LLM,
    EngineArgs,
    EngineDeadError,
    GenerationError,
    HeadraceError,
    LLMEngine,
    OptionError,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
)

LONG = {"max_tokens": 60, "ignore_eos": True, "seed": 1, "logprobs": 1}
FLAGS = ("-dp", 2, "--kv-cache-tokens", 1024, "--num-threads", 1)


def write_model(folder):
    seeded.write_tokenizer(seeded.write_checkpoint(folder, pinned.QWEN2, seeded.tensors_of(pinned.QWEN2)))
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def solo(model):
    with pinned.load(model) as llm:
        yield llm


@pytest.fixture(scope="module")
def pair(model):
    with pinned.load(model, data_parallel_size=2) as llm:
        yield llm


@pytest.fixture
def without_torch(monkeypatch):
    """Or each replica would import it, to give a processor tensors."""
    monkeypatch.delitem(sys.modules, "torch", raising=False)


def pids(llm):
    """Once every replica is up."""
    return wait_for(lambda: all(found := [own["pid"] for own in llm.stats()["replicas"]]) and found)


def kill_all(processes):
    for pid in processes:
        os.kill(pid, signal.SIGKILL)


def test_results_are_one_engines_and_both_replicas_work(pair, solo):
    assert outcomes(pair) == outcomes(solo)
    assert pinned.generating(pair) == pinned.generating(solo)
    stats, counts = pair.stats(), [one for one in pair.get_metrics() if one.name == "vllm:generation_tokens"]
    assert [one.labels["engine"] for one in counts if one.value] == ["0", "1"]
    assert (stats["num_generated_tokens"], stats["kv_cache_tokens"]) == (sum(one.value for one in counts), 2048)


def test_a_bad_grammar_or_processor_is_refused_before_anything_runs(pair):
    lock = threading.Lock()
    for bad, message in (
        ({"structured_outputs": StructuredOutputsParams(regex="(")}, "cannot be used"),
        ({"logits_processors": ["no.such:name"]}, "cannot be made"),
        ({"logits_processors": [lambda output_ids, logits: lock and logits]}, "cannot be sent to a replica"),
    ):
        with pytest.raises(RequestError, match=message):
            pair.generate(["A", "B"], [SamplingParams(), SamplingParams(**bad)], use_tqdm=False)


@pytest.mark.usefixtures("without_torch")
def test_a_request_that_ends_two_replicas_fails_alone(pair, solo):
    def crash(output_ids, logits):
        return os._exit(3) if len(output_ids) == 3 else logits

    innocent = SamplingParams(**LONG)
    with pytest.raises(GenerationError, match=r"Prompt 0 .* ended two replicas.* with status 3") as caught:
        pair.generate(list("ABCDE"), [SamplingParams(logits_processors=[crash]), *[innocent] * 4], use_tqdm=False)
    failed, *others = caught.value.outputs
    assert len(failed.outputs[0].token_ids) == 3
    assert [one.outputs for one in others] == [one.outputs for one in solo.generate(list("BCDE"), innocent)]
    pids(pair)
    assert pair.stats()["num_restarts"] == 2


@pytest.mark.usefixtures("without_torch")
def test_requests_outlive_a_rank_of_their_split_replica(model, solo, tmp_path):
    def kill_a_rank_once(output_ids, logits):
        if len(output_ids) == 5 and not (tmp_path / "done").exists():
            (tmp_path / "done").touch()
            psutil.Process().children()[1].kill()
        return logits

    grammar = StructuredOutputsParams(regex="[a-z]{50}")
    others = [SamplingParams(**LONG, n=3, prompt_logprobs=0), SamplingParams(seed=2, n=3, structured_outputs=grammar)]
    with pinned.load(model, data_parallel_size=2, pipeline_parallel_size=2) as llm:
        moved = llm.generate(["A wheel"] * 3, [SamplingParams(**LONG, logits_processors=[kill_a_rank_once]), *others])
        assert llm.stats()["num_moved"] > 0
        processes = [psutil.Process(pid) for own in llm.stats()["replicas"] if (pid := own["pid"])]
    expected = solo.generate(["A wheel"] * 3, [SamplingParams(**LONG), *others])
    assert [(one.prompt_logprobs, one.outputs) for one in moved] == [
        (one.prompt_logprobs, one.outputs) for one in expected
    ]
    assert not any(process.is_running() for process in processes)
    with pytest.raises(EngineDeadError, match="shut down"):
        llm.generate("A")


def test_llm_engine_steps_and_aborts_while_every_replica_dies(model, solo):
    settings = SamplingParams(**LONG, n=2, prompt_logprobs=0, stop="never said")
    engine, results = LLMEngine(EngineArgs(str(model), kv_cache_tokens=1024, num_threads=1, data_parallel_size=2)), {}
    with contextlib.ExitStack() as stack:
        stack.callback(engine.shutdown)
        for pid in (processes := pids(engine)):
            os.kill(pid, signal.SIGSTOP)  # so that no request ends before they do
        for name in "ABC":
            engine.add_request(name, name, settings)
        assert engine.step() == []
        kill_all(processes)
        engine.abort_request("B")
        while engine.has_unfinished_requests():
            results |= {output.request_id: (output.prompt_logprobs, output.outputs) for output in engine.step()}
        assert [own["num_assigned"] for own in engine.stats()["replicas"]] == [0, 0]
    assert results == {one.prompt: (one.prompt_logprobs, one.outputs) for one in solo.generate(["A", "C"], settings)}


def test_pooling_waits_for_a_restart_and_refuses_changed_files(tmp_path):
    with pinned.load(folder := seeded_encoders.write_encoder(tmp_path, "bert"), data_parallel_size=2) as llm:
        expected = pinned.embedding(llm)
        kill_all(pids(llm))
        assert pinned.embedding(llm) == expected
        processes = pids(llm)
        seeded_encoders.write_encoder(folder, "roberta")
        kill_all(processes)
        with pytest.raises(HeadraceError, match=r"Every replica is down.* have changed since"):
            pinned.embedding(llm)


def test_the_server_moves_requests_and_answers_503_while_all_are_down(model, solo, tmp_path):
    (link := tmp_path / "model").symlink_to(model)
    expected = [output.text for output in solo.generate("A wheel", SamplingParams(**LONG, n=2))[0].outputs]
    with Server(link, *FLAGS) as server, ThreadPoolExecutor() as thread:

        def each(name):
            return sorted(server.metric(name, engine=str(index)) for index in range(2))

        (victim := psutil.Process(server.process.pid).children()[0]).suspend()  # so that its sequence cannot end
        asked = thread.submit(server.chunks, "/v1/completions", prompt="A wheel", **LONG, n=2)
        wait_for(lambda: each("generation_tokens_total")[1])
        with contextlib.suppress(psutil.NoSuchProcess):  # on a slow machine it has been ended for standing still
            victim.kill()
        choices = [choice for chunk in asked.result() for choice in chunk["choices"]]
        assert ["".join(one["text"] for one in choices if one["index"] == index) for index in range(2)] == expected
        wait_for(lambda: each("replica_up") == [1, 1] and each("replica_restarts_total") == [0, 1])
        assert each("replica_failovers_total") == [0, 1]

        link.unlink()  # so that none can start
        kill_all(one.pid for one in psutil.Process(server.process.pid).children())
        wait_for(lambda: each("replica_up") == [0, 0])
        for refused in (server.http.get("/health"), server.http.post("/v1/completions", json={"prompt": "A"})):
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert "Every replica is down" in refused.text
        link.symlink_to(model)
        wait_for(lambda: server.http.get("/health").status_code == 200)
        assert server.post("/v1/completions", prompt="A wheel", **LONG)["choices"][0]["text"] == expected[0]


def test_run_batch(model, solo, tmp_path):
    prompts = [f"Wheel {number}" for number in range(6)]
    lines = [{"custom_id": one, "url": "/v1/completions", "body": {"prompt": one, **LONG}} for one in prompts]
    (tmp_path / "in").write_text("\n".join(json.dumps(line | {"method": "POST"}) for line in lines))
    status, output, _ = headrace("run-batch", "--model", model, "-i", tmp_path / "in", "-o", "-", *FLAGS)
    texts = [json.loads(line)["response"]["body"]["choices"][0]["text"] for line in output.splitlines()]
    assert (status, texts) == (0, [one.outputs[0].text for one in solo.generate(prompts, SamplingParams(**LONG))])


def test_bad_options_and_failed_loads(model):
    for name, value in (("data_parallel_size", 0), ("data_parallel_size", "2"), ("data_parallel_backend", "mpi")):
        with pytest.raises(OptionError, match=name):
            LLM(model, **{name: value})
    children = set(psutil.Process().children())
    with pytest.raises(OptionError, match="kv_cache_tokens=200000000 needs"):
        LLM(model, data_parallel_size=2, kv_cache_tokens=200_000_000)
    wait_for(lambda: set(psutil.Process().children()) <= children)
