"""`Plan`, the result of planning one training step."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Literal

from autoremat.plan.footprint import Footprint
from autoremat.plan.report.summary import summary
from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What to recompute in one training step, with the predicted peak and time."""

    budget_bytes: int
    peak_bytes: int
    baseline_peak_bytes: int
    """The peak of the step without a plan."""
    weight_bytes: int
    """Parameters and buffers, which are outside the budget."""
    trainable_bytes: int
    """Parameters that get gradients. Optimizer state is a multiple of this."""
    extra_seconds: float
    baseline_seconds: float
    bound_seconds: float
    """A lower bound on the added time of any schedule of this graph that fits."""
    solve_seconds: float
    status: Literal["optimal", "feasible"]
    model: str
    fingerprint: str
    """A digest of the model's layer classes, and of the names and shapes of its weights."""
    device: str
    measured: bool
    """Whether kernel times and workspace were measured on the device, or else estimated."""
    capture: Literal["traced", "recorded"]
    notes: tuple[str, ...] = ()
    """Sentences for the user: what was chunked, what did not trace and why."""
    footprint: Footprint | None = None
    """What the device holds beside the step. Known for a total budget, and from `analyze`."""
    baseline_timeline: Timeline = field(default=(), repr=False)
    """Memory through the step without a plan, where that is not `problem` run in order."""
    problem: Problem = field(repr=False)
    """The step's costed graph."""
    schedule: Schedule = field(repr=False)
    """Indices into `problem.ops`, in execution order. A repeated index is a recomputation."""
    code: str = field(default="", repr=False)
    """The generated Python: all of a traced step, and the recomputation of a recorded one."""

    def summary(self) -> str:
        """The verdict, then the figures, each marked predicted or measured, then the notes."""
        return summary(self)

    def _repr_html_(self) -> str:
        """How a notebook shows the plan."""
        from autoremat.plan.report.page import fragment  # training has no need of Jinja

        return fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. The file is replaced in one step, never left half written."""
        from autoremat.plan.planfile import write_plan  # planfile imports this module

        write_plan(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Raises `ValueError`, naming the cause, if the file does not hold a valid plan."""
        from autoremat.plan.planfile import read_plan

        return read_plan(path)
