"""Works out how much of a total budget, such as "24GiB total", is left for a step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from autoremat.budget import Budget
from autoremat.plan.footprint import Footprint

# Shares of the memory beside the weights, left to the allocator's fragmentation. With changing
# sizes, CUDA's allocator has been seen to fail on a device that was 88% full.
_USUAL_MARGIN = 0.2
_LEAST_MARGIN = 0.1

_CROWDED = 0.5  # of the aim. With changing sizes, fragmentation has taken 40% of a step's room
_LEAST_AIM = 0.25  # of what is left, however much the precautions ask for


@dataclass(frozen=True)
class Headroom:
    """What a total leaves for one step.

    A step is planned for `aim_bytes`, which keeps margins for fragmentation and the optimizer. If
    no plan fits that, it may take up to `utmost_bytes`, where the total itself is reached.
    """

    aim_bytes: int
    utmost_bytes: int
    footprint: Footprint
    crowding: Callable[[], None] | None = None
    """Makes the allocator ready for a step that nearly fills the device."""

    def prepare_for(self, peak_bytes: int) -> None:
        """Guard the allocator against fragmentation, if a step with this peak crowds it."""
        if self.crowding and peak_bytes > _CROWDED * self.aim_bytes:
            self.crowding()

    @classmethod
    def of(cls, footprint: Footprint, capacity_bytes: int, spare_bytes: int = 0) -> Headroom:
        """The headroom beside `footprint`. Its aim also leaves `spare_bytes` free."""
        assert footprint.total_bytes is not None
        utmost_bytes = max(1, footprint.total_bytes - footprint.held_bytes)
        safe_bytes = _less_margin(capacity_bytes, footprint.weight_bytes, _USUAL_MARGIN)
        aim_bytes = min(utmost_bytes, safe_bytes - footprint.held_bytes) - spare_bytes
        return cls(max(1, aim_bytes, int(_LEAST_AIM * utmost_bytes)), utmost_bytes, footprint)


def is_near_capacity(footprint: Footprint, capacity_bytes: int) -> bool:
    """Whether the total reaches into the usual margin for fragmentation."""
    safe_bytes = _less_margin(capacity_bytes, footprint.weight_bytes, _USUAL_MARGIN)
    return (footprint.total_bytes or 0) > safe_bytes


def total_bytes(budget: Budget, capacity_bytes: int, weight_bytes: int) -> int:
    """A total or "auto" in bytes, on a device where the process can hold `capacity_bytes`."""
    if budget.kind == "auto":
        return _less_margin(capacity_bytes, weight_bytes, _LEAST_MARGIN)
    if budget.amount <= 1:
        return int(budget.amount * capacity_bytes)
    return min(int(budget.amount), capacity_bytes)


def _less_margin(capacity_bytes: int, weight_bytes: int, margin: float) -> int:
    """The capacity less a margin on all but the weights, which cause no fragmentation."""
    return capacity_bytes - int(margin * max(0, capacity_bytes - weight_bytes))
