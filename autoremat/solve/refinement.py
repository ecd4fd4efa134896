"""The state of CP-SAT's work on one budget: the best plan, the bound, and the work that is left."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autoremat.solve.drops import Candidate
from autoremat.solve.graph import Graph

if TYPE_CHECKING:
    from autoremat.solve.model import Answer, Model

STEPS_PER_PEAK = 10
"""At the floor, 1% off the peak is worth adding this many percent to the step's time."""
_TOLERANCE = 1e-7
"""A plan meets a bound if it is within this share of the step's time, which covers rounding."""
_SECONDS_PER_STEP = 2e-5


@dataclass(slots=True)
class Refinement:
    """Keeps the best plan and the best bound that CP-SAT's models have found for one budget."""

    plan: Candidate
    work_seconds: float
    """Counted from CP-SAT's deterministic time and the models' sizes, and never from the clock."""
    lower_bound_bytes: int
    bound_seconds: float = 0.0
    """No schedule within the budget adds less. It is infinite if there is proved to be none."""

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    def is_settled(self, budget_bytes: int | None) -> bool:
        """Whether it is proved that nothing better can be found."""
        if budget_bytes is None:
            return self.plan.peak_bytes <= self.lower_bound_bytes
        if self.plan.peak_bytes > budget_bytes:
            return self.bound_seconds == math.inf
        return self.plan.extra_seconds <= self.bound_seconds + _TOLERANCE * self.graph.step_seconds

    def offer(self, plan: Candidate, budget_bytes: int | None) -> bool:
        """Take the plan if it is better than the best so far, and say whether it was."""
        better = self._rank(plan, budget_bytes) < self._rank(self.plan, budget_bytes)
        self.plan = plan if better else self.plan
        return better

    def solve(self, model: Model, work_seconds: float) -> Answer:
        answer = model.solve(min(work_seconds, self.work_seconds))
        self.work_seconds -= answer.work_seconds + self.seconds_to_read(self.plan)
        return answer

    @staticmethod
    def seconds_to_read(plan: Candidate) -> float:
        """The work of going over a schedule, to build a model and to simulate its answer."""
        return _SECONDS_PER_STEP * len(plan.schedule)

    def _rank(self, plan: Candidate, budget_bytes: int | None) -> tuple[int, float]:
        steps = round(plan.extra_seconds / self.graph.step_seconds, 12)
        if budget_bytes is None:
            return 0, STEPS_PER_PEAK * math.log1p(plan.peak_bytes) + steps
        return max(plan.peak_bytes, budget_bytes), steps
