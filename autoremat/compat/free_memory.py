"""How much more this process can allocate."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By controller, which is unnamed in version 2: the limit, the use, and the page cache within that.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return min([psutil.virtual_memory().available, *_container_free_bytes()])
    free, total = torch.accelerator.get_memory_info(device)
    backend = torch.get_device_module(device)
    allowed = int(total * backend.get_per_process_memory_fraction(device.index))
    reachable = min(free + torch.accelerator.memory_reserved(device), allowed)
    return reachable - torch.accelerator.memory_allocated(device)


def _container_free_bytes() -> Iterator[int]:
    """What each control group above this process leaves. The system's own figures ignore them."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, use, cache = _CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for folder in (_CGROUPS / controller / each for each in (group, *group.parents)):
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ) != "max":
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(most) - int((folder / use).read_text()) + int(statistics.get(cache, 0))
