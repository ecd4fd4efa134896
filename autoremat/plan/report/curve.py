"""The added time at each of a range of budgets, for `sweep` and the report's chart."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from autoremat.solve import Problem, Solver, quick_limit_seconds
from autoremat.solve.simulate import simulate, unplanned

if TYPE_CHECKING:
    from autoremat.plan.plan import Plan

DEFAULT_POINTS = 8


class Point(NamedTuple):
    budget_bytes: int
    peak_bytes: int
    extra_seconds: float

    @classmethod
    def of(cls, plan: Plan) -> Point:
        return cls(plan.budget_bytes, plan.peak_bytes, plan.extra_seconds)


class Curve(NamedTuple):
    baseline_peak_bytes: int
    baseline_seconds: float
    points: list[Point]
    """From the largest budget down to the floor."""


def budgets_above(floor_bytes: int, top_bytes: int, points: int) -> list[int]:
    """All but the last of `points` budgets, falling geometrically from the top to the floor."""
    if not 0 < floor_bytes < top_bytes:
        return []
    ratio = floor_bytes / top_bytes
    return [round(top_bytes * ratio ** (index / (points - 1))) for index in range(points - 1)]


def curve_of_graph(problem: Problem, points: int = DEFAULT_POINTS) -> Curve:
    solver, top_bytes = Solver(problem), simulate(problem, unplanned(problem)).peak_bytes
    limit = quick_limit_seconds(problem)
    floor = solver.solve(None, limit)
    found = [
        (size, solver.solve(size, limit))
        for size in budgets_above(floor.peak_bytes, top_bytes, points)
    ]
    found.append((floor.peak_bytes, floor))
    return Curve(
        top_bytes,
        sum(op.seconds for op in problem.ops),
        [Point(size, solution.peak_bytes, solution.extra_seconds) for size, solution in found],
    )


def curve_around(plan: Plan, points: int = DEFAULT_POINTS) -> Curve:
    """The curve of the plan's own graph, so whatever the plan chunks stays chunked."""
    fixed_seconds = plan.extra_seconds - simulate(plan.problem, plan.schedule).extra_seconds
    found = curve_of_graph(plan.problem, points).points
    shifted = [x._replace(extra_seconds=x.extra_seconds + fixed_seconds) for x in found]
    return Curve(plan.baseline_peak_bytes, plan.baseline_seconds, shifted)
