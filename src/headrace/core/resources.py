"""The cores and memory that this process may really use."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")


@dataclass(frozen=True)
class Allotment:
    """A replica's share, since the others on its host load at the same time."""

    num_cores: int
    memory_bytes: int
    ray_nodes: tuple[str, ...] = ()  # the ids of those that its ranks may use, if they span several


allotment: Allotment | None = None


def allot(share: Allotment) -> None:
    """From now on this process takes no more than that to be there."""
    global allotment
    allotment = share


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores within the affinity mask, and no more than the cgroup's quota pays for in full."""
    counts = [_physical_cores(root), *([allotment.num_cores] if allotment else [])]
    for folder in _cgroup_folders(root, "cpu"):
        quota = read_numbers(folder / "cpu.max") or read_numbers(folder / "cpu.cfs_quota_us") + read_numbers(
            folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and min(quota) > 0:
            counts.append(quota[0] // quota[1])
    return max(1, min(counts))


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be committed without swapping or meeting a cgroup or address-space limit."""
    import psutil

    amounts = [psutil.virtual_memory().available, *([allotment.memory_bytes] if allotment else [])]
    for folder in _cgroup_folders(root, "memory"):
        used = sum(read_numbers(folder / "memory.current") or read_numbers(folder / "memory.usage_in_bytes"))
        statistics = dict(line.partition(" ")[::2] for line in read_text(folder / "memory.stat").splitlines())
        for kind in ("active_file", "inactive_file"):  # the page cache gives way
            used -= int(statistics.get(f"total_{kind}", statistics.get(kind, 0)))
        amounts += [limit - max(0, used) for limit in _memory_limits(folder)]
    amounts += [limit - psutil.Process().memory_info().vms for limit in _address_space_limits()]
    return max(0, int(min(amounts)))


def total_memory(root: Path = ROOT) -> int:
    """What `available_memory` would give if nothing were running."""
    import psutil

    limits = [limit for folder in _cgroup_folders(root, "memory") for limit in _memory_limits(folder)]
    return int(min([psutil.virtual_memory().total, *limits, *_address_space_limits()]))


def count_memory_kills(root: Path = ROOT) -> int:
    """The processes that Linux has ended for lack of memory since it started."""
    return int(
        dict(line.partition(" ")[::2] for line in read_text(root / "proc/vmstat").splitlines()).get("oom_kill", 0)
    )


def _memory_limits(cgroup: Path) -> list[int]:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    return [limit for name in names for limit in read_numbers(cgroup / name)]


def _address_space_limits() -> list[int]:
    import psutil

    if not hasattr(psutil, "RLIMIT_AS"):
        return []
    limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return [] if limit == psutil.RLIM_INFINITY else [limit]


def format_bytes(num_bytes: float) -> str:
    if 0 < num_bytes < 1e6:
        return f"{max(1, num_bytes / 1e3):.0f} kB"
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


def cores_by_node(root: Path = ROOT) -> list[list[list[int]]]:
    """The processors of each physical core in the affinity mask, by NUMA node. Empty if the system has no masks."""
    nodes: dict[str, dict[str, list[int]]] = {}
    for cpu in _allowed_cpus():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        cores = nodes.setdefault(next(iter(glob.glob("node[0-9]*", root_dir=folder)), ""), {})
        cores.setdefault(read_text(folder / "topology/thread_siblings_list") or str(cpu), []).append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def _allowed_cpus() -> list[int]:
    try:
        return sorted(os.sched_getaffinity(0))
    except (AttributeError, OSError):  # macOS has no masks, and a sandbox may refuse the call
        return []


def _physical_cores(root: Path) -> int:
    if nodes := cores_by_node(root):
        return sum(map(len, nodes))
    import psutil

    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version. A container sees its own as the top."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_numbers(path: Path) -> list[int]:
    """Empty for a missing file, and for "max" or -1, which mean no limit."""
    words = read_text(path).split()
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []
