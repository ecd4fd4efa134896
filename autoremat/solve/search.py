"""The search for one budget, and for the floor: lay out, choose, simulate, polish."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autoremat.solve.chain import Chain
from autoremat.solve.choice import choose
from autoremat.solve.drops import Timeline
from autoremat.solve.moves import Moves, Slot
from autoremat.solve.nesting import Table
from autoremat.solve.polish import Allowance, descend, trim

STEPS_PER_PEAK = 10
"""At the floor, 1% of the peak is worth this many percent of the step's time."""
CORRECTIONS = 4
LOOSER = (1.03, 1.1, 1.3)
"""Plans for budgets this much larger are also tried, as starts for local search."""
CP_SAT_WORK = 0.02
POLISH_PASSES = 150
MAX_POLISH_STEPS = 60_000


class Found(NamedTuple):
    plan: Timeline
    gap_seconds: float
    """The most that CP-SAT's model could still save."""
    optimal: bool


class Search:
    def __init__(self, unplanned: Timeline, lower_bound_bytes: int) -> None:
        self._unplanned = unplanned
        self._graph = unplanned.graph
        self._lower_bound_bytes = lower_bound_bytes
        self._step_seconds = self._graph.seconds(unplanned.schedule) or 1.0
        self._moves = Moves(Chain(self._graph))

    def within(self, budget_bytes: int, effort: float) -> Found:
        """The best plan found for the budget, or else the floor."""
        found = self._fit(self._table(budget_bytes), budget_bytes, effort)
        if found:
            return found
        plan = self.floor.plan
        if plan.peak_bytes > budget_bytes:
            return self.floor
        plan = trim(plan, budget_bytes, self._allowance(effort))
        return Found(plan, plan.extra_seconds, optimal=False)

    @cached_property
    def floor(self) -> Found:
        """The plan with the best `_floor_score`. It does not depend on the time limit."""
        table = self._table(self._lower_bound_bytes * 5 // 4)
        peaks = np.arange(len(table.seconds)) * table.cell_bytes
        aim = int(peaks[self._floor_score(peaks, table.seconds).argmin()])
        plans = [self._unplanned]
        allowance = self._allowance(1.0)
        for start in self._starts(table, aim):
            plans += [start, *self._descend(start, self._lower_bound_bytes, allowance)]
        plan = min(plans, key=lambda p: self._floor_score(p.peak_bytes, p.extra_seconds))
        plan = trim(plan, plan.peak_bytes, self._allowance(1.0))
        found = self._fit(table, plan.peak_bytes, 1.0)
        if found and found.plan.extra_seconds <= plan.extra_seconds:
            return found
        return Found(plan, plan.extra_seconds, optimal=False)

    def _floor_score(self, peak_bytes: ArrayLike, extra_seconds: ArrayLike) -> NDArray[np.float64]:
        return STEPS_PER_PEAK * np.log1p(peak_bytes) + np.divide(extra_seconds, self._step_seconds)

    def _table(self, budget_bytes: int) -> Table:
        """A table that reaches past the budget, and holds at least one plan."""
        ceiling = int(budget_bytes * LOOSER[-1]) + self._moves.chain.doubtful_bytes + 1
        while not math.isfinite((table := Table(self._moves, ceiling)).seconds[-1]):
            ceiling *= 2
        return table

    def _fit(self, table: Table, budget_bytes: int, effort: float) -> Found | None:
        plans, bound_seconds, optimal = [], 0.0, False
        if fitting := self._lay_out(table, budget_bytes):
            slots, plan = fitting
            aim = self._moves.peak_bytes(slots) + budget_bytes - plan.peak_bytes
            choice = choose(self._moves, slots, aim, CP_SAT_WORK * effort)
            plans = [self._timeline(choice.slots), plan]
            bound_seconds, optimal = plans[0].extra_seconds - choice.gap_seconds, choice.optimal
            optimal &= plans[0].peak_bytes <= budget_bytes

        allowance = self._allowance(effort)
        for start in self._starts(table, budget_bytes):
            for plan in (start, *self._descend(start, budget_bytes, allowance)):
                if plan.peak_bytes <= budget_bytes:
                    plans.append(plan)
        allowance = self._allowance(effort)
        plans = sorted(plans, key=lambda plan: plan.extra_seconds)
        plans = [trim(p, budget_bytes, allowance) for p in plans if p.peak_bytes <= budget_bytes]
        if not plans:
            return None
        plan = min(plans, key=lambda plan: (plan.extra_seconds, len(plan.schedule)))
        return Found(plan, max(0.0, plan.extra_seconds - bound_seconds), optimal)

    def _lay_out(self, table: Table, budget_bytes: int) -> tuple[list[Slot], Timeline] | None:
        """The table's best plan whose simulated peak fits."""
        aim, tried = budget_bytes, []
        for _ in range(CORRECTIONS):
            slots = table.plan(aim)
            if any(slots == other for other, _ in tried):
                break
            plan = self._timeline(slots)
            tried.append((slots, plan))
            aim += budget_bytes - plan.peak_bytes
        fitting = [(slots, plan) for slots, plan in tried if plan.peak_bytes <= budget_bytes]
        return min(fitting, key=lambda pair: pair[1].extra_seconds, default=None)

    def _starts(self, table: Table, budget_bytes: int) -> Iterator[Timeline]:
        seen = {self._unplanned.schedule}
        for factor in (1, *LOOSER):
            schedule = self._moves.schedule(table.plan(int(budget_bytes * factor)))
            if schedule not in seen:
                seen.add(schedule)
                yield Timeline(self._graph, schedule)
        yield self._unplanned

    def _descend(self, start: Timeline, target: int, allowance: Allowance) -> Iterator[Timeline]:
        peak = start.peak_bytes
        return descend(start, target, allowance, min_bytes=peak // 1000 + 1, batch_bytes=peak // 20)

    def _allowance(self, effort: float) -> Allowance:
        return Allowance(effort * min(POLISH_PASSES * len(self._graph.ops), MAX_POLISH_STEPS))

    def _timeline(self, slots: list[Slot]) -> Timeline:
        return Timeline(self._graph, self._moves.schedule(slots))
