"""Refuses, or warns of, a backward pass with `create_graph=True` that cannot be planned."""

from __future__ import annotations

import warnings

from autoremat.plan.plan import Plan
from autoremat.planning import refusal
from autoremat.run.session import Session

_LIKELY_GROWTH = 4  # of a step's peak, when its backward pass is differentiated once more


def allow_unplanned_graph(session: Session, plan: Plan, reason: str) -> None:
    """Raises `BudgetError` if the pass cannot fit, and warns if it may not.

    It holds all that eager saves, so it needs at least the unplanned peak. A share and "min" name
    no size that the caller has to stay under, so they never end the run.
    """
    planner, needed_bytes = session.planner, plan.baseline_peak_bytes
    budget_bytes = planner.budget_bytes or plan.budget_bytes
    if planner.budget.kind not in ("share", "min") and budget_bytes < needed_bytes:
        raise refusal.of_unplanned_graph(reason, budget_bytes, needed_bytes)
    if budget_bytes < _LIKELY_GROWTH * needed_bytes:
        warnings.warn(refusal.unplanned_graph_warning(reason), stacklevel=1)
