"""How much memory this process may still take, inside a container or a batch job."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CONTROL_GROUPS = Path("/sys/fs/cgroup")
# By controller, which is blank in version 2: the limit, the usage, and the cache within it.
_ACCOUNTS = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory() -> float:
    """Bytes: the least of what the machine, each control group and a SLURM job have left."""
    return max(0, min(psutil.virtual_memory().available, *_left_in_groups(), _left_in_slurm_job()))


def _left_in_groups() -> Iterator[int]:
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _ACCOUNTS:
            continue
        limit, usage, cache = _ACCOUNTS[controller]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):  # a limit on any parent binds too
            folder = CONTROL_GROUPS / controller / level
            try:
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # not visible from here, or the limit is "max"
                continue
            yield left + int(counts.get(cache, 0))


def _left_in_slurm_job() -> float:
    def setting(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdigit() else 0

    megabytes = setting("MEM_PER_NODE") or setting("MEM_PER_CPU") * setting("CPUS_ON_NODE")
    return megabytes * 2**20 - psutil.Process().memory_info().rss if megabytes else float("inf")
