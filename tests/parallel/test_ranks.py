"""The life of ranks on one host, and impossible layouts."""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import transformers
from support.checkpoints import edit_tensors
from support.scoring import complete
from support.servers import Server, wait_for

from headrace import LLM, GenerationError, ModelError, OptionError, SamplingParams
from headrace.core import resources
from headrace.parallel import worker_pool

ENDLESS = SamplingParams(max_tokens=900, ignore_eos=True)


def ranks(parent=None):
    children = psutil.Process(parent).children(recursive=bool(parent))
    living = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    found = {json.loads(one.cmdline()[3])["rank"]: one for one in living if "local_worker" in " ".join(one.cmdline())}
    return [found[rank] for rank in sorted(found)]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 8}, "is 8, but .* has 6 query heads. .* are 6 and 1 or 4 and 2"),
        ({"pipeline_parallel_size": 4}, "is 4, but .* has 2 layers. .* are 1 and 2 or 2 and 2 or 4 and 1"),
        ({"pipeline_parallel_size": 2, "pipeline_layer_partition": [1, 2]}, "'1,2', but .* has 2 layers.* is '1,1'"),
        ({"pipeline_parallel_size": 3, "pipeline_layer_partition": "1,1"}, r"goes with pipeline_parallel_size=2"),
        ({"pipeline_parallel_size": 3, "pipeline_layer_partition": "1,1,1"}, "1 and 2 .*, without pipeline_layer_p"),
        ({"decode_context_parallel_size": 2}, "is 2, but it does not divide .* are 1 and 1 or 4 and 2"),
        ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "share each KV .* are 2 and 1 or 4 and 2"),
        ({"tensor_parallel_size": 6, "decode_context_parallel_size": 2}, "are 6 and 3 or 4 and 2"),
        ({"tensor_parallel_size": 4, "decode_context_parallel_size": 4}, r"are 4 and 2\."),
        ({"tensor_parallel_size": 8, "decode_context_parallel_size": 4}, "are 6, 1 and 3 or 4, 2 and 2"),
        ({"decode_context_parallel_size": 0}, "decode_context_parallel_size must be an integer from 1"),
        ({"pipeline_parallel_size": 2, "pipeline_layer_partition": "2,0"}, "each of the 2 stages"),
        ({"context_parallel_size": 0}, "context_parallel_size must be an integer from 1"),
        ({"context_parallel_size": 1000, "tensor_parallel_size": 2}, "product of the parallel sizes"),
        ({"tensor_parallel_size": 2, "backend": "reference"}, "backend must be"),
        ({"distributed_executor_backend": "mpi"}, "'mp', 'ray'"),
        ({"ray_address": "127.0.0.1:1"}, "'ray' when ray_address"),
    ],
)
def test_impossible_layouts_are_refused_from_the_config(qwen_copy, options, message):
    (qwen_copy / "model.safetensors").unlink()
    with pytest.raises(OptionError, match=message):
        LLM(qwen_copy, **options)


def test_a_model_in_memory_is_refused(tiny):
    with pytest.raises(OptionError, match="Save it"):
        LLM(transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen2")), tensor_parallel_size=2)


def test_a_fault_in_one_ranks_share_is_named(qwen_copy):
    edit_tensors(qwen_copy, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][-2].fill_(float("inf")))
    with pytest.raises(ModelError, match=r"Rank 1: model.layers.1.mlp.up_proj.weight has values that are not finite"):
        LLM(qwen_copy, tensor_parallel_size=2, quantization="int8")
    assert not ranks()


@pytest.mark.parametrize(
    ("sign", "message"),
    [(signal.SIGKILL, "Rank 2 has ended by signal 9"), (signal.SIGSTOP, "Rank 2 has stopped answering")],
)
def test_a_lost_rank_is_named_and_takes_the_others_with_it(tiny, monkeypatch, sign, message):
    llm = LLM(tiny("qwen2"), tensor_parallel_size=2, pipeline_parallel_size=2)
    monkeypatch.setattr(worker_pool, "SILENT_TICKS", 3)
    next(stream := llm.stream("A", ENDLESS))
    ranks()[2].send_signal(sign)
    for run in (lambda: list(stream), lambda: complete(llm, "B")):
        with pytest.raises(GenerationError, match=message):
            run()
    assert not ranks()


