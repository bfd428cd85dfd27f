"""The facts of this machine that bear on speed. None of them names a user, a host or a path."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from headrace import __version__
from headrace.backends.cpu import _native
from headrace.backends.cpu.instruction_sets import choose_isa
from headrace.core import resources
from headrace.core.topology import Threads, Topology, processor_name


@dataclass(frozen=True)
class Machine:
    headrace: str
    python: str
    system: str
    processor: str
    isa: str
    usable_isas: list[str]
    num_cores: int  # physical ones, in the affinity mask
    num_efficiency_cores: int
    num_numa_nodes: int
    num_last_level_caches: int
    threads: Threads
    load_average: float  # over the last minute
    memory_bytes: int
    available_memory_bytes: int
    huge_pages: str

    @classmethod
    def describe(cls) -> "Machine":
        topology = Topology.read()
        # Whoever builds a kernel may put any name after its version.
        version = re.findall(r"^[0-9.]*[0-9]", platform.release())
        huge_pages = resources.read_text(Path("/sys/kernel/mm/transparent_hugepage/enabled"))
        return cls(
            headrace=__version__,
            python=platform.python_version(),
            system=" ".join([platform.system(), *version, platform.machine()]),
            processor=processor_name(),
            isa=choose_isa(),
            usable_isas=_native.supported_isas(),
            num_cores=len(topology.cores),
            num_efficiency_cores=sum(core.is_slow for core in topology.cores),
            num_numa_nodes=len({core.node for core in topology.cores}),
            num_last_level_caches=len({core.cache for core in topology.cores}),
            threads=topology.threads(),
            load_average=round(psutil.getloadavg()[0], 2),
            memory_bytes=psutil.virtual_memory().total,
            available_memory_bytes=resources.available_memory(),
            huge_pages=next(iter(re.findall(r"\[(\w+)\]", huge_pages)), "unknown"),
        )
