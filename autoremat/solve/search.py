"""Finds a first plan without CP-SAT: by dynamic programming, and then local search."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from autoremat.solve.bound import lower_bound_bytes
from autoremat.solve.chain import Chain
from autoremat.solve.drops import Candidate
from autoremat.solve.graph import Graph
from autoremat.solve.moves import Moves, Slot
from autoremat.solve.nesting import Table
from autoremat.solve.polish import Allowance, descend, trim
from autoremat.solve.problem import Problem
from autoremat.solve.refinement import STEPS_PER_PEAK
from autoremat.solve.simulate import unplanned
from autoremat.solve.skips import forward_alone, unrolled

CORRECTIONS = 4
LOOSER = (1.03, 1.1, 1.3)
"""Plans for budgets this much larger are also tried, as starts for local search."""
POLISH_PASSES = 300
POLISH_STEPS = 8_000, 50_000
"""The work of local search: usually, and where the options cannot drop much of the peak."""
FLOOR_POLISH_STEPS = 50_000, 160_000
UNSEEN_SHARE = 0.005
SKIP_GAIN = 1.25
"""Skips are made again if that lowers the peak of the forward pass alone by this factor."""


class Search:
    """Plans one problem. Its schedules move no op, and repeat only forward ops."""

    def __init__(self, problem: Problem) -> None:
        ops = tuple(
            replace(op, movable=False, recomputable=op.recomputable and op.forward)
            if op.movable or (op.recomputable and not op.forward)
            else op
            for op in problem.ops
        )
        self._graph = graph = Graph(replace(problem, ops=ops))
        self._fastest = Candidate(graph, graph.settled(unplanned(problem)))
        self._moves = Moves(Chain(graph))

    def within(self, budget_bytes: int) -> Candidate:
        """The best plan found for the budget, or else the floor."""
        table = self._table(budget_bytes)
        work = Allowance(self._polish_steps(budget_bytes, POLISH_STEPS))
        others = _descents(self._starts(table, budget_bytes), budget_bytes, work)
        if plan := self._best(table, budget_bytes, others):
            return plan
        floor = self.floor
        return floor if floor.peak_bytes > budget_bytes else self.trimmed(floor, budget_bytes)

    def trimmed(self, plan: Candidate, budget_bytes: int) -> Candidate:
        """A plan that fits the budget, without the recomputations that it can do without."""
        return trim(plan, budget_bytes, Allowance(self._polish_steps(budget_bytes, POLISH_STEPS)))

    @cached_property
    def floor(self) -> Candidate:
        """The plan with the best `_floor_score`."""
        bound_bytes = lower_bound_bytes(self._graph.problem)
        plan = self._chain_floor(bound_bytes)
        return min([plan, *self._without_skips(plan.peak_bytes, bound_bytes)], key=self._score)

    def _without_skips(self, peak_bytes: int, bound_bytes: int) -> Iterator[Candidate]:
        """A floor with long skips made again, if they take up much of `peak_bytes`."""
        graph = self._graph
        if graph.problem.reruns_from or graph.turn in (0, len(graph.ops)):
            return
        start = forward_alone(graph)
        if start.peak_bytes < max(peak_bytes / 2, SKIP_GAIN * bound_bytes):
            return
        work = Allowance(self._polish_steps(peak_bytes, FLOOR_POLISH_STEPS))
        lean = min(_descents([start], bound_bytes, work), key=self._score)
        if SKIP_GAIN * lean.peak_bytes <= start.peak_bytes:
            problem, originals = unrolled(graph, lean.schedule)
            schedule = tuple(originals[index] for index in Search(problem).floor.schedule)
            plan = Candidate(graph, graph.settled(schedule))
            yield self.trimmed(plan, plan.peak_bytes)

    def _score(self, plan: Candidate) -> float:
        return float(self._floor_score(plan.peak_bytes, plan.extra_seconds))

    def _chain_floor(self, bound_bytes: int) -> Candidate:
        table = self._table(bound_bytes * 5 // 4)
        peaks = np.arange(len(table.seconds)) * table.cell_bytes
        aim = int(peaks[self._floor_score(peaks, table.seconds).argmin()])
        starts = list(self._starts(table, aim))
        work = Allowance(self._polish_steps(aim, FLOOR_POLISH_STEPS))
        plans = [*starts, *_descents(starts, bound_bytes, work)]
        peak = min(plans, key=self._score).peak_bytes
        work = Allowance(self._polish_steps(peak, POLISH_STEPS))
        plans += _descents(self._starts(table, peak), peak, work)
        found = self._best(table, peak, plans)
        assert found is not None
        return found

    def _floor_score(self, peak_bytes: ArrayLike, extra_seconds: ArrayLike) -> NDArray[np.float64]:
        steps = np.divide(extra_seconds, self._graph.step_seconds)
        return STEPS_PER_PEAK * np.log1p(peak_bytes) + steps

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
        self, table: Table, budget_bytes: int, others: Iterable[Candidate]
    ) -> Candidate | None:
        """The fastest that fits of the table's plans and `others`, once trimmed."""
        plans = (*self._lay_out(table, budget_bytes), *others)
        distinct = {p.schedule: p for p in plans if p.peak_bytes <= budget_bytes}
        work = Allowance(self._polish_steps(budget_bytes, POLISH_STEPS))
        return min(_trimmed(distinct.values(), budget_bytes, work), key=_slowness, default=None)

    def _lay_out(self, table: Table, budget_bytes: int) -> list[Candidate]:
        """The table's best plan whose simulated peak fits, if there is one."""
        aim = budget_bytes
        tried: list[tuple[list[Slot], Candidate]] = []
        for _ in range(CORRECTIONS):
            slots = table.plan(aim)
            if any(slots == other for other, _ in tried):
                break
            plan = self._candidate(slots)
            tried.append((slots, plan))
            aim += budget_bytes - plan.peak_bytes
        fitting = (plan for _, plan in tried if plan.peak_bytes <= budget_bytes)
        return sorted(fitting, key=_slowness)[:1]

    def _starts(self, table: Table, budget_bytes: int) -> Iterator[Candidate]:
        """The table's plans for the budget and for looser ones, whether or not they fit."""
        seen = {self._fastest.schedule}
        for factor in (1, *LOOSER):
            schedule = self._moves.schedule(table.plan(int(budget_bytes * factor)))
            if schedule not in seen:
                seen.add(schedule)
                yield Candidate(self._graph, schedule)
        yield self._fastest

    def _candidate(self, slots: list[Slot]) -> Candidate:
        return Candidate(self._graph, self._moves.schedule(slots))


def _descents(
    starts: Iterable[Candidate], target_bytes: int, work: Allowance
) -> Iterator[Candidate]:
    """Each start and its steps down towards the target, for as long as there is work left."""
    for start in starts:
        peak = start.peak_bytes
        yield start
        yield from descend(
            start, target_bytes, work, min_bytes=peak // 1000 + 1, batch_bytes=peak // 20
        )
        if not work.spend(start):
            return


def _trimmed(plans: Iterable[Candidate], budget_bytes: int, work: Allowance) -> Iterator[Candidate]:
    """The fastest plan, and as many more as there is work left for."""
    for plan in sorted(plans, key=_slowness):
        yield trim(plan, budget_bytes, work)
        if not work.spend(plan):
            return


def _slowness(plan: Candidate) -> tuple[float, int]:
    return plan.extra_seconds, len(plan.schedule)
