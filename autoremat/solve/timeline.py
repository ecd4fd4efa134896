"""Memory over the course of a step, in few enough points to store and to draw."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from autoremat.solve.problem import Op, Problem, Schedule
from autoremat.solve.simulate import simulate

Timeline = tuple[tuple[float, int], ...]
"""Consecutive spans of a step: the second at which each ends, and the most bytes held in it."""

_MOST_SPANS = 400


def timeline(ops: Iterable[Op], profile_bytes: Sequence[int]) -> Timeline:
    """One span for each op, or for each few in a long step. The peak is never lost."""
    ends, width = list(accumulate(op.seconds for op in ops)), len(profile_bytes) // _MOST_SPANS + 1
    return tuple(
        (ends[min(start + width, len(ends)) - 1], max(profile_bytes[start : start + width]))
        for start in range(0, len(profile_bytes), width)
    )


def timeline_of(problem: Problem, schedule: Schedule) -> Timeline:
    ops = (problem.ops[index] for index in schedule)
    return timeline(ops, simulate(problem, schedule).profile_bytes)


def highest_bytes(spans: Timeline) -> int:
    return max((held for _, held in spans), default=0)
