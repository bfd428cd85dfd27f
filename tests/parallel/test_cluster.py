"""Ranks on a Ray cluster."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.checkpoints import SMOL
from support.cluster import ISOLATED

from headrace import LLM, OptionError
from headrace.parallel.layout import Layout
from headrace.parallel.ray_pool import place


def works(*command):
    return all(map(shutil.which, ("unshare", "ip", "nsenter"))) and not subprocess.run([*ISOLATED, *command]).returncode


def run_scenario(network, model):
    command = [*ISOLATED, sys.executable, "-m", "support.cluster", network, model]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "HEADRACE_LOG_LEVEL": "INFO"}
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, timeout=600)
    print(result.stdout)
    assert (result.returncode, "All is as it should be." in result.stdout) == (0, True)


def test_on_loopback(tiny):
    if not works("true"):
        pytest.skip("Ray reaches for outside addresses, and this user cannot make network namespaces to keep it in")
    run_scenario("loopback", tiny("qwen2"))


def test_in_two_namespaces(real):
    if not works("ip", "link", "add", "near", "type", "veth", "peer", "name", "far"):
        pytest.skip("this user cannot make network namespaces, or iproute2 is missing")
    run_scenario("namespaces", real(SMOL))


def test_no_cluster_at_the_address(tiny):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(OptionError, match=f"Cannot join a Ray cluster at '{address}'.*ray start"):
            LLM(tiny("qwen2"), tensor_parallel_size=2, distributed_executor_backend="ray", ray_address=address)


@pytest.mark.parametrize(
    ("num_stages", "tensor_size", "num_hosts", "sizes"),
    [(2, 2, 2, [2, 2]), (2, 2, 3, [2, 2]), (2, 2, 9, [1] * 4), (4, 2, 3, [4, 2, 2]), (1, 3, 2, [2, 1]), (2, 2, 1, [4])],
)
def test_tensor_groups_stay_on_one_host_where_they_can(num_stages, tensor_size, num_hosts, sizes):
    assert list(map(len, place(Layout(num_stages, 1, tensor_size), num_hosts))) == sizes
