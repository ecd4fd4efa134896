"""Finds the schedule of one problem, for traced and recorded steps alike.

The solver knows nothing of transfers to the host. With `offload=True` it is asked for a schedule
with more room than there is, and transfers then have to close the gap. If they cannot, it is asked
again with less.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from autoremat.budget import format_bytes
from autoremat.cost.costs import Costs
from autoremat.offload.host import link_to_host
from autoremat.offload.transfers import Transfer, peak_with, plan_transfers
from autoremat.planning.planner import Planner
from autoremat.solve import Problem, Schedule, Solution
from autoremat.solve.simulate import simulate

_CREDITS = (1, 0.7, 0.5, 0.25, 0)  # shares of what transfers could hide, to count on in turn
_MOST_SOLVES = 4


@dataclass(frozen=True)
class Scheduled:
    """A solution with its transfers, which its peak allows for."""

    solution: Solution
    slack_bytes: int
    """What the step may need beyond that peak, the allocator's rounding included."""
    transfers: tuple[Transfer, ...] = ()

    @property
    def fits(self) -> bool:
        return self.solution.status != "over budget"


class Runtime:
    """The limits of what carries a schedule out. Generated code has none, and the tape has some."""

    movable: Container[int] | None = None
    """The tensors that can wait on the host, or None for all."""

    def feasible(self, schedule: Schedule) -> Schedule:
        """The nearest schedule that it can run."""
        return schedule

    def needed_bytes(self, problem: Problem, found: Scheduled) -> int:
        """A peak that it reaches with this schedule, and that the solver does not know of."""
        return 0

    def learn_more(self) -> bool:
        """Solve for further schedules, since no known one suits. False if there are no more."""
        return False


class Scheduler:
    """Turns the planner's solutions into schedules that a `Runtime` can run inside the budget.

    `slack_bytes` must stay free beside a schedule's peak, and `wished_bytes` should.
    """

    def __init__(self, planner: Planner, costs: Costs, offloads: bool, runtime: Runtime) -> None:
        self._planner, self._runtime = planner, runtime
        self._link = link_to_host(costs.device) if offloads and costs.measures else None
        self.solve_seconds = 0.0

    def capacity_bytes(self, problem: Problem) -> int:
        """The most that can leave the device during the forward pass."""
        return self._link.capacity_bytes(problem) if self._link else 0

    def slack_above(self, peak_bytes: int) -> int:
        """The slack that holds a schedule to this peak.

        A plan replaces the model's own checkpoints, and must not need more than they did.
        """
        return max(0, (self._planner.room_bytes() or 0) - peak_bytes)

    def solve(self, problem: Problem, slack_bytes: int, wished_bytes: int = 0) -> Scheduled:
        """The fastest schedule that fits, or else the smallest, marked as over the budget."""
        solve = functools.partial(self._solve, problem)
        if offloaded := self._offloaded(problem, max(slack_bytes, wished_bytes), solve):
            return offloaded
        for attempt in range(_MOST_SOLVES):
            solution = solve(max(slack_bytes, wished_bytes))
            if wished_bytes > slack_bytes:
                solution = self.reconsidered(problem, solution, slack_bytes)
            found, excess_bytes = self._judged(problem, self.plain(problem, solution, slack_bytes))
            if excess_bytes <= 0:
                return found
            slack_bytes = max(slack_bytes, self.slack_above(solution.peak_bytes))
            slack_bytes += excess_bytes << attempt
        return replace(found, solution=replace(found.solution, status="over budget"))

    def refit(self, problem: Problem, slack_bytes: int) -> Scheduled | None:
        """Like `solve`, among the schedules that other sizes were given. None if none fits."""
        known = functools.partial(self._known, problem)
        if offloaded := self._offloaded(problem, slack_bytes, known):
            return offloaded
        if (solution := known(slack_bytes)) is None:
            return None
        found, excess_bytes = self._judged(problem, self.plain(problem, solution, slack_bytes))
        return found if excess_bytes <= 0 else None

    def reconsidered(self, problem: Problem, solution: Solution, slack_bytes: int) -> Solution:
        """A solution that was over the budget with more slack, marked feasible if it fits now."""
        is_over = solution.status == "over budget"
        if is_over and any(self._planner.fitting(problem, [solution.schedule], slack_bytes)):
            return replace(solution, status="feasible")
        return solution

    def plain(self, problem: Problem, solution: Solution, slack_bytes: int = 0) -> Scheduled:
        """The solution as it will run, without transfers."""
        solution = self._as_run(problem, solution)
        rounding_bytes = self._planner.rounding_bytes(problem, solution.schedule)
        return Scheduled(solution, slack_bytes + rounding_bytes)

    def _solve(self, problem: Problem, slack_bytes: int) -> Solution:
        solution = self._planner.solve(problem, slack_bytes)
        self.solve_seconds += solution.solve_seconds
        return solution

    def _known(self, problem: Problem, slack_bytes: int) -> Solution | None:
        found = self._planner.refit(problem, slack_bytes)
        suits = found is not None and self._planner.is_snug(found, slack_bytes)
        if suits or not self._runtime.learn_more():
            return found
        return self._planner.refit(problem, slack_bytes)

    def _as_run(self, problem: Problem, solution: Solution) -> Solution:
        schedule = self._runtime.feasible(solution.schedule)
        if schedule == solution.schedule:
            return solution
        peak_bytes = simulate(problem, schedule).peak_bytes
        return replace(solution, schedule=schedule, peak_bytes=peak_bytes)

    def _judged(self, problem: Problem, found: Scheduled) -> tuple[Scheduled, int]:
        """`found`, and by how much the runtime's own needs make it miss the budget.

        Under "min", or if it is over the budget anyway, those needs become part of its slack.
        """
        solution, room_bytes = found.solution, self._planner.room_bytes()
        if not (peak_bytes := self._runtime.needed_bytes(problem, found)):
            return found, 0
        peak_bytes += self._planner.rounding_bytes(problem, solution.schedule)
        if room_bytes is not None and found.fits:
            return found, peak_bytes - room_bytes
        slack_bytes = max(found.slack_bytes, peak_bytes - solution.peak_bytes)
        return replace(found, slack_bytes=slack_bytes), 0

    def _offloaded(
        self, problem: Problem, slack_bytes: int, find: Callable[[int], Solution | None]
    ) -> Scheduled | None:
        """A schedule that `find` gives for less slack, with the transfers that make it fit."""
        credit_bytes = self.capacity_bytes(problem)
        slacks = (slack_bytes - int(share * credit_bytes) for share in _CREDITS if credit_bytes)
        for solution in filter(None, map(find, slacks)):
            if found := self._with_transfers(problem, self._as_run(problem, solution), slack_bytes):
                found, excess_bytes = self._judged(problem, found)
                if excess_bytes <= 0:
                    return found
        return None

    def _with_transfers(
        self, problem: Problem, solution: Solution, slack_bytes: int
    ) -> Scheduled | None:
        assert self._link is not None
        largest, schedule = self._planner.rounding.at_largest(problem), solution.schedule
        room_bytes = self._planner.room_bytes(slack_bytes)
        transfers = plan_transfers(largest, schedule, self._link, room_bytes, self._runtime.movable)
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
