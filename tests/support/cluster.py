"""Two Ray nodes on this machine, and what must hold on them. tests/parallel/test_cluster.py runs it as a script.

It must be started under `ISOLATED`. With "namespaces", it puts the second node in a further network namespace.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from headrace import LLM, GenerationError, SamplingParams
from support.servers import Server, wait_for

RAY = str(Path(sys.executable).with_name("ray"))
# Namespaces that need no root. Whatever Ray starts in them can reach nothing else, and ends with them.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
PROMPTS = ["The channel that brings water to a wheel is called", "A", "In 1759 John Smeaton measured " * 6]
SETTINGS = {"temperature": 0.8, "seed": 3, "max_tokens": 8, "logprobs": 2}


def ip(*arguments, inside=()):
    subprocess.run([*inside, "ip", *map(str, arguments)], check=True)


class Cluster(contextlib.ExitStack):
    def __init__(self, namespaces):
        super().__init__()
        links = [name for name, link in psutil.net_if_stats().items() if link.isup]
        assert links == ["lo"], f"Ray could reach other hosts through {links}. Start this under ISOLATED."
        self.head, self.other = ("10.9.0.1", "10.9.0.2") if namespaces else ("127.0.0.2", "127.0.0.3")
        # Ray's head asks the clouds' metadata services even with its statistics off. This port refuses it.
        closed = self.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        proxy, direct = f"http://127.0.0.1:{closed.getsockname()[1]}", f"127.0.0.1,{self.head},{self.other}"
        for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": direct}.items():
            os.environ[name] = os.environ[name.upper()] = value
        os.environ |= {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_period_ms": "500",  # so that the head soon gives up on a killed node
            "RAY_TMPDIR": self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")),
        }
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.inside = []
        if namespaces:
            holder = self.start("unshare", "--net", "sleep", "infinity")
            wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
            self.inside = ["nsenter", "--net", "--target", str(holder.pid)]
            ip("link", "add", "near", "type", "veth", "peer", "name", "far", "netns", holder.pid)
            for name, address, inside in (("near", self.head, ()), ("far", self.other, self.inside)):
                ip("address", "add", f"{address}/24", "dev", name, inside=inside)
                for link in (name, "lo"):
                    ip("link", "set", link, "up", inside=inside)
        with socket.create_server((self.head, 0)) as free:
            self.address = f"{self.head}:{(port := free.getsockname()[1])}"
        self.start_node([], self.head, "--head", "--port", port, "--include-dashboard=false")
        self.start_other()

    def start(self, *command, **streams):
        process = psutil.Popen(list(map(str, command)), **streams)
        self.callback(kill, process)
        return process

    def start_node(self, inside, address, *flags):
        sizes = ["--num-cpus", 2, "--object-store-memory", 80 << 20, "--min-worker-port", 0, "--max-worker-port", 0]
        command = [*inside, RAY, "start", "--block", "--disable-usage-stats", "--node-ip-address", address]
        node = self.start(*command, *sizes, *flags, stdout=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": "1"})
        assert any(b"block forever" in line for line in node.stdout)
        return node

    def start_other(self):
        self.node = self.start_node(self.inside, self.other, "--address", self.address)

    def set_far_link(self, state):
        ip("link", "set", "far", state, inside=self.inside)

    def load(self, model, **layout):
        return LLM(model, distributed_executor_backend="ray", ray_address=self.address, kv_cache_tokens=2048, **layout)


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for one in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()


def outcomes(llm):
    results = llm.generate(PROMPTS, SamplingParams(**SETTINGS, prompt_logprobs=0), use_tqdm=False)
    return [(result.prompt_logprobs, result.outputs) for result in results]


def check_failure(llm, cause, rank):
    stream = llm.stream("A", SamplingParams(max_tokens=1000, ignore_eos=True))
    next(stream)
    cause()
    started = time.monotonic()
    with pytest.raises(GenerationError, match=rank) as caught:
        list(stream)
    print(f"After {(seconds := time.monotonic() - started):.1f} s: {caught.value}", flush=True)
    assert seconds < 30


def check_replicas(cluster, model, whole):
    with cluster.load(model, data_parallel_size=2) as llm:
        near, far = llm.stats()["replicas"]
        assert (near["host"], far["host"]) == (cluster.head, cluster.other)
        assert outcomes(llm) == outcomes(whole)
        assert all(own["num_generated_tokens"] for own in llm.stats()["replicas"])
        psutil.Process(far["pid"]).kill()
        assert outcomes(llm) == outcomes(whole)


def on_loopback(cluster, model, whole):
    """Each stage's tensor ranks meet in memory, and the stages through gloo."""
    check_replicas(cluster, model, whole)
    with cluster.load(model, pipeline_parallel_size=2, tensor_parallel_size=2) as llm:
        assert outcomes(llm) == outcomes(whole)
        check_failure(llm, lambda: kill(cluster.node), f"Rank [23], on {cluster.other}")


def in_namespaces(cluster, model, whole):
    flags = "--distributed-executor-backend", "ray", "--ray-address", cluster.address, "--kv-cache-tokens", 2048
    with Server(model, "-pp", 2, *flags) as server:
        choices = server.post("/v1/completions", prompt=PROMPTS, **SETTINGS)["choices"]
    for choice, (_, (output,)) in zip(choices, outcomes(whole), strict=True):
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        assert (choice["text"], choice["logprobs"]["token_logprobs"]) == (output.text, logprobs)
    with cluster.load(model, tensor_parallel_size=2) as llm:
        assert outcomes(llm) == outcomes(whole)
        check_failure(llm, lambda: kill(cluster.node), f"Rank 1, on {cluster.other}")
    import ray

    wait_for(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
    cluster.start_other()
    with cluster.load(model, pipeline_parallel_size=2) as llm:
        assert outcomes(llm) == outcomes(whole)
        check_failure(llm, lambda: cluster.set_far_link("down"), f"Rank 1, on {cluster.other}")


if __name__ == "__main__":
    network, model = sys.argv[1:]
    with Cluster(network == "namespaces") as cluster:
        (in_namespaces if network == "namespaces" else on_loopback)(cluster, model, LLM(model))
        print("All is as it should be.", flush=True)
        sys.modules["ray"].shutdown()
