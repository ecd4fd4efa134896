"""Rooflines of the devices that can be planned for by name. Imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autoremat.budget import parse_budget


@dataclass(frozen=True)
class Roofline:
    """A kernel takes as long as its arithmetic or its memory traffic, whichever is slower."""

    name: str
    half_flops_per_second: float
    single_flops_per_second: float
    bytes_per_second: float
    memory_bytes: int | None = None
    """A GPU's own memory, less what its driver takes."""
    launch_seconds: float = 2e-6
    """What any kernel takes on the device."""
    host_seconds: float = 9e-6
    """What the host takes to launch one, during which the device runs the one before."""

    def seconds(self, flops: int, moved_bytes: int, half: bool) -> float:
        rate = self.half_flops_per_second if half else self.single_flops_per_second
        work_seconds = max(flops / rate, moved_bytes / self.bytes_per_second)
        return max(self.host_seconds, self.launch_seconds + work_seconds)


# Round sustained rates, below the data sheets' peaks. Plans depend only on their ratios.
ROOFLINES = {
    roofline.name.lower(): roofline
    for roofline in (
        Roofline("H200", 600e12, 45e12, 4.2e12, 139 << 30),
        Roofline("H100", 600e12, 45e12, 2.8e12, 78 << 30),
        Roofline("A100", 230e12, 17e12, 1.6e12, 78 << 30),
        Roofline("RTX4090", 150e12, 55e12, 0.9e12, 23 << 30),
        Roofline("T4", 40e12, 5e12, 0.25e12, 14 << 30),
        Roofline("CPU", 100e9, 100e9, 10e9, launch_seconds=5e-6, host_seconds=0.0),
    )
}


def roofline_named(name: str) -> Roofline:
    """A listed device, or one with other memory, as in `A100:40GiB`. Raises `ValueError`."""
    kind, sized, size = name.partition(":")
    roofline = ROOFLINES.get(kind.lower().replace(" ", ""))
    if roofline is None:
        known = ", ".join(roofline.name for roofline in ROOFLINES.values())
        raise ValueError(f"Unknown device {name!r}. The known devices are {known}.")
    if not sized:
        return roofline
    if not roofline.memory_bytes or (memory := parse_budget(size)).kind != "bytes":
        raise ValueError(f"Cannot read the device {name!r}. Name a GPU and a size: A100:40GiB.")
    return replace(roofline, name=f"{roofline.name}:{size}", memory_bytes=int(memory.amount))
