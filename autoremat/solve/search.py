"""The search for one budget, and for the floor: lay out, choose, simulate, polish."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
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
POLISH_PASSES = 300
POLISH_STEPS = 8_000, 50_000
"""The work of local search: usually, and where much of the peak is unseen by the options."""
FLOOR_POLISH_STEPS = 50_000, 160_000
UNSEEN_SHARE = 0.005


class Found(NamedTuple):
    plan: Timeline
    gap_seconds: float
    """The most that CP-SAT's model could still save."""
    optimal: bool


class Search:
    def __init__(self, fastest: Timeline, lower_bound_bytes: int) -> None:
        self._fastest = fastest
        self._graph = graph = fastest.graph
        self._lower_bound_bytes = lower_bound_bytes
        self._step_seconds = graph.seconds(range(len(graph.ops))) or 1.0
        self._moves = Moves(Chain(graph))

    def within(self, budget_bytes: int, effort: float) -> Found:
        """The best plan found for the budget, or else the floor."""
        table = self._table(budget_bytes)
        steps = effort * self._polish_steps(budget_bytes, POLISH_STEPS)
        others = _descents(self._starts(table, budget_bytes), budget_bytes, Allowance(steps))
        if found := self._best(table, budget_bytes, others, effort):
            return found
        plan = self.floor.plan
        if plan.peak_bytes > budget_bytes:
            return self.floor
        plan = trim(plan, budget_bytes, Allowance(steps))
        return Found(plan, plan.extra_seconds, optimal=False)

    @cached_property
    def floor(self) -> Found:
        """The plan with the best `_floor_score`. It does not depend on the time limit."""
        table = self._table(self._lower_bound_bytes * 5 // 4)
        peaks = np.arange(len(table.seconds)) * table.cell_bytes
        aim = int(peaks[self._floor_score(peaks, table.seconds).argmin()])
        starts = list(self._starts(table, aim))
        work = Allowance(self._polish_steps(aim, FLOOR_POLISH_STEPS))
        plans = [*starts, *_descents(starts, self._lower_bound_bytes, work)]
        peak = min(plans, key=lambda p: self._floor_score(p.peak_bytes, p.extra_seconds)).peak_bytes
        work = Allowance(self._polish_steps(peak, POLISH_STEPS))
        plans += _descents(self._starts(table, peak), peak, work)
        found = self._best(table, peak, plans, 1.0)
        assert found is not None
        return found

    def _floor_score(self, peak_bytes: ArrayLike, extra_seconds: ArrayLike) -> NDArray[np.float64]:
        return STEPS_PER_PEAK * np.log1p(peak_bytes) + np.divide(extra_seconds, self._step_seconds)

    def _table(self, budget_bytes: int) -> Table:
        """A table that reaches past the budget, and holds at least one plan."""
        ceiling = int(budget_bytes * LOOSER[-1]) + self._moves.chain.doubtful_bytes + 1
        while not math.isfinite((table := Table(self._moves, ceiling)).seconds[-1]):
            ceiling *= 2
        return table

    def _polish_steps(self, peak_bytes: int, steps: tuple[int, int]) -> int:
        unseen = self._graph.dropped or self._moves.chain.unseen_bytes > UNSEEN_SHARE * peak_bytes
        return min(steps[bool(unseen)], POLISH_PASSES * len(self._graph.ops))

    def _best(
        self, table: Table, budget_bytes: int, others: Iterable[Timeline], effort: float
    ) -> Found | None:
        """The fastest that fits of the table's plan, CP-SAT's and `others`, once trimmed."""
        plans, bound_seconds, optimal = [], 0.0, False
        if fitting := self._lay_out(table, budget_bytes):
            slots, plan = fitting
            aim = self._moves.peak_bytes(slots) + budget_bytes - plan.peak_bytes
            choice = choose(self._moves, slots, aim, CP_SAT_WORK * effort)
            plans = [self._timeline(choice.slots), plan]
            if not self._graph.dropped:  # the model does not count what rebuilding those costs
                bound_seconds = plans[0].extra_seconds - choice.gap_seconds
                optimal = choice.optimal and plans[0].peak_bytes <= budget_bytes
        distinct = {p.schedule: p for p in (*plans, *others) if p.peak_bytes <= budget_bytes}
        if not distinct:
            return None
        work = Allowance(effort * self._polish_steps(budget_bytes, POLISH_STEPS))
        plan = min(_trimmed(distinct.values(), budget_bytes, work), key=_slowness)
        return Found(plan, max(0.0, plan.extra_seconds - bound_seconds), optimal)

    def _lay_out(self, table: Table, budget_bytes: int) -> tuple[list[Slot], Timeline] | None:
        """The table's best plan whose simulated peak fits."""
        aim = budget_bytes
        tried: list[tuple[list[Slot], Timeline]] = []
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
        """The table's plans for the budget and for looser ones, fit they or not."""
        seen = {self._fastest.schedule}
        for factor in (1, *LOOSER):
            schedule = self._moves.schedule(table.plan(int(budget_bytes * factor)))
            if schedule not in seen:
                seen.add(schedule)
                yield Timeline(self._graph, schedule)
        yield self._fastest

    def _timeline(self, slots: list[Slot]) -> Timeline:
        return Timeline(self._graph, self._moves.schedule(slots))


def _descents(starts: Iterable[Timeline], target_bytes: int, work: Allowance) -> Iterator[Timeline]:
    """Each start and its steps down towards the target, for as long as there is work left."""
    for start in starts:
        peak = start.peak_bytes
        yield start
        yield from descend(
            start, target_bytes, work, min_bytes=peak // 1000 + 1, batch_bytes=peak // 20
        )
        if not work.spend(start):
            return


def _trimmed(plans: Iterable[Timeline], budget_bytes: int, work: Allowance) -> Iterator[Timeline]:
    """The fastest plan, and as many more as there is work left for."""
    for plan in sorted(plans, key=_slowness):
        yield trim(plan, budget_bytes, work)
        if not work.spend(plan):
            return


def _slowness(plan: Timeline) -> tuple[float, int]:
    return plan.extra_seconds, len(plan.schedule)
