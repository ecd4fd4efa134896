"""Finds the plan for a forward pass that has just ended."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.opaque import Kind, Usages
from autoremat.capture.tape.roots import Expectation
from autoremat.capture.tape.sharding import add_reductions
from autoremat.capture.tape.tape import Tape
from autoremat.compat._torch import view_base
from autoremat.cost.rescale import rescaling_slack_bytes
from autoremat.cost.reserve import current_reserve
from autoremat.offload.transfers import Transfer, profile_with
from autoremat.planning.offloading import Offloader, Scheduled, offload_notes
from autoremat.run.recorded.catch_up import catch_up_bytes, missing_slots
from autoremat.run.recorded.ending import Ending, Turn
from autoremat.run.recorded.fit import Fit, Unmeasured
from autoremat.run.recorded.lower import TapeLowering
from autoremat.run.recorded.notes import notes_about
from autoremat.run.recorded.outline import Outline, sizes_of
from autoremat.run.recorded.passes import RecordedPass
from autoremat.run.recorded.plan_cache import PlanCache
from autoremat.run.recorded.sources import Sources
from autoremat.run.recorded.survey import Survey
from autoremat.run.session import Session
from autoremat.run.weights import Weights
from autoremat.solve.limits import require_plannable
from autoremat.solve.problem import Problem, Schedule, Solution
from autoremat.solve.simulate import simulate, unplanned, unplanned_peak_bytes

_MOST_SOLVES = 4


@dataclass(frozen=True)
class Recording:
    """What is needed to plan a pass, and can be kept until its backward pass without a cycle."""

    session: Session
    usages: Usages
    expectation: Expectation
    tape: Tape
    inputs: Inputs


class PlanSearch:
    """One search: among known fits, then known schedules, and only then with the solver."""

    def __init__(self, recording: Recording, run: RecordedPass, turn: Turn, ending: Ending) -> None:
        self._session, self._planner = recording.session, recording.session.planner
        self._usages, self._tape, self._inputs = recording.usages, recording.tape, recording.inputs
        self._run, self._turn, self._ending = run, turn, ending
        self._measuring_bytes = 0
        self._sizes = sizes_of(self._tape.slots)
        self._kinds: dict[int, Kind] = {}
        """The `Kind` of each custom backward, where the sizes are not the surveyed ones."""

    def find(self, known: PlanCache, notes: Sequence[str], untaped_bytes: int) -> Fit:
        """`untaped_bytes` were held before the tape started. Raises `BudgetError`."""
        tokens = [entry.token for entry in self._tape.entries]
        steps = [] if untaped_bytes else known.steps(self._inputs.kind, tokens, self._ending)
        for step in steps:
            fit = known.fit(step, self._sizes, self._inputs, self._planner.portion)
            if fit and self._reaches(fit):
                return fit
        for step in steps:
            if step.covers(self._sizes, self._planner.budget_bytes is None):
                if fit := self._refit(step):
                    return fit
                break
        with self._session.planning():
            sources = Sources.of(self._tape, self._run.handles(), self._ending)
            read = list(dict.fromkeys(map(view_base, self._tape.externals.values())))
            step = self._survey(sources, Weights.of(self._session.model, read), notes)
            return self._solve(step, step.problem, step.eager, untaped_bytes)

    def revise(self, fit: Fit) -> Fit:
        """Plan a finished forward pass again, for the present roots and reserve."""
        step = fit.step
        with self._session.planning():
            if self._turn.roots:
                step = self._survey(step.sources, step.weights, step.notes)
                problem, eager = step.problem, step.eager
            else:
                problem, eager, self._kinds = fit.bare, fit.bare, fit.kinds
            return self._solve(step, problem, eager, 0, may_recompute=not fit.plain)

    def _reaches(self, fit: Fit) -> bool:
        """Whether this pass can catch up with a known fit inside the budget."""
        step, plan, tape = fit.step, fit.plan, self._tape
        if fit.reserve != current_reserve():
            return False
        if not missing_slots(step, fit.program.keep, tape):
            return True
        peak_bytes = catch_up_bytes(
            step, plan.problem, plan.schedule, fit.transfers, tape, self._turn
        )
        return self._planner.needed_bytes(peak_bytes) <= plan.budget_bytes

    @contextlib.contextmanager
    def _surveying(self) -> Iterator[Survey]:
        run, setting = self._run, (self._inputs.kind, self._inputs.sizes)
        try:
            run.surveyor = Survey(
                self._tape,
                run.handles(),
                self._turn.nodes,
                self._usages,
                setting,
                self._ending.lean,
            )
            yield run.surveyor
        finally:
            run.surveyor = None

    def _survey(self, sources: Sources, weights: Weights, notes: Sequence[str]) -> Outline:
        tape, ending, self._kinds = self._tape, self._ending, {}
        require_plannable(len(tape.entries))
        with self._surveying() as survey:
            survey.run(self._turn.roots)
        add_reductions(ending.units, survey.works, survey.results, survey.leaves)
        costs = self._session.costs(_main_device(tape))
        costs.lend(tape.externals.values())
        lowering = TapeLowering(tape, ending, survey, sources, costs)
        estimate = current_reserve().unplanned.added_to(lowering.problem(eager=True))
        estimate_bytes = unplanned_peak_bytes(estimate)
        limit_bytes = self._planner.foresee(estimate_bytes)
        if limit_bytes is None or limit_bytes >= estimate_bytes:  # or the baseline would be short
            self._measuring_bytes = tape.live_bytes + lowering.measure(math.inf)
        else:
            lowering.measure(self._planner.measuring_bytes(limit_bytes))
        notes = list(dict.fromkeys((*notes, *notes_about(lowering, self._planner.offloads))))
        return Outline(lowering, self._inputs, weights, notes)

    def _solve(
        self,
        step: Outline,
        bare: Problem,
        eager: Problem,
        untaped_bytes: int,
        may_recompute: bool = True,
    ) -> Fit:
        planner = self._planner
        if untaped_bytes:
            bare = replace(bare, reserved_bytes=bare.reserved_bytes + untaped_bytes)
        problem, baseline_bytes = current_reserve().added_to(bare), step.unplanned_peak_bytes(eager)
        planner.settle(baseline_bytes, step.costs.rounding)
        if may_recompute:
            found = self._search(step, problem, baseline_bytes)
        else:
            found = self._plainly(problem, _unsolved(problem, unplanned(problem), "over budget"))
        is_over = found.solution.status == "over budget"
        if is_over and not (untaped_bytes or planner.manual.recompute):
            plain = not step.ending.checkpoints
            own = eager if plain else bare
            if written := self._as_written(step, current_reserve().added_to(own)):
                return replace(self._conclude(step, own, written, baseline_bytes), plain=plain)
        return self._conclude(step, bare, found, baseline_bytes)

    def _search(self, step: Outline, problem: Problem, baseline_bytes: int) -> Scheduled:
        """The fastest schedule that this pass can catch up with, or else one over the budget."""
        planner, slack_bytes = self._planner, step.incoming_bytes(problem)
        ceiling_bytes = self._ceiling(step, baseline_bytes, slack_bytes)
        solve = functools.partial(planner.solve, problem)
        if offloaded := self._offloaded(step, problem, ceiling_bytes, solve):
            return offloaded
        for attempt in range(_MOST_SOLVES):
            fastest = self._fastest(step, problem, slack_bytes, baseline_bytes)
            found = self._plainly(problem, _as_run(step, problem, fastest), slack_bytes)
            found, excess_bytes = self._caught_up(step, problem, found)
            if excess_bytes <= 0 or fastest.status == "over budget":
                return found
            slack_bytes = max(slack_bytes, (planner.room_bytes() or 0) - fastest.peak_bytes)
            slack_bytes += excess_bytes << attempt
        return replace(found, solution=replace(found.solution, status="over budget"))

    def _offloaded(
        self,
        step: Outline,
        problem: Problem,
        slack_bytes: int,
        find: Callable[[int], Solution | None],
    ) -> Scheduled | None:
        """With `offload=True`, a schedule that `find` gives for some slack, with its transfers.

        Under FSDP a pass catches up during its backward pass, too late to send anything away.
        """
        wanted = self._planner.offloads and not step.ending.units
        offloader = Offloader(self._planner, step.costs, wanted)
        for solution in filter(None, map(find, offloader.looser_slacks(problem, slack_bytes))):
            solution = _as_run(step, problem, solution)
            if found := offloader.added_to(problem, solution, slack_bytes, step.movable):
                found, excess_bytes = self._caught_up(step, problem, found)
                if excess_bytes <= 0:
                    return found
        return None

    def _plainly(self, problem: Problem, solution: Solution, slack_bytes: int = 0) -> Scheduled:
        """A solution without transfers."""
        rounding_bytes = self._planner.rounding_bytes(problem, solution.schedule)
        return Scheduled(solution, slack_bytes + rounding_bytes)

    def _caught_up(
        self, step: Outline, problem: Problem, found: Scheduled
    ) -> tuple[Scheduled, int]:
        """`found` with the slack to catch up with it, and by how much it then misses the budget."""
        solution, room_bytes = found.solution, self._planner.room_bytes()
        rounding_bytes = self._planner.rounding_bytes(problem, solution.schedule)
        peak_bytes = self._catch_up_bytes(step, problem, found) + rounding_bytes
        if room_bytes is None or solution.status == "over budget":
            slack_bytes = max(found.slack_bytes, peak_bytes - solution.peak_bytes)
            return replace(found, slack_bytes=slack_bytes), 0
        if not found.transfers:  # moving a recomputation may have raised the solver's peak
            own_bytes = solution.peak_bytes + step.incoming_bytes(problem) + rounding_bytes
            peak_bytes = max(peak_bytes, own_bytes)
        return found, peak_bytes - room_bytes

    def _as_written(self, step: Outline, problem: Problem) -> Scheduled | None:
        """The model's own schedule with no margin, if the budget holds without a plan."""
        solution = _unsolved(problem, step.feasible(step.own_schedule), "feasible")
        found = self._plainly(problem, solution)
        peak_bytes = self._catch_up_bytes(step, problem, found)
        return found if self._planner.admits(peak_bytes, solution.peak_bytes) else None

    def _refit(self, step: Outline) -> Fit | None:
        """A plan for this pass's sizes from the schedules that other sizes were given."""
        bare = step.problem if self._is_surveyed(step) else self._resized(step)
        problem = current_reserve().added_to(bare)
        slack_bytes = step.incoming_bytes(problem) + rescaling_slack_bytes(problem)
        own_bytes = step.unplanned_peak_bytes(bare)
        ceiling_bytes = self._ceiling(step, own_bytes, slack_bytes)
        known = functools.partial(self._known, step, problem)
        if (found := self._offloaded(step, problem, ceiling_bytes, known)) is None:
            if (solution := known(ceiling_bytes)) is None:
                return None
            found = self._plainly(problem, _as_run(step, problem, solution), slack_bytes)
            found, excess_bytes = self._caught_up(step, problem, found)
            if excess_bytes > 0:
                return None
        baseline_bytes = own_bytes - bare.reserved_bytes + step.standing_bytes
        return self._conclude(step, bare, found, baseline_bytes)

    def _known(self, step: Outline, problem: Problem, slack_bytes: int) -> Solution | None:
        """A schedule from other sizes. The ladder is solved when none so far suits the budget."""
        planner = self._planner
        found = planner.refit(problem, slack_bytes)
        if step.laddered or (found and planner.is_snug(found, slack_bytes)):
            return found
        with self._session.planning():
            planner.ladder(step.problem)
        if step.ending.checkpoints:
            planner.learn(step.problem, step.own_schedule)
        step.laddered = True
        return planner.refit(problem, slack_bytes)

    def _is_surveyed(self, step: Outline) -> bool:
        return (step.sizes, step.inputs.sizes) == (self._sizes, self._inputs.sizes)

    def _resized(self, step: Outline) -> Problem:
        """The step's problem at this pass's sizes, with their own workspace."""
        problem, known = step.at(self._sizes), {}
        with self._surveying() as survey:
            for op, work in step.opaque.items():
                self._kinds[op] = survey.kind_of(self._turn.own_nodes[work.node])
                if usage := self._usages.get(self._kinds[op]):
                    known[op] = step.measured_work(problem, op, usage)
            limit_bytes = self._planner.measuring_bytes()
            return step.workspaces.measured(
                problem, self._tape, lambda: self._turn.own_nodes, survey, known, limit_bytes
            )

    def _catch_up_bytes(self, step: Outline, problem: Problem, found: Scheduled) -> int:
        """The peak of catching up. With "min", at least the peak that this pass has had."""
        schedule, transfers = found.solution.schedule, found.transfers
        peak_bytes = catch_up_bytes(step, problem, schedule, transfers, self._tape, self._turn)
        if self._planner.budget_bytes is not None:
            return peak_bytes
        past_bytes = max(self._tape.peak_bytes, self._tape.foreseen_bytes, self._measuring_bytes)
        return max(peak_bytes, past_bytes + step.standing_bytes)

    def _ceiling(self, step: Outline, baseline_bytes: int, slack_bytes: int) -> int:
        """The slack that also keeps the plan below what the model's own checkpoints would need."""
        planner = self._planner
        if planner.budget_bytes is None or not step.ending.checkpoints:
            return slack_bytes
        return max(slack_bytes, planner.budget_bytes - planner.needed_bytes(baseline_bytes))

    def _fastest(
        self, step: Outline, problem: Problem, slack_bytes: int, baseline_bytes: int
    ) -> Solution:
        ceiling = self._ceiling(step, baseline_bytes, slack_bytes)
        found, room_bytes = (
            self._planner.solve(problem, ceiling),
            self._planner.room_bytes(slack_bytes),
        )
        if found.status == "over budget" and room_bytes and found.peak_bytes <= room_bytes:
            return replace(found, status="feasible")
        return found

    def _conclude(self, step: Outline, bare: Problem, found: Scheduled, baseline_bytes: int) -> Fit:
        solution, transfers = found.solution, found.transfers
        reserve, program = current_reserve(), step.program(solution.schedule, transfers)
        problem = reserve.added_to(bare)
        plan = self._session.conclude(
            problem,
            solution,
            costs=step.costs,
            capture="recorded",
            baseline_peak_bytes=baseline_bytes,
            baseline_seconds=sum(op.seconds for op in problem.ops),
            weights=step.weights,
            slack_bytes=found.slack_bytes,
            notes=(*step.notes, *offload_notes(problem, transfers)),
            code=step.listing(solution.schedule),
        )
        kinds = self._kinds or {op: work.kind for op, work in step.opaque.items() if work.kind}
        fit = Fit(
            step, self._inputs, self._sizes, bare, plan, program, self._run.numels, reserve, kinds
        )
        fit.transfers = transfers
        fit.unmeasured, fit.portion = self._unmeasured(fit), self._planner.portion
        return fit

    def _unmeasured(self, fit: Fit) -> dict[int, Unmeasured]:
        step, problem, schedule = fit.step, fit.plan.problem, fit.plan.schedule
        if not step.opaque:
            return {}
        held = _held_around(problem, schedule, fit.transfers)
        unplanned_held = _held_around(step.eager, step.own_schedule)
        return {
            work.node: Unmeasured(
                work.name,
                work.module,
                fit.kinds[op],
                held[op] + step.copied_bytes(problem, op),
                unplanned_held[op],
            )
            for op, work in step.opaque.items()
            if self._usages.get(fit.kinds[op]) is None
        }


