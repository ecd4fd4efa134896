"""The commands that take a graph file. They need no model, and do not import torch."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from autoremat.budget import parse_budget
from autoremat.cli.failure import InputError
from autoremat.cli.terminal import print_json, print_tree, print_verdict
from autoremat.plan.planfile import holds_plan, read_plan
from autoremat.plan.report.curve import Curve, curve_around, curve_of_graph
from autoremat.plan.report.summary import added_time_figure, fits, peak_figures, solver_figure
from autoremat.planning import refusal
from autoremat.solve import Solver
from autoremat.solve.graphfile import read_graph
from autoremat.solve.simulate import simulate, unplanned


def solve_graph(
    path: Path, budget: str, time_limit_seconds: float, as_json: bool, depth: int | None
) -> None:
    """Solve and print. The budget gets none of the margin that `optimize` leaves."""
    wanted = parse_budget(budget)
    if wanted.is_total:
        raise InputError(f'A graph names no device, so "{budget}" means nothing here. Give a size.')
    problem = read_plan(path).problem if holds_plan(path) else read_graph(path)
    before_bytes = simulate(problem, unplanned(problem)).peak_bytes
    unit_bytes = before_bytes if wanted.kind == "share" else 1
    budget_bytes = None if wanted.kind == "min" else int(wanted.amount * unit_bytes)
    found = Solver(problem).solve(budget_bytes, time_limit_seconds)
    budget_bytes = found.peak_bytes if budget_bytes is None else budget_bytes
    if found.status == "over budget":
        raise refusal.of_graph(problem, found.schedule, budget_bytes, found.peak_bytes)
    seconds = sum(op.seconds for op in problem.ops)
    if as_json:
        given = {
            "budget_bytes": budget_bytes,
            "baseline_peak_bytes": before_bytes,
            "baseline_seconds": seconds,
        }
        print_json(given | asdict(found))
        return
    reruns = len(found.schedule) - len(problem.ops)
    print_verdict(
        fits(path.name, budget_bytes, before_bytes, found.peak_bytes, found.extra_seconds, seconds),
        [
            *peak_figures(budget_bytes, before_bytes, found.peak_bytes),
            added_time_figure(found.extra_seconds, seconds, reruns),
            solver_figure(found.solve_seconds, found.status, found.bound_seconds),
        ],
    )
    print_tree(path.name, problem, found.schedule, depth)


def curve_of_file(path: Path, points: int) -> tuple[str, Curve]:
    if holds_plan(path):
        plan = read_plan(path)
        return plan.model, curve_around(plan, points)
    return path.name, curve_of_graph(read_graph(path), points)
