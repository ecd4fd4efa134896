"""A greedy search: drop the tensors that are cheapest to rebuild until the peak fits."""

from __future__ import annotations

import time
from typing import Literal

from autoremat.solve.drops import Drop, Timeline
from autoremat.solve.graph import Graph
from autoremat.solve.problem import Problem, Solution
from autoremat.solve.simulate import unplanned


class Solver:
    """Plans one problem for any number of budgets."""

    def __init__(self, problem: Problem) -> None:
        self._path = [Timeline(Graph(problem), unplanned(problem))]

    def solve(self, budget_bytes: int | None, time_limit_seconds: float = 10.0) -> Solution:
        started = time.perf_counter()
        target = budget_bytes or 0
        while self._path[-1].peak_bytes > target and (lower := _lower(self._path[-1])):
            self._path.append(lower)
        best = min(self._path, key=lambda t: (max(t.peak_bytes, target), t.extra_seconds))
        fits = budget_bytes is None or best.peak_bytes <= budget_bytes
        status: Literal["feasible", "over budget"] = "feasible" if fits else "over budget"
        elapsed = time.perf_counter() - started
        return Solution(best.schedule, best.peak_bytes, best.extra_seconds, status, 0.0, elapsed)


def _lower(timeline: Timeline) -> Timeline | None:
    if not timeline.schedule:
        return None
    drops = sorted(
        timeline.drops(timeline.simulation.peak_step, timeline.peak_bytes // 1000 + 1),
        key=lambda drop: drop.seconds / drop.freed_bytes,
    )
    batch: list[Drop] = []
    for drop in drops:
        if sum(other.freed_bytes for other in batch) > timeline.peak_bytes // 40:
            break
        if all(
            drop.tensor not in {other.tensor, *other.sources} and other.tensor not in drop.sources
            for other in batch
        ):
            batch.append(drop)
    for chosen in [batch, *([drop] for drop in drops[:12])]:
        lower = timeline.with_drops(chosen)
        if sorted(lower.profile_bytes)[::-1] < sorted(timeline.profile_bytes)[::-1]:
            return lower
    return None
