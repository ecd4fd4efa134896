"""The curve of a model, or of a file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from autoremat.planfile import holds_plan, read_plan
from autoremat.report.curve import Curve, budgets_above, curve_around, curve_of_graph, curve_through
from autoremat.solve.graphfile import read_graph

if TYPE_CHECKING:
    from autoremat.cli.workload import Workload


def curve_of_workload(workload: Workload, points: int) -> tuple[str, Curve]:
    """Each point is the plan that `optimize` would make, whatever it chunks."""
    floor = workload.plan("min")
    budgets = budgets_above(floor.budget_bytes, floor.baseline_peak_bytes, points)
    return floor.model, curve_through([floor, *(workload.plan(f"{size}B") for size in budgets)])


def curve_of_file(path: Path, points: int) -> tuple[str, Curve]:
    if holds_plan(path):
        plan = read_plan(path)
        return plan.model, curve_around(plan, points)
    return path.name, curve_of_graph(read_graph(path), points)
