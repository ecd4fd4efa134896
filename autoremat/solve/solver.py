"""The least added time within a memory budget.

Variables. A schedule runs every op at least once. Any op may run again at any point, and may move,
as far as the `Problem` allows. One simulator judges every schedule (`simulate`).

Objective. The seconds of all recomputed ops, such that what is held fits the budget at each step.

A first plan keeps the ops in order. The forward pass is cut into blocks (`blocks`, `chain`), and
each short run of blocks gets options: schedules that trade time for the bytes kept until backward
and for the run's own peaks (`options`). Dynamic programming picks options, and the segments that
keep only their inputs and are gone over again (`moves`, `nesting`). Local search then drops or
keeps single tensors in either pass (`polish`), and a floor may make long skips again (`skips`).

CP-SAT improves on that plan, with one model (`model`). On a small graph it is offered every op in
every place (`exact`). On a large one it is offered a few runs around the peak, again and again
(`neighbourhoods`). A plan is called optimal only if it meets a bound that holds for all schedules
(`exact`, `timebound`).

Every limit counts work and not time, so a problem and a time limit always get the same plan.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from autoremat.solve.bound import lower_bound_bytes
from autoremat.solve.drops import Candidate
from autoremat.solve.graph import Graph
from autoremat.solve.problem import Problem, Solution
from autoremat.solve.refinement import STEPS_PER_PEAK, Refinement
from autoremat.solve.simulate import unplanned

if TYPE_CHECKING:
    from autoremat.solve.search import Search
    from autoremat.solve.timebound import TimeBound

DEFAULT_TIME_LIMIT_SECONDS = 5.0
_WORK_SHARE = 0.4
"""CP-SAT's share of the time limit. A budget that it misses also needs the floor, for as much."""
_LEAST_WORK_SECONDS = 0.02


def quick_limit_seconds(problem: Problem) -> float:
    """A time limit for when a user waits on many solves: one step's time, up to half a second.

    A problem with `reruns_from` gets too little for CP-SAT. It comes from a recorded step, which
    puts each recomputation off until a saved tensor is read, wherever CP-SAT has placed it.
    """
    seconds = 0.0 if problem.reruns_from else sum(op.seconds for op in problem.ops)
    return min(max(seconds, 1e-3), 0.5)


class Solver:
    """Plans one problem for any number of budgets, keeping its options between them.

    CP-SAT gets no plan that is within `tolerance` of the bound, as a share of the step's time.
    OR-Tools is slow to import, so the modules that use it are imported when they are needed.
    """

    def __init__(self, problem: Problem, tolerance: float = 0.0) -> None:
        self._tolerance = tolerance
        self._graph = graph = Graph(problem)
        self._fastest = Candidate(graph, graph.settled(unplanned(problem)))
        self._floors: dict[float, Refinement] = {}

    def solve(
        self, budget_bytes: int | None, time_limit_seconds: float = DEFAULT_TIME_LIMIT_SECONDS
    ) -> Solution:
        """The fastest plan found within the budget; for `None`, or if none fits, the floor.

        The floor is the lowest peak found, except that the last 1% of it is not bought with more
        than a tenth of the step's time. Any budget from the floor up gets a plan, under the same
        time limit. That limit is turned into an amount of work for CP-SAT, and a plan is returned
        however small it is.
        """
        if not 0 < time_limit_seconds < math.inf:
            raise ValueError(f"the time limit must be a positive number, not {time_limit_seconds}")
        started = time.perf_counter()
        found = self._find(budget_bytes, _WORK_SHARE * time_limit_seconds)
        plan, optimal = found.plan, found.is_settled(found.plan.peak_bytes)
        status: Literal["optimal", "feasible", "over budget"]
        status = "optimal" if optimal else "feasible"
        if budget_bytes is not None and plan.peak_bytes > budget_bytes:
            status = "over budget"
        bound = plan.extra_seconds if optimal else found.bound_seconds
        elapsed = time.perf_counter() - started
        return Solution(plan.schedule, plan.peak_bytes, plan.extra_seconds, status, bound, elapsed)

    def _find(self, budget_bytes: int | None, work_seconds: float) -> Refinement:
        fastest = self._fastest
        fits = budget_bytes is not None and fastest.peak_bytes <= budget_bytes
        if fits or fastest.peak_bytes <= self._lower_bound_bytes:
            return Refinement(fastest, 0.0, 0, fastest.extra_seconds)
        if budget_bytes is None or budget_bytes < self._lower_bound_bytes:
            return self._floor(work_seconds)
        found = self._refined(self._search.within(budget_bytes), budget_bytes, work_seconds)
        if found.plan.peak_bytes <= budget_bytes:
            return found
        floor = self._floor(work_seconds)
        if floor.plan.peak_bytes > budget_bytes:
            return floor
        return replace(found, plan=self._search.trimmed(floor.plan, budget_bytes))

    def _floor(self, work_seconds: float) -> Refinement:
        """Half of the work lowers the peak, and the rest saves time at that peak."""
        if work_seconds not in self._floors:
            lowest = self._refined(self._search.floor, None, work_seconds / 2)
            rest_seconds = work_seconds / 2 + lowest.work_seconds
            floor = self._refined(lowest.plan, lowest.plan.peak_bytes, rest_seconds)
            self._floors[work_seconds] = floor
        return self._floors[work_seconds]

    def _refined(
        self, start: Candidate, budget_bytes: int | None, work_seconds: float
    ) -> Refinement:
        graph, fastest = self._graph, self._fastest
        plan = start if start.graph is graph else Candidate(graph, start.schedule)
        found = Refinement(plan, work_seconds, self._lower_bound_bytes, fastest.extra_seconds)
        if budget_bytes is None:
            seconds_per_byte = STEPS_PER_PEAK * graph.step_seconds / (plan.peak_bytes or 1)
        else:
            found.bound_seconds = max(found.bound_seconds, self._time_bound.seconds(budget_bytes))
            gap_seconds = plan.extra_seconds - found.bound_seconds
            if (
                plan.peak_bytes <= budget_bytes
                and gap_seconds < self._tolerance * graph.step_seconds
            ):
                return found
            seconds = max(plan.extra_seconds, 1e-4 * graph.step_seconds)
            seconds_per_byte = 2 * seconds / max(1, fastest.peak_bytes - budget_bytes)
        if work_seconds > _LEAST_WORK_SECONDS:
            from autoremat.solve import exact, neighbourhoods

            if budget_bytes is not None and len(graph.ops) <= exact.MAX_OPS:
                exact.solve_exactly(found, budget_bytes)
            neighbourhoods.search_neighbourhoods(found, budget_bytes, seconds_per_byte)
        return found

    @cached_property
    def _lower_bound_bytes(self) -> int:
        return lower_bound_bytes(self._graph.problem)

    @cached_property
    def _time_bound(self) -> TimeBound:
        from autoremat.solve.timebound import TimeBound

        fastest = self._fastest
        return TimeBound(self._graph, fastest.schedule[fastest.simulation.peak_step])

    @cached_property
    def _search(self) -> Search:
        from autoremat.solve.search import Search

        return Search(self._graph.problem)
