"""Combines recomputation with transfers to the host, for traced and recorded steps alike.

The solver knows nothing of transfers. It is asked for a schedule with more room than there is, and
transfers then have to close the gap. If they cannot, it is asked again with less.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from autoremat.budget import format_bytes
from autoremat.cost.costs import Costs
from autoremat.offload.host import link_to_host
from autoremat.offload.transfers import Transfer, peak_with, plan_transfers
from autoremat.planning.planner import Planner
from autoremat.solve import Problem, Solution

_CREDITS = (1, 0.7, 0.5, 0.25, 0)  # shares of what transfers could hide, to count on in turn


@dataclass(frozen=True)
class Scheduled:
    """A solution with its transfers, which its peak allows for."""

    solution: Solution
    slack_bytes: int
    """What the step may need beyond that peak, the allocator's rounding included."""
    transfers: tuple[Transfer, ...] = ()


class Offloader:
    """Does nothing unless it is `wanted`, and the device's memory is not the host's."""

    def __init__(self, planner: Planner, costs: Costs, wanted: bool) -> None:
        self._planner = planner
        self._link = link_to_host(costs.device) if wanted and costs.measures else None

    def capacity_bytes(self, problem: Problem) -> int:
        """The most that can leave the device during the forward pass."""
        return self._link.capacity_bytes(problem) if self._link else 0

    def looser_slacks(self, problem: Problem, slack_bytes: int) -> list[int]:
        """The slacks to solve for in turn, until `added_to` accepts a solution."""
        credit_bytes = self.capacity_bytes(problem)
        return [slack_bytes - int(share * credit_bytes) for share in _CREDITS if credit_bytes]

    def added_to(
        self,
        problem: Problem,
        solution: Solution,
        slack_bytes: int,
        movable: Container[int] | None = None,
    ) -> Scheduled | None:
        """The solution with transfers of `movable` tensors, or of any, if it then fits."""
        assert self._link is not None
        largest, schedule = self._planner.rounding.at_largest(problem), solution.schedule
        room_bytes = self._planner.room_bytes(slack_bytes)
        transfers = plan_transfers(largest, schedule, self._link, room_bytes, movable)
        most_bytes = peak_with(largest, schedule, transfers)
        if room_bytes is not None and most_bytes > room_bytes:
            return None
        peak_bytes = peak_with(problem, schedule, transfers)
        solution = replace(solution, peak_bytes=peak_bytes, status="feasible")
        return Scheduled(solution, slack_bytes + most_bytes - peak_bytes, transfers)


def offload_notes(problem: Problem, transfers: Sequence[Transfer]) -> list[str]:
    sizes = [problem.tensor_bytes[transfer.tensor] for transfer in transfers]
    note = f"{len(sizes)} saved tensors, {format_bytes(sum(sizes))}, wait in pinned host memory."
    return [note] if sizes else []