def _held_around(
    problem: Problem, schedule: Schedule, transfers: Sequence[Transfer] = ()
) -> dict[int, int]:
    """For each op, the bytes held while it last runs, without its results and its workspace."""
    ops, sizes = problem.ops, problem.tensor_bytes
    profile = zip(schedule, profile_with(problem, schedule, transfers), strict=True)
    return {
        op: held - ops[op].workspace_bytes - sum(sizes[tensor] for tensor in ops[op].outputs)
        for op, held in profile
    }


def _unsolved(problem: Problem, schedule: Schedule, status: Any) -> Solution:
    run = simulate(problem, schedule)
    return Solution(schedule, run.peak_bytes, run.extra_seconds, status, 0.0, 0.0)


def _as_run(step: Outline, problem: Problem, solution: Solution) -> Solution:
    schedule = step.feasible(solution.schedule)
    if schedule == solution.schedule:
        return solution
    return replace(solution, schedule=schedule, peak_bytes=simulate(problem, schedule).peak_bytes)


def _main_device(tape: Tape) -> torch.device:
    """The device with the most bytes. Those on any other count against the budget too."""
    totals: dict[torch.device, int] = {}
    for slot in tape.slots:
        totals[slot.layout.device] = totals.get(slot.layout.device, 0) + slot.nbytes
    return max(totals, key=totals.__getitem__, default=torch.device("cpu"))