def test_the_server_names_a_lost_rank(tiny):
    with Server(tiny("qwen2"), "-tp", 2) as server:
        assert server.post("/v1/completions", prompt="A", max_tokens=3)["choices"]
        ranks(server.process.pid)[1].kill()
        wait_for(lambda: server.http.get("/health").status_code == 503)
        response = server.http.post("/v1/completions", json={"prompt": "A"})
        assert (response.status_code, "Rank 1 has ended" in response.text) == (503, True)


def test_an_exception_in_the_middle_of_a_message_ends_the_ranks(tiny, monkeypatch):
    llm = LLM(tiny("qwen2"), tensor_parallel_size=2)
    monkeypatch.setattr(worker_pool.WorkerPool, "_accept", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        complete(llm, "A")
    with pytest.raises(GenerationError, match="cut short by ZeroDivisionError"):
        complete(llm, "A")
    assert not ranks()


def test_a_forked_child_is_refused_and_standard_input_may_be_closed(tiny):
    script = (
        f"import os, headrace; os.close(0); llm = headrace.LLM({str(tiny('qwen2'))!r}, tensor_parallel_size=2)\n"
        "if os.fork(): os.wait()\n"
        "print(len(llm.generate('A', use_tqdm=False)))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, "from a forked process" in result.stderr) == (0, "1\n", True)


def test_ranks_are_bound_and_idle_and_end_with_their_llm(tiny):
    llm = LLM(tiny("qwen2"), pipeline_parallel_size=2)
    next(stream := llm.stream("A", ENDLESS))
    stream.close()
    assert complete(llm, "B") == complete(LLM(tiny("qwen2")), "B")
    first, second = (set(rank.cpu_affinity()) for rank in ranks())
    assert not first & second or sum(map(len, resources.cores_by_node())) == 1
    wait_for(lambda: all(rank.cpu_percent(0.2) == 0 for rank in ranks()))
    del llm, stream
    gc.collect()
    assert not ranks()


def test_nothing_outlives_a_killed_parent(tiny):
    """The script has no `__main__` guard, and its forked child holds the ranks' sockets open."""
    script = (
        f"import os, sys, headrace; llm = headrace.LLM({str(tiny('qwen2'))!r}, tensor_parallel_size=3)\n"
        "if not os.fork(): sys.stdin.read(); os._exit(0)\n"
        "print(flush=True)\n"
        "while True: llm.generate('A', use_tqdm=False)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = ranks(parent.pid)
        shared = {
            line.split(None, 5)[5]
            for one in workers
            for line in Path(f"/proc/{one.pid}/maps").read_text().splitlines()
            if "rw-s" in line
        }
        parent.kill()
        wait_for(lambda: all(map(has_ended, workers)))
    assert (len(workers), shared) == (3, {"/memfd:headrace (deleted)"})


def test_each_rank_has_its_own_packed_weights(tiny, tmp_path):
    def entries():
        LLM(tiny("qwen2"), tensor_parallel_size=2, quantization="int8", weight_cache_dir=tmp_path).close()
        return {(path.name, path.stat().st_ino) for path in tmp_path.iterdir()}

    first = entries()
    assert (len(first), entries()) == (2, first)


def test_cores_are_shared_by_numa_node(tmp_path, monkeypatch):
    for cpu in range(16):  # 8 cores of two processors, numbered in turn on two nodes
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        for name in ("topology", f"node{cpu % 2}"):
            (folder / name).mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    nodes = resources.cores_by_node(tmp_path)
    monkeypatch.setattr(resources, "cores_by_node", lambda *_: nodes)
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    assert worker_pool.share_cores(3) == [([0, 8, 2, 10], 2), ([4, 12, 6, 14], 2), ([1, 9, 3, 11, 5, 13, 7, 15], 4)]
    assert worker_pool.share_cores(9) == [([], 1)] * 9
