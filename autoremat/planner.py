"""Holds problems against one model's budget, and remembers the schedules that it finds."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import torch

from autoremat import solve
from autoremat.budget import Budget, format_bytes
from autoremat.cache import Cache, digest, source_digest
from autoremat.errors import BudgetError
from autoremat.free_memory import free_bytes
from autoremat.manual import Manual, allows, constrain
from autoremat.plan import Plan
from autoremat.solve.problem import Problem, Schedule, Solution
from autoremat.solve.simulate import simulate, unplanned

MAX_OPS = 200_000
"""The largest step that is planned. A 126-layer Llama has about 14,000 ops."""

_MARGIN_SHARE = {"cpu": 0.002, "cuda": 0.01}  # CUDA's allocator may hand out too large a block
_MARGIN_BYTES = 16 << 10  # scalars, and generator states on their way in and out
_LADDER_STEP = 0.7
_AUTO_SHARE = 0.9  # of free memory; the rest is lost to fragmentation
_OPTIMIZER_COPIES = 2  # Adam's moments, which do not exist yet at the first step

_solutions = Cache("schedules", Solution)


def require_plannable(op_count: int) -> None:
    if op_count > MAX_OPS:
        raise ValueError(
            f"This step has more than {MAX_OPS:,} operators, the most that autoremat plans. "
            "Optimize a part of the model, or shorten the loop that it unrolls."
        )


class Planner:
    """Slack, in the methods below, is memory that the step may need beyond its predicted peak."""

    def __init__(
        self, budget: Budget, saved: Plan | None = None, manual: Manual | None = None
    ) -> None:
        self.budget, self.saved, self.manual = budget, saved, manual or Manual()
        self._names_checked = self.manual.rooted
        self.budget_bytes = int(budget.amount) if budget.kind == "bytes" else None
        """None for "min", and until `settle` has been called."""
        self._settled_on_bytes: int | None = None
        self._settled_earlier = False
        self._margin_share = 0.0
        self._known: dict[int, dict[Schedule, None]] = {}
        self._solver: tuple[Problem, solve.Solver] | None = None

    def settle(self, baseline_peak_bytes: int, device: torch.device, trainable_bytes: int) -> None:
        """Turn a share, or "auto", into bytes. Only the first call counts."""
        self._margin_share = _MARGIN_SHARE.get(device.type, _MARGIN_SHARE["cuda"])
        self._settled_earlier = self._settled_on_bytes is not None
        if self.budget_bytes is None and self.budget.kind != "min":
            self._settled_on_bytes = baseline_peak_bytes
            self.budget_bytes = self.foresee(baseline_peak_bytes, device, trainable_bytes)

    def foresee(
        self, baseline_peak_bytes: int, device: torch.device, trainable_bytes: int
    ) -> int | None:
        """What `settle` would make of the budget."""
        if self.budget_bytes is not None or self.budget.kind == "min":
            return self.budget_bytes
        if self.budget.kind == "share":
            return int(self.budget.amount * baseline_peak_bytes)
        return auto_bytes(free_bytes(device), trainable_bytes)

    def needed_bytes(self, peak_bytes: int, slack_bytes: int = 0) -> int:
        """The smallest budget that admits this predicted peak."""
        return math.ceil(peak_bytes / (1 - self._margin_share)) + _MARGIN_BYTES + slack_bytes + 1

    def room_bytes(self, slack_bytes: int = 0) -> int | None:
        """The largest predicted peak that the budget admits, or None for "min"."""
        if self.budget_bytes is None:
            return None
        return int((self.budget_bytes - _MARGIN_BYTES - slack_bytes) * (1 - self._margin_share))

    def check_names(self, problem: Problem) -> None:
        """A function's modules are known only from its ops, so its first problem must match."""
        if not self._names_checked:
            self.manual.check(dict.fromkeys(op.module for op in problem.ops))
            self._names_checked = True

    def solve(self, problem: Problem, slack_bytes: int = 0) -> Solution:
        """The fastest schedule in the budget, or else the smallest, marked "over budget"."""
        require_plannable(len(problem.ops))
        self.check_names(problem)
        solution = self.recall(problem, slack_bytes)
        return solution or self._solve(problem, self.room_bytes(slack_bytes))

    def recall(self, problem: Problem, slack_bytes: int = 0) -> Solution | None:
        """The saved plan's schedule, if it is one of this problem and still fits."""
        if self.saved is None or structure(self.saved.problem) != structure(problem):
            return None
        self.learn(problem, self.saved.schedule)
        return self._fitting(problem, self.saved.schedule, slack_bytes)

    def ladder(self, problem: Problem) -> list[Schedule]:
        """Learn schedules from no recomputation down to the lowest peak, for `refit`."""
        if self.budget_bytes is None:
            return [self._solve(problem, None).schedule]
        rungs = [self._solve(problem, simulate(problem, unplanned(problem)).peak_bytes)]
        while rungs[-1].status != "over budget" and rungs[-1].peak_bytes > 0:
            rungs.append(self._solve(problem, int(rungs[-1].peak_bytes * _LADDER_STEP)))
        return list(dict.fromkeys(rung.schedule for rung in rungs))

    def learn(self, problem: Problem, schedule: Schedule) -> None:
        """Let `refit` offer this schedule for problems with the same ops."""
        self._known.setdefault(structure(problem), {})[schedule] = None

    def refit(self, problem: Problem, slack_bytes: int = 0) -> Solution | None:
        """The shortest known schedule that fits a problem with other sizes, if there is one."""
        known = sorted(self._known.get(structure(problem), ()), key=len)
        return next(filter(None, (self._fitting(problem, s, slack_bytes) for s in known)), None)

    def refuse(self, problem: Problem, smallest: Solution, slack_bytes: int = 0) -> BudgetError:
        """The error for a problem whose `smallest` schedule is over the budget."""
        assert self.budget_bytes is not None
        minimum_bytes = self.needed_bytes(smallest.peak_bytes, slack_bytes)
        op = problem.ops[smallest.schedule[simulate(problem, smallest.schedule).peak_step]]
        causes = ""
        results_bytes = sum(problem.tensor_bytes[tensor] for tensor in problem.results)
        if 2 * results_bytes > minimum_bytes:
            causes += f" Outputs and new gradients alone take {format_bytes(results_bytes)}."
        if self.budget.kind == "share" and self._settled_earlier and self._settled_on_bytes:
            causes += (
                f" The budget was fixed at the first call, as {self.budget.amount:.0%} of that "
                f"input's {format_bytes(self._settled_on_bytes)}; a larger input needs more."
            )
        if self.manual:
            causes += " That is with `keep=` and `recompute=` as given."
        return BudgetError(
            f"Cannot fit {format_bytes(self.budget_bytes)}. The smallest plan found needs "
            f"{format_bytes(minimum_bytes)} ({minimum_bytes:,} bytes), peaking in "
            f"`{op.module or 'the top module'}` at {op.name}.{causes} "
            'Raise the budget, use "min" or shrink the batch.',
            minimum_bytes,
        )

    def _fitting(self, problem: Problem, schedule: Schedule, slack_bytes: int) -> Solution | None:
        run, room_bytes = simulate(problem, schedule), self.room_bytes(slack_bytes)
        if room_bytes is not None and run.peak_bytes > room_bytes:
            return None
        if not allows(problem, self.manual, schedule):
            return None
        return Solution(schedule, run.peak_bytes, run.extra_seconds, "feasible", 0.0, 0.0)

    def _solve(self, problem: Problem, room_bytes: int | None) -> Solution:
        constrained = constrain(problem, self.manual)
        key = digest(source_digest(Path(solve.__file__).parent), constrained, room_bytes)
        if solution := _solutions.get(key):
            solution = replace(solution, solve_seconds=0.0)
        else:
            if self._solver is None or self._solver[0] is not problem:
                self._solver = problem, solve.Solver(constrained)
            solution = self._solver[1].solve(room_bytes)
            _solutions.put(key, solution)
        self.learn(problem, solution.schedule)
        return solution


def structure(problem: Problem) -> int:
    """A name for a problem's ops and edges, whatever their sizes."""
    return hash(tuple((op.name, op.inputs, op.outputs, op.recomputable) for op in problem.ops))


def auto_bytes(available_bytes: int, trainable_bytes: int) -> int:
    """The budget "auto" on a device with this much free."""
    return max(0, int(available_bytes * _AUTO_SHARE) - _OPTIMIZER_COPIES * trainable_bytes)
