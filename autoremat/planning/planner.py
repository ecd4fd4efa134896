"""Turns one model's budget into bytes, calls the solver, and remembers the schedules it finds."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from autoremat import solve
from autoremat.budget import Budget
from autoremat.cost.reserve import current_reserve
from autoremat.cost.rounding import NO_ROUNDING, Rounding
from autoremat.errors import BudgetError
from autoremat.plan.plan import Plan
from autoremat.planning import refusal
from autoremat.planning.headroom import Headroom
from autoremat.planning.portion import Portion, with_hold
from autoremat.planning.refusal import Cause
from autoremat.solve.limits import require_plannable
from autoremat.solve.manual import Manual, allows, constrain
from autoremat.solve.problem import Problem, Schedule, Solution
from autoremat.solve.simulate import simulate, unplanned_peak_bytes
from autoremat.support.cache import Cache, digest, source_digest
from autoremat.support.undo import undoing

_MARGIN_SHARE = 0.002
_MARGIN_BYTES = 16 << 10  # scalars, and generator states on their way in and out
_LADDER_STEP = 0.7
_TOLERANCE = 0.003  # of a step's time: no user waits for the solver to gain less
_STRETCH = 1.1  # so that a slightly larger input need not stretch the budget again

_solutions = Cache("schedules", Solution)


class _Current(threading.local):
    portion: Portion | None = None


class Planner:
    """The budget of one model, and the schedules that have been found for it.

    `slack_bytes`, in the methods below, is memory that the step may need beyond its predicted peak.
    `solve` and `refit` allow for the allocator's oversized blocks by themselves. For the other
    methods, add `rounding_bytes` to the slack.
    """

    def __init__(
        self, budget: Budget, saved: Plan | None = None, manual: Manual | None = None
    ) -> None:
        self.budget, self.saved, self.manual = budget, saved, manual or Manual()
        self._names_checked = self.manual.rooted
        self.own_bytes = int(budget.amount) if budget.kind == "bytes" else None
        """The budget in bytes: None for "min", and for a share until `settle` is called."""
        self.raised_bytes = 0
        """A share's bytes, where it was taken of several forward passes or of a larger step."""
        self.baseline_bytes = 0
        """The unplanned peak of the pass that was planned last."""
        self.refused_bytes = 0
        """The limit that the pass which was refused last would have needed."""
        self._current = _Current()
        self._least_holding: set[Schedule] = set()
        """Schedules that keep more than a portion's `hold_bytes`, because none keeps less."""
        self.rounding = NO_ROUNDING
        self.exact = False
        """Whether the user's `exact=True` has kept a step from being chunked."""
        self.offloads = False
        """Whether the user has asked for `offload=True`."""
        self._settled_on_bytes: int | None = None
        self.headroom: Headroom | None = None
        """What a total budget leaves for the present call."""
        self._stretches: dict[int, int] = {}
        """The budget to which each aim of a headroom has had to grow."""
        self._known: dict[int, dict[Schedule, None]] = {}
        self._solver: tuple[Problem, solve.Solver] | None = None

    def allow(self, headroom: Headroom) -> None:
        """Take the budget from what a total leaves, until this is called again."""
        stretched_bytes = self._stretches.get(headroom.aim_bytes, math.inf)
        holds = stretched_bytes <= headroom.utmost_bytes
        self.headroom = headroom
        self.budget_bytes = int(stretched_bytes) if holds else headroom.aim_bytes

    @property
    def whole_bytes(self) -> int | None:
        """The budget of the whole step."""
        return max(self.own_bytes or 0, self.raised_bytes) if self.raised_bytes else self.own_bytes

    @property
    def portion(self) -> Portion:
        """What the pass that this thread is planning may take."""
        return self._current.portion or Portion(self.whole_bytes)

    @property
    def budget_bytes(self) -> int | None:
        """The limit of the present portion. Assigning to it sets the budget of the whole step."""
        return self.portion.limit_bytes

    @budget_bytes.setter
    def budget_bytes(self, nbytes: int | None) -> None:
        self.own_bytes = nbytes

    @contextlib.contextmanager
    def within(self, portion: Portion | None) -> Iterator[None]:
        """Plan for a part of the budget, or given None for all of it."""
        with undoing(setattr, self._current, "portion", self._current.portion):
            self._current.portion = portion
            yield

    def settle(self, baseline_peak_bytes: int, rounding: Rounding, doubt_bytes: int = 0) -> None:
        """Turn a share into bytes, given the unplanned peak. Later calls leave those bytes alone.

        The real unplanned peak may be `doubt_bytes` higher, which a share of 100% or more must
        cover.
        """
        self.rounding = rounding
        self.baseline_bytes = baseline_peak_bytes
        if not self._is_unsettled:
            return
        covered_bytes = baseline_peak_bytes + (doubt_bytes if self.budget.amount >= 1 else 0)
        self.budget_bytes = int(self.budget.amount * covered_bytes)
        self._settled_on_bytes = baseline_peak_bytes

    def foresee(self, baseline_peak_bytes: int) -> int | None:
        """The budget in bytes that `settle` would arrive at. Nothing is changed."""
        if not self._is_unsettled:
            return self.budget_bytes
        return int(self.budget.amount * baseline_peak_bytes)

    def stretched(self, solution: Solution, slack_bytes: int) -> Solution:
        """The solution, made feasible if it is over a total's aim but within the total itself."""
        if solution.status != "over budget" or self._current.portion is not None:
            return solution
        fits = self.stretch_to(self.needed_bytes(solution.peak_bytes, slack_bytes))
        return replace(solution, status="feasible") if fits else solution

    def stretch_to(self, needed_bytes: int) -> bool:
        """Let a total give up its margins until the step has `needed_bytes`. False if it cannot."""
        if not (headroom := self.headroom) or needed_bytes > headroom.utmost_bytes:
            return False
        grown_bytes = min(int(_STRETCH * needed_bytes), headroom.utmost_bytes)
        self.budget_bytes = self._stretches[headroom.aim_bytes] = grown_bytes
        return True

    @property
    def _is_unsettled(self) -> bool:
        is_share = self.budget.kind == "share"
        return is_share and self.budget_bytes is None and self._settled_on_bytes is None

    def needed_bytes(self, peak_bytes: int, slack_bytes: int = 0) -> int:
        """The smallest budget that admits this predicted peak."""
        return math.ceil((peak_bytes + slack_bytes) / (1 - _MARGIN_SHARE)) + _MARGIN_BYTES + 1

    def room_bytes(self, slack_bytes: int = 0) -> int | None:
        """The largest predicted peak that the budget admits, or None for "min"."""
        if self.budget_bytes is None:
            return None
        return int((self.budget_bytes - _MARGIN_BYTES) * (1 - _MARGIN_SHARE)) - slack_bytes

    def measuring_bytes(self, unsettled_bytes: float = math.inf) -> float:
        """The memory that measuring a kernel may take, beside what the step holds meanwhile."""
        limit_bytes = unsettled_bytes if self.budget_bytes is None else self.budget_bytes
        limit_bytes = self.headroom.utmost_bytes if self.headroom else limit_bytes
        return limit_bytes - current_reserve().lasting_bytes

    def rounding_bytes(self, problem: Problem, schedule: Schedule) -> int:
        """The most that the allocator's oversized blocks can add to a schedule's peak."""
        largest = self.rounding.at_largest(problem)
        if largest is problem:
            return 0
        return simulate(largest, schedule).peak_bytes - simulate(problem, schedule).peak_bytes

    def admits(self, peak_bytes: int, eager_bytes: int) -> bool:
        """Whether a plan may go without margins, since both it and eager's step fit the budget."""
        if self.budget_bytes is None or self.portion.hold_bytes is not None:
            return False
        return max(peak_bytes, eager_bytes) <= self.budget_bytes

    def check_names(self, problem: Problem) -> None:
        """Check `keep=` and `recompute=` for a function, whose modules only its ops name."""
        if not self._names_checked:
            self.manual.check(dict.fromkeys(op.module for op in problem.ops))
            self._names_checked = True

    def solve(self, problem: Problem, slack_bytes: int = 0) -> Solution:
        """The fastest schedule in the budget, or else the smallest, marked "over budget"."""
        require_plannable(len(problem.ops))
        self.check_names(problem)
        solution = self.recall(problem, slack_bytes)
        if solution is None:
            solution = self._solve_holding(problem, self.room_bytes(slack_bytes))
            if self.rounding.leftover_bytes or self.portion.hold_bytes is not None:
                peak_bytes = simulate(problem, solution.schedule).peak_bytes
                solution = replace(solution, peak_bytes=peak_bytes)
        return solution

    def recall(self, problem: Problem, slack_bytes: int = 0) -> Solution | None:
        """The saved plan's schedule, if it is one of this problem and still fits."""
        if self.saved is None or structure(self.saved.problem) != structure(problem):
            return None
        self.learn(problem, self.saved.schedule)
        return next(self.fitting(problem, [self.saved.schedule], slack_bytes), None)

    def ladder(self, problem: Problem) -> list[Schedule]:
        """Solve for a range of peaks, from the unplanned one to the lowest, for `refit` to pick."""
        if self.budget_bytes is None:
            return [self._solve(problem, None).schedule]
        rungs = [self._solve(problem, unplanned_peak_bytes(self.rounding.at_largest(problem)))]
        while rungs[-1].status != "over budget" and rungs[-1].peak_bytes > 0:
            rungs.append(self._solve(problem, int(rungs[-1].peak_bytes * _LADDER_STEP)))
        return list(dict.fromkeys(rung.schedule for rung in rungs))

    def is_snug(self, solution: Solution, slack_bytes: int) -> bool:
        """Whether it recomputes nothing, or leaves too little room for a higher rung to fit."""
        room_bytes = self.room_bytes(slack_bytes)
        if room_bytes is None:
            return False
        return not solution.extra_seconds or solution.peak_bytes > _LADDER_STEP * room_bytes

    def learn(self, problem: Problem, schedule: Schedule) -> None:
        """Let `refit` offer this schedule for problems with the same ops."""
        self._known.setdefault(structure(problem), {})[schedule] = None

    def refit(self, problem: Problem, slack_bytes: int = 0) -> Solution | None:
        """Without solving, the shortest known schedule that fits, or for "min" the smallest."""
        known = sorted(self._known.get(structure(problem), ()), key=len)
        fitting = self.fitting(problem, known, slack_bytes)
        if self.budget_bytes is None:
            return min(fitting, key=lambda solution: solution.peak_bytes, default=None)
        return next(fitting, None)

    def fitting(
        self, problem: Problem, schedules: Iterable[Schedule], slack_bytes: int = 0
    ) -> Iterator[Solution]:
        """Those of the schedules that keep the budget, and do as `keep=` and `recompute=` ask."""
        largest, room_bytes = self.rounding.at_largest(problem), self.room_bytes(slack_bytes)
        holding = self._holding(largest, room_bytes)
        for schedule in schedules:
            judged = largest if schedule in self._least_holding else holding
            run = simulate(judged, schedule)
            if room_bytes is not None and run.peak_bytes > room_bytes:
                continue
            if allows(problem, self.manual, schedule):
                run = run if judged is problem else simulate(problem, schedule)
                yield Solution(schedule, run.peak_bytes, run.extra_seconds, "feasible", 0.0, 0.0)

    def refuse(self, problem: Problem, smallest: Solution, slack_bytes: int = 0) -> BudgetError:
        """The error for a problem whose `smallest` schedule is over the budget."""
        assert self.budget_bytes is not None
        self.refused_bytes = needed_bytes = self.needed_bytes(smallest.peak_bytes, slack_bytes)
        causes = [*refusal.causes(problem, smallest.schedule, needed_bytes), *self._own_causes()]
        if self.headroom:
            footprint = self.headroom.footprint
            return refusal.of_total(problem, smallest.schedule, footprint, needed_bytes, causes)
        return refusal.of_step(problem, smallest.schedule, self.budget_bytes, needed_bytes, causes)

    def refuse_work(self, what: str, needed_bytes: int, advice: str) -> BudgetError:
        """The error for work that has no schedule to choose, and takes more than the budget."""
        self.refused_bytes = needed_bytes
        footprint = self.headroom.footprint if self.headroom else None
        return refusal.of_work(what, needed_bytes, self.budget_bytes or 0, footprint, advice)

    def needed_after(self, error: BudgetError) -> int:
        """What the refused work needs. Under a total, `minimum_bytes` counts the weights too."""
        return self.refused_bytes if self.headroom else error.minimum_bytes

    def _own_causes(self) -> Iterator[Cause]:
        """The causes of a refusal that lie in the user's options."""
        if self.manual.keep or self.manual.recompute:
            yield Cause("That is with `keep=` and `recompute=` as given.", "leave those out")
        if self.exact:
            yield Cause("`exact=True` rules out chunking.", "allow chunking")

    def _holding(self, problem: Problem, room_bytes: int | None) -> Problem:
        hold_bytes = self.portion.hold_bytes
        if hold_bytes is None or room_bytes is None:
            return problem
        return with_hold(problem, hold_bytes, room_bytes)

    def _solve_holding(self, problem: Problem, room_bytes: int | None) -> Solution:
        """Solve for a schedule that keeps at most the portion's `hold_bytes`, if there is one."""
        holding = self._holding(problem, room_bytes)
        solution = self._solve(holding, room_bytes)
        if holding is problem or solution.status != "over budget":
            return solution
        run = simulate(self.rounding.at_largest(problem), solution.schedule)
        if room_bytes is not None and run.peak_bytes <= room_bytes:
            solution = replace(solution, status="feasible")
        else:
            solution = self._solve(problem, room_bytes)
        self._least_holding.add(solution.schedule)
        return solution

    def _solve(self, problem: Problem, room_bytes: int | None) -> Solution:
        """Solve, through the disk cache, with the allocator's blocks at their largest."""
        constrained = constrain(self.rounding.at_largest(problem), self.manual)
        key = digest(_solver_digest(), constrained, room_bytes)
        if solution := _solutions.get(key):
            solution = replace(solution, solve_seconds=0.0)
        else:
            if self._solver is None or self._solver[0] is not problem:
                self._solver = problem, solve.Solver(constrained, _TOLERANCE)
            solution = self._solver[1].solve(room_bytes, solve.quick_limit_seconds(problem))
            _solutions.put(key, solution)
        self.learn(problem, solution.schedule)
        return solution


@functools.cache
def _solver_digest() -> str:
    return source_digest(Path(solve.__file__).parent)


def structure(problem: Problem) -> int:
    """A hash of a problem's ops and edges, which ignores their sizes and times."""
    return hash(tuple((op.name, op.inputs, op.outputs, op.recomputable) for op in problem.ops))
