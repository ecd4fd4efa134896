"""The curve of a model: at each budget, the plan that `optimize` would make."""

from __future__ import annotations

import functools
from typing import Any

from autoremat.api import optimize
from autoremat.cli.workload import Workload
from autoremat.estimate import planning_for
from autoremat.report.curve import Curve, Point, budgets_above, curve_around
from autoremat.run.forward import Forward


def curve_of_workload(workload: Workload, points: int) -> tuple[str, Curve]:
    with workload.running("plan"), workload.casting():
        forward: Any = optimize(workload.model, "min", **workload.options).forward
        examples = workload.args, workload.kwargs
        return planning_for(workload.stand_in, forward, examples, functools.partial(_sweep, points))


def _sweep(points: int, forward: Forward, args: Any, kwargs: Any) -> tuple[str, Curve]:
    """One trace serves every budget. A recorded step has a single graph, which is solved again."""
    runner = forward.runner
    floor = runner.plan(args, kwargs)
    found = []
    if floor.capture == "recorded":
        found = [
            x for x in curve_around(floor, points).points if x.budget_bytes > floor.budget_bytes
        ]
    else:
        for size in budgets_above(floor.budget_bytes, floor.baseline_peak_bytes, points):
            runner.session.planner.budget_bytes = size
            found.append(Point.of(runner.plan(args, kwargs)))
    return floor.model, Curve(
        floor.baseline_peak_bytes, floor.baseline_seconds, [*found, Point.of(floor)]
    )
