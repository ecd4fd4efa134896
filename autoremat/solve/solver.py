"""The least added time within a memory budget.

Variables. The forward pass is cut into blocks (`blocks`, `chain`), and each short run of blocks
gets options: schedules that trade time for the bytes kept until backward and for the run's own
peaks (`options`). A plan is a tree of slots. Each holds one option, or a segment that keeps only
its inputs and is gone over again, with slots of its own, when backward reaches it (`moves`).
Dynamic programming lays out the slots (`nesting`); CP-SAT has a Boolean for each option of each
slot, and chooses (`choice`).

Objective. The seconds of all recomputed ops, such that at each slot the bytes kept by the slots
before it, the background and its option's peak fit the budget.

Approximations. Options are a sample of each run's Pareto front. The layout is found on a grid, and
CP-SAT does not change it. The background (long skips, shared masks) is overestimated and never
dropped, and `overwrites` is not quite additive; so plans are simulated, the budget aimed at is
corrected by the difference, and local search drops or keeps single tensors (`polish`). Backward ops
keep their order. Tensors that the problem wants `dropped` are rebuilt after the choice is made,
which the same correction makes up for.

Every limit counts work and not time, so a problem always gets the same plan.
"""

from __future__ import annotations

import math
import time
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from autoremat.solve.bound import lower_bound_bytes
from autoremat.solve.drops import Timeline
from autoremat.solve.graph import Graph
from autoremat.solve.problem import Problem, Solution
from autoremat.solve.simulate import unplanned

if TYPE_CHECKING:
    from autoremat.solve.search import Search

DEFAULT_TIME_LIMIT_SECONDS = 5.0


class Solver:
    """Plans one problem for any number of budgets, keeping its options between them."""

    def __init__(self, problem: Problem) -> None:
        graph = Graph(problem)
        self._fastest = Timeline(graph, graph.settled(unplanned(problem)))

    def solve(
        self, budget_bytes: int | None, time_limit_seconds: float = DEFAULT_TIME_LIMIT_SECONDS
    ) -> Solution:
        """The fastest plan found within the budget; for `None`, or if none fits, the floor.

        The floor is the lowest peak found, except that the last 1% of it is not bought with more
        than a tenth of the step's time. Any budget from the floor up gets a plan. The time limit
        is turned into an amount of work, and a plan is returned however small it is.
        """
        if not 0 < time_limit_seconds < math.inf:
            raise ValueError(f"the time limit must be a positive number, not {time_limit_seconds}")
        started = time.perf_counter()
        plan, gap_seconds, optimal = self._find(budget_bytes, time_limit_seconds)
        status: Literal["optimal", "feasible", "over budget"]
        status = "optimal" if optimal else "feasible"
        if budget_bytes is not None and plan.peak_bytes > budget_bytes:
            status = "over budget"
        bound = max(self._fastest.extra_seconds, plan.extra_seconds - gap_seconds)
        elapsed = time.perf_counter() - started
        return Solution(plan.schedule, plan.peak_bytes, plan.extra_seconds, status, bound, elapsed)

    def _find(
        self, budget_bytes: int | None, time_limit_seconds: float
    ) -> tuple[Timeline, float, bool]:
        fastest = self._fastest
        if budget_bytes is not None and fastest.peak_bytes <= budget_bytes:
            return fastest, 0.0, True
        if fastest.peak_bytes <= self._lower_bound_bytes:
            return fastest, 0.0, True
        if budget_bytes is None or budget_bytes < self._lower_bound_bytes:
            return self._search.floor
        return self._search.within(budget_bytes, time_limit_seconds / DEFAULT_TIME_LIMIT_SECONDS)

    @cached_property
    def _lower_bound_bytes(self) -> int:
        return lower_bound_bytes(self._fastest.graph.problem)

    @cached_property
    def _search(self) -> Search:
        from autoremat.solve.search import Search  # OR-Tools is slow to import

        return Search(self._fastest, self._lower_bound_bytes)
