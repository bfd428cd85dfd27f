"""The cores and memory that this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores within the affinity mask, and no more than the cgroup's quota pays for in full."""
    counts = [_physical_cores(root)]
    for folder in _cgroup_folders(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us") + _numbers(
            folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and min(quota) > 0:
            counts.append(quota[0] // quota[1])
    return max(1, min(counts))


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be committed without swapping or meeting a cgroup or address-space limit."""
    import psutil

    amounts = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        used = sum(_numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes"))
        statistics = dict(line.partition(" ")[::2] for line in _read(folder / "memory.stat").splitlines())
        for kind in ("active_file", "inactive_file"):  # the page cache gives way
            used -= int(statistics.get(f"total_{kind}", statistics.get(kind, 0)))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            amounts += [limit - max(0, used) for limit in _numbers(folder / name)]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            amounts.append(limit - process.memory_info().vms)
    return max(0, int(min(amounts)))


def format_bytes(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.0f} MB"


def cores_by_node(root: Path = _ROOT) -> list[list[list[int]]]:
    """The processors of each physical core in the affinity mask, by NUMA node. Empty if the system has no masks."""
    nodes: dict[str, dict[str, list[int]]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ():
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        cores = nodes.setdefault(next((path.name for path in folder.glob("node*")), ""), {})
        cores.setdefault(_read(folder / "topology/thread_siblings_list") or str(cpu), []).append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def _physical_cores(root: Path) -> int:
    if nodes := cores_by_node(root):
        return sum(map(len, nodes))
    import psutil

    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version. A container sees its own as the top."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for level in (own, *own.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Empty for a missing file, and for "max" or -1, which mean no limit."""
    words = _read(path).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
