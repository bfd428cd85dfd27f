"""The threads that each kind of host gets, from files laid out as its /sys and /proc are."""

import os

import pytest
from support.hosts import write_tree

from headrace.core import topology
from headrace.core.topology import Threads, Topology, processor_name

CPU = "sys/devices/system/cpu/cpu"


def cores(first, count, *, sibling=0, step=1, node=0, cache="all", capacity=None):
    """`sibling` is the distance from a core's first processor to its second."""
    files = {}
    for cpu in range(first, first + count * step, step):
        siblings = [cpu, cpu + sibling] if sibling else [cpu]
        for one in siblings:
            files[f"{CPU}{one}/topology/thread_siblings_list"] = ",".join(map(str, siblings)) + "\n"
            files[f"{CPU}{one}/node{node}/cpulist"] = ""
            files[f"{CPU}{one}/cache/index3/shared_cpu_list"] = f"{cache}\n"
            if capacity:
                files[f"{CPU}{one}/cpu_capacity"] = f"{capacity}\n"
    return files


def hybrid(num_fast, num_slow):
    atoms = {"sys/devices/cpu_atom/cpus": f"{2 * num_fast}-{2 * num_fast + num_slow - 1}\n"}
    return cores(0, num_fast, sibling=1, step=2) | cores(2 * num_fast, num_slow) | atoms


def quota(microseconds):
    return {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": f"{microseconds} 100000\n"}


XEON = cores(0, 40, sibling=80) | cores(40, 40, sibling=80, node=1, cache="second")
EPYC = {name: text for ccd in range(12) for name, text in cores(8 * ccd, 8, sibling=96, cache=ccd).items()}
# The files, the processors in the affinity mask, the threads for prefill and decode, and those of each node.
HOSTS = {
    "Core i9-13900K": (hybrid(8, 16), range(32), (24, 8), []),
    "Core i7-1255U": (hybrid(2, 8), range(12), (10, 10), []),
    "a mask of efficiency cores": (hybrid(8, 16), range(16, 24), (8, 8), []),
    "two Xeon 8380": (XEON, range(160), (80, 64), [40, 40]),
    "a mask of one socket": (XEON, range(40, 80), (40, 32), []),
    "a mask of unequal parts": (XEON, range(34, 42), (8, 8), [6, 2]),
    "EPYC 9654": (EPYC, range(192), (96, 48), []),
    "Graviton 3": (cores(0, 64, capacity=1024), range(64), (64, 32), []),
    "RK3588": (cores(0, 4, capacity=414) | cores(4, 4, capacity=1024), range(8), (8, 4), []),
    "a quota of 6.5 cores": (XEON | quota(650000), range(160), (6, 6), [3, 3]),
    "a quota of 2 cores": (XEON | quota(200000), range(160), (2, 2), []),
    "no /sys": ({}, range(6), (6, 6), []),
    "a garbled /sys": (
        cores(0, 4, capacity="²") | {"sys/devices/cpu_atom/cpus": "-,x", "proc/self/cgroup": "?\n"},
        range(4),
        (4, 4),
        [],
    ),
}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    made = {}

    def root_of(files):
        if id(files) not in made:
            made[id(files)] = write_tree(tmp_path_factory.mktemp("host"), files)
        return made[id(files)]

    return root_of


@pytest.mark.parametrize("name", HOSTS)
def test_each_host_gets_its_threads(name, roots, monkeypatch):
    files, mask, threads, node_threads = HOSTS[name]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)
    host = Topology.read(roots(files))
    nodes = host.nodes_for(host.threads().prefill)
    assert host.threads() == Threads(*threads)
    assert [count for _, count in nodes] == node_threads
    # A node's threads may use all of its processors, so two engines are never held to the same few.
    assert sorted(cpu for cpus, _ in nodes for cpu in cpus) == (list(mask) if nodes else [])


def test_apple_silicon_decodes_on_its_performance_cores(tmp_path, monkeypatch):
    values = {"hw.perflevel0.physicalcpu": "8", "hw.perflevel0.name": "Performance"}
    values |= {"hw.perflevel1.physicalcpu": "4", "hw.perflevel1.name": "Efficiency"}
    monkeypatch.setattr(topology, "_sysctl", lambda: values | {"machdep.cpu.brand_string": "Apple M2 Max"})
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 12)
    assert Topology.read(tmp_path).threads() == Threads(12, 8)
    assert processor_name(tmp_path) == "Apple M2 Max"


def test_a_refused_affinity_mask_leaves_the_count_of_cores(tmp_path, monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_getaffinity", refuse, raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 3)
    assert Topology.read(tmp_path).threads() == Threads(3, 3)


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        ("cpu family\t: 26\nmodel\t\t: 2\nmodel name\t: AMD  EPYC\n\nmodel\t: 9\n", "AMD EPYC (family 26, model 2)"),
        ("processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n", "Arm Neoverse V1"),
        ("CPU implementer\t: 0xc0\nCPU part\t: 0xac3\n", "Arm (implementer 0xc0, part 0xac3)"),
        ("", "an unknown "),
    ],
)
def test_the_processor_is_named(cpuinfo, name, tmp_path):
    assert processor_name(write_tree(tmp_path, {"proc/cpuinfo": cpuinfo})).startswith(name)
