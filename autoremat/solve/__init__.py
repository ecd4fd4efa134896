"""Choose what to recompute. Plain data in and out; nothing here imports torch."""

from autoremat.solve.bound import lower_bound_bytes
from autoremat.solve.problem import Op, Problem, Schedule, Solution
from autoremat.solve.solver import Solver, quick_limit_seconds

__all__ = [
    "Op",
    "Problem",
    "Schedule",
    "Solution",
    "Solver",
    "lower_bound_bytes",
    "quick_limit_seconds",
]
