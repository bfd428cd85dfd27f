"""How this host's cores are arranged, and the threads that follow from that. docs/threads.md gives the reasons."""

import platform
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from headrace.core import resources
from headrace.core.resources import ROOT, read_numbers, read_text

_SLOW_CAPACITY = 0.75  # of the fastest core's, below which a core counts as an efficiency core
_ENOUGH_FAST_CORES = 4  # to saturate a laptop's memory
_DECODE_THREADS_OF_A_NODE = 32
_DECODE_THREADS_OF_A_CACHE = 4  # on a processor made of chiplets, each of which has its own link to memory
_LEAST_THREADS_OF_A_NODE = 2

_ARM_CORES = {
    "0xd08": "Cortex-A72",
    "0xd0b": "Cortex-A76",
    "0xd0c": "Neoverse N1",
    "0xd40": "Neoverse V1",
    "0xd49": "Neoverse N2",
    "0xd4f": "Neoverse V2",
    "0xd84": "Neoverse V3",
    "0xd8e": "Neoverse N3",
}


@dataclass(frozen=True)
class Core:
    cpus: tuple[int, ...]  # its hardware threads in the affinity mask, if the system has masks
    node: int = 0
    cache: str = ""  # names its last-level cache
    is_slow: bool = False


@dataclass(frozen=True)
class Threads:
    prefill: int
    decode: int


@dataclass(frozen=True)
class Topology:
    """The physical cores that this process may run on. Whatever cannot be read is taken to be uniform."""

    cores: tuple[Core, ...]
    num_usable: int  # which the cgroup's quota may make fewer

    @classmethod
    def read(cls, root: Path = ROOT) -> "Topology":
        num_usable = resources.usable_cores(root)
        cores = _linux_cores(root) or _apple_cores(_sysctl()) or [Core(())] * num_usable
        return cls(tuple(cores), num_usable)

    def threads(self) -> Threads:
        """Prefill is bound by multiplies, so it takes every core. Decode takes those that can add bandwidth."""
        fast = [core for core in self.cores if not core.is_slow]
        cores = fast if len(fast) >= _ENOUGH_FAST_CORES else self.cores
        num_decode = 0
        for node, num_cores in Counter(core.node for core in cores).items():
            num_caches = len({core.cache for core in cores if core.node == node})
            num_decode += min(num_cores, max(_DECODE_THREADS_OF_A_NODE, _DECODE_THREADS_OF_A_CACHE * num_caches))
        return Threads(self.num_usable, min(self.num_usable, num_decode))

    def nodes_for(self, num_threads: int) -> list[tuple[list[int], int]]:
        """Each NUMA node's processors and threads, or nothing if there is no placing to do.

        Every node gets threads in proportion to its cores, so engines that share a host do not crowd into one node.
        """
        sizes = Counter(core.node for core in self.cores)
        if len(sizes) < 2 or num_threads < _LEAST_THREADS_OF_A_NODE * len(sizes):
            return []
        counts = Counter(self.cores[thread * len(self.cores) // num_threads].node for thread in range(num_threads))
        return [
            ([cpu for core in self.cores if core.node == node for cpu in core.cpus], counts[node]) for node in sizes
        ]


def processor_name(root: Path = ROOT) -> str:
    """As its maker names it. Virtual machines often hide the model, so an x86's family and model numbers follow."""
    fields: dict[str, str] = {}
    for line in read_text(root / "proc/cpuinfo").splitlines():
        name, _, value = line.partition(":")
        fields.setdefault(name.strip(), " ".join(value.split()))
    if part := fields.get("CPU part"):
        maker = fields.get("CPU implementer")
        is_known = maker == "0x41" and part in _ARM_CORES
        return f"Arm {_ARM_CORES[part]}" if is_known else f"Arm (implementer {maker}, part {part})"
    if fields.keys() >= {"model name", "cpu family", "model"}:
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return _sysctl().get("machdep.cpu.brand_string") or f"an unknown {platform.machine()} processor"


def _linux_cores(root: Path) -> list[Core]:
    """In the order of their nodes."""
    found = [(node, cpus) for node, cores in enumerate(resources.cores_by_node(root)) for cpus in cores]
    folders = [root / f"sys/devices/system/cpu/cpu{cpus[0]}" for _, cpus in found]
    capacities = [sum(read_numbers(folder / "cpu_capacity")) for folder in folders]
    slow_below = _SLOW_CAPACITY * max(capacities, default=0)
    atoms = _ranges(read_text(root / "sys/devices/cpu_atom/cpus"))
    return [
        Core(
            tuple(cpus),
            node,
            read_text(folder / "cache/index3/shared_cpu_list").strip(),
            0 < capacity < slow_below or any(cpus[0] in run for run in atoms),
        )
        for (node, cpus), folder, capacity in zip(found, folders, capacities, strict=True)
    ]


def _ranges(cpu_list: str) -> list[range]:
    """Of a list such as "0-3,8"."""
    runs = re.findall(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", cpu_list)
    return [range(int(first), int(last or first) + 1) for first, last in runs]


def _apple_cores(values: Mapping[str, str]) -> list[Core]:
    cores: list[Core] = []
    for level in range(3):
        count, name = (values.get(f"hw.perflevel{level}.{key}", "") for key in ("physicalcpu", "name"))
        cores += [Core((), is_slow=name == "Efficiency")] * (int(count) if count.isdecimal() else 0)
    return cores


def _sysctl() -> dict[str, str]:
    """What macOS says of its processor."""
    if sys.platform != "darwin":
        return {}
    try:
        listing = subprocess.run(["/usr/sbin/sysctl", "hw", "machdep.cpu"], capture_output=True, text=True).stdout
    except OSError:
        return {}
    return dict(line.partition(": ")[::2] for line in listing.splitlines())
