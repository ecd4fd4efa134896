"""A plan's verdict and figures, worded once for the terminal, the page and the notebook."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from autoremat.budget import format_bytes
from autoremat.plan.footprint import ADAM_COPIES, Footprint
from autoremat.solve.simulate import simulate

if TYPE_CHECKING:
    from autoremat.plan.plan import Plan

_WAITING_SHARE = 1 / 32  # of the new gradients, which are handed over a region at a time


class Figure(NamedTuple):
    label: str
    value: str
    basis: Literal["given", "predicted", "measured"]
    remark: str = ""


def format_seconds(seconds: float) -> str:
    """A duration such as `12.5 ms`."""
    if abs(seconds) >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.{1 if abs(seconds) >= 0.01 else 2}f} ms"


def share(part: float, whole: float) -> float:
    """`part / whole`, where a step that takes no time or memory gives zero."""
    return part / whole if whole else 0.0


def verdict(plan: Plan) -> str:
    """One sentence: whether the step fits, and at what price."""
    sizes = plan.budget_bytes, plan.baseline_peak_bytes, plan.peak_bytes
    if (held := plan.footprint) and held.total_bytes:
        sizes = held.total_bytes, held.peak_bytes(sizes[1]), held.peak_bytes(sizes[2])
    return fits(plan.model, *sizes, plan.extra_seconds, plan.baseline_seconds)


def fits(
    name: str,
    budget_bytes: int,
    before_bytes: int,
    after_bytes: int,
    extra_seconds: float,
    baseline_seconds: float,
) -> str:
    budget, before, after = map(format_bytes, (budget_bytes, before_bytes, after_bytes))
    if after_bytes > budget_bytes:
        return f"{name} does not fit in {budget}: this plan peaks at {after} (predicted)."
    if not extra_seconds:
        return f"{name} fits in {budget} at no cost in time: it peaks at {after} (predicted)."
    return (
        f"{name} fits in {budget}: the peak goes from {before} to {after}, for "
        f"{share(extra_seconds, baseline_seconds):.1%} more time (predicted)."
    )


def figures(plan: Plan) -> list[Figure]:
    timing = "kernels timed on" if plan.measured else "kernels estimated for"
    return [
        *peak_figures(plan.budget_bytes, plan.baseline_peak_bytes, plan.peak_bytes),
        Figure(
            "Step time",
            format_seconds(plan.baseline_seconds),
            "predicted",
            f"without a plan; {timing} {plan.device}",
        ),
        added_time_figure(
            plan.extra_seconds, plan.baseline_seconds, len(plan.schedule) - len(plan.problem.ops)
        ),
        solver_figure(plan.solve_seconds, plan.status, plan.bound_seconds),
        *_device_figures(plan),
    ]


def _device_figures(plan: Plan) -> list[Figure]:
    """All that the device holds. Where no optimizer is known, Adam's state is assumed."""
    held = plan.footprint or Footprint(
        weight_bytes=plan.weight_bytes, gradient_bytes=plan.trainable_bytes
    )
    if not held.optimizer:
        state_bytes = ADAM_COPIES * held.gradient_bytes
        held = replace(held, optimizer="Adam, which is assumed", state_bytes=state_bytes)
    gradients = "held through the step" if held.held_gradient_bytes else "made in the backward pass"
    update = f"; its step takes {format_bytes(held.update_bytes)} more" * bool(held.update_bytes)
    limit = f"; the total is {format_bytes(held.total_bytes)}" if held.total_bytes else ""
    rows = (
        ("Weights", held.weight_bytes, "parameters and buffers"),
        ("Gradients", held.gradient_bytes, gradients),
        ("Optimizer state", held.state_bytes, f"for {held.optimizer}{update}"),
        ("Activations", plan.peak_bytes, "the step's peak, with its new gradients"),
        (
            "Other tensors",
            held.other_bytes,
            "inputs, other models, buffers for communication and workspace",
        ),
        ("Whole device", held.peak_bytes(_step_bytes(plan, held)), f"the most at one time{limit}"),
    )
    return [Figure(label, format_bytes(size), "predicted", remark) for label, size, remark in rows]


def _step_bytes(plan: Plan, held: Footprint) -> int:
    """The step's peak beside gradients that are held already, to which each new one is added.

    Only a total's plan counts on that. Any other keeps the new gradients, as a first batch does.
    """
    if held.total_bytes or not held.held_gradient_bytes:
        return plan.peak_bytes
    freeing = replace(plan.problem, results=tuple(plan.problem.outputs))
    waiting_bytes = int(_WAITING_SHARE * plan.trainable_bytes)
    return min(plan.peak_bytes, simulate(freeing, plan.schedule).peak_bytes + waiting_bytes)


def peak_figures(budget_bytes: int, before_bytes: int, after_bytes: int) -> list[Figure]:
    def peak(label: str, count: int) -> Figure:
        remark = f"{share(count, budget_bytes):.0%} of the budget"
        return Figure(label, format_bytes(count), "predicted", remark)

    return [
        Figure("Budget", format_bytes(budget_bytes), "given", f"{budget_bytes:,} bytes"),
        peak("Peak before", before_bytes),
        peak("Peak after", after_bytes),
    ]


def added_time_figure(extra_seconds: float, baseline_seconds: float, reruns: int) -> Figure:
    remark = f"{share(extra_seconds, baseline_seconds):+.1%}; ops run again: {reruns:,}"
    return Figure("Added time", format_seconds(extra_seconds), "predicted", remark)


def solver_figure(solve_seconds: float, status: str, bound_seconds: float) -> Figure:
    remark = f"{status}; the bound on added time is {format_seconds(bound_seconds)}"
    return Figure("Solver", format_seconds(solve_seconds), "measured", remark)


def table_lines(rows: Sequence[Figure]) -> list[str]:
    """The figures in aligned columns of plain text."""
    label, value = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    return [
        f"  {row.label:<{label}}  {row.value:>{value}}  {row.basis:<9}  {row.remark}".rstrip()
        for row in rows
    ]


def summary(plan: Plan) -> str:
    return "\n".join([verdict(plan), *table_lines(figures(plan)), *plan.notes])
