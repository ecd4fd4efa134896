"""`sweep` for a model: the plan that `optimize` would make at each of a range of budgets."""

from __future__ import annotations

import functools
from typing import Any

from autoremat.api import optimize
from autoremat.cli.workload import Workload
from autoremat.compat.stacks import unwrapped
from autoremat.plan.report.curve import Curve, Point, budgets_above, curve_around
from autoremat.run.attachment import Attachment, Site
from autoremat.run.estimate import planning_for


def curve_of_workload(workload: Workload, points: int) -> tuple[str, Curve]:
    with workload.running("plan"), workload.casting():
        attachment = Attachment.of(unwrapped(optimize(workload.model, "min", **workload.options)))
        assert attachment is not None
        examples = workload.args, workload.kwargs
        return planning_for(
            workload.stand_in, attachment, examples, functools.partial(_sweep, points)
        )


def _sweep(points: int, site: Site, args: Any, kwargs: Any) -> tuple[str, Curve]:
    """Trace once, and plan at each budget. A recorded step's costed graph is solved again."""
    floor = site.plan(args, kwargs)
    found = []
    if floor.capture == "recorded":
        found = [
            x for x in curve_around(floor, points).points if x.budget_bytes > floor.budget_bytes
        ]
    else:
        for size in budgets_above(floor.budget_bytes, floor.baseline_peak_bytes, points):
            site.runner.session.planner.budget_bytes = size
            found.append(Point.of(site.plan(args, kwargs)))
    return floor.model, Curve(
        floor.baseline_peak_bytes, floor.baseline_seconds, [*found, Point.of(floor)]
    )
