"""Finds the plan for a forward pass that has just ended."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.opaque import Kind, Usages
from autoremat.capture.tape.roots import Expectation
from autoremat.capture.tape.sharding import add_reductions
from autoremat.capture.tape.tape import Tape
from autoremat.compat._torch import view_base
from autoremat.cost.lower import Lowering
from autoremat.cost.rescale import rescaling_slack_bytes
from autoremat.cost.reserve import current_reserve
from autoremat.planning.scheduler import Scheduled, Scheduler, offload_notes
from autoremat.run.recorded.catch_up import catch_up_bytes, missing_slots
from autoremat.run.recorded.ending import Ending, Turn
from autoremat.run.recorded.fit import Fit, Unmeasured
from autoremat.run.recorded.notes import notes_about
from autoremat.run.recorded.orders import listing
from autoremat.run.recorded.outline import Outline, sizes_of
from autoremat.run.recorded.passes import RecordedPass
from autoremat.run.recorded.plan_cache import PlanCache
from autoremat.run.recorded.runtime import TapeRuntime
from autoremat.run.recorded.sources import Sources
from autoremat.run.recorded.survey import Survey
from autoremat.run.recorded.transcript import Transcript
from autoremat.run.recorded.workspace import Sampled
from autoremat.run.session import Session
from autoremat.run.weights import Weights
from autoremat.solve.limits import require_plannable
from autoremat.solve.problem import Problem, Schedule, Solution
from autoremat.solve.simulate import simulate, unplanned, unplanned_peak_bytes


@dataclass(frozen=True)
class Recording:
    """What is needed to plan a pass, and can be kept until its backward pass without a cycle."""

    session: Session
    usages: Usages
    sampled: Sampled
    expectation: Expectation
    tape: Tape
    inputs: Inputs


class PlanSearch:
    """One search: among known fits, then known schedules, and only then with the solver."""

    def __init__(self, recording: Recording, run: RecordedPass, turn: Turn, ending: Ending) -> None:
        self._session, self._planner = recording.session, recording.session.planner
        self._usages, self._tape, self._inputs = recording.usages, recording.tape, recording.inputs
        self._run, self._turn, self._ending = run, turn, ending
        self._sampled = recording.sampled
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
        transcript = Transcript(tape, ending, survey, sources, costs.allocated_bytes)
        eager = Lowering(transcript.step(eager=True), {}, costs)
        estimate_bytes = unplanned_peak_bytes(current_reserve().unplanned.added_to(eager.problem))
        limit_bytes, kernels = self._planner.foresee(estimate_bytes), eager.kernels.values()
        if limit_bytes is None or limit_bytes >= estimate_bytes:  # or the baseline would be short
            self._measuring_bytes = tape.live_bytes + costs.measure(kernels, math.inf)
        else:
            costs.measure(kernels, self._planner.measuring_bytes(limit_bytes))
        eager.refresh()
        offloads = self._planner.offloads and costs.device.type != "cpu"
        notes = list(dict.fromkeys((*notes, *notes_about(transcript, offloads))))
        return Outline(transcript, eager, self._inputs, weights, notes)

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
        scheduler = self._scheduler(step)
        if may_recompute:
            wished_bytes = self._wished_bytes(step, scheduler, eager, baseline_bytes)
            found = scheduler.solve(problem, step.incoming_bytes(problem), wished_bytes)
        else:
            found = scheduler.plain(problem, _unsolved(problem, unplanned(problem), "over budget"))
        if not (found.fits or untaped_bytes or planner.manual.recompute):
            plain = not step.ending.checkpoints
            own = eager if plain else bare
            if written := self._as_written(step, scheduler, current_reserve().added_to(own)):
                return replace(self._conclude(step, own, written, baseline_bytes), plain=plain)
        return self._conclude(step, bare, found, baseline_bytes)

    def _as_written(
        self, step: Outline, scheduler: Scheduler, problem: Problem
    ) -> Scheduled | None:
        """The model's own schedule with no margin, if the budget holds without a plan."""
        found = scheduler.plain(problem, _unsolved(problem, step.own_schedule, "feasible"))
        peak_bytes = self._runtime(step).catching_up_bytes(problem, found)
        return found if self._planner.admits(peak_bytes, found.solution.peak_bytes) else None

    def _refit(self, step: Outline) -> Fit | None:
        """A plan for this pass's sizes from the schedules that other sizes were given."""
        bare = step.problem if self._is_surveyed(step) else self._resized(step)
        problem, scheduler = current_reserve().added_to(bare), self._scheduler(step)
        slack_bytes = step.incoming_bytes(problem) + rescaling_slack_bytes(problem)
        own_bytes = step.unplanned_peak_bytes(bare)
        wished_bytes = self._wished_bytes(step, scheduler, bare, own_bytes)
        found = scheduler.refit(problem, max(slack_bytes, wished_bytes))
        baseline_bytes = own_bytes - bare.reserved_bytes + step.standing_bytes
        return self._conclude(step, bare, found, baseline_bytes) if found else None

    def _scheduler(self, step: Outline) -> Scheduler:
        """Under FSDP a pass catches up during its backward pass, too late to send anything away."""
        offloads = self._planner.offloads and not step.ending.units
        return Scheduler(self._planner, step.costs, offloads, self._runtime(step))

    def _runtime(self, step: Outline) -> TapeRuntime:
        return TapeRuntime(self._session, step, self._tape, self._turn, self._measuring_bytes)

    def _wished_bytes(
        self, step: Outline, scheduler: Scheduler, eager: Problem, baseline_bytes: int
    ) -> int:
        """The slack that keeps a plan below what the model's own checkpoints would need."""
        if not step.ending.checkpoints:
            return 0
        rounding_bytes = self._planner.rounding_bytes(eager, step.own_schedule)
        return scheduler.slack_above(baseline_bytes + rounding_bytes)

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
            nodes, limit_bytes = (lambda: self._turn.own_nodes), self._planner.measuring_bytes()
            return step.workspaces.measured(
                problem, self._tape, nodes, survey, self._sampled, known, limit_bytes
            )

    def _conclude(self, step: Outline, bare: Problem, found: Scheduled, baseline_bytes: int) -> Fit:
        solution, transfers = found.solution, found.transfers
        reserve, program = current_reserve(), step.program(solution.schedule, transfers)
        problem = reserve.added_to(bare)
        listings = {} if transfers else step.listings
        if solution.schedule not in listings:
            listings[solution.schedule] = listing(program, self._tape.entries)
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
            code=listings[solution.schedule],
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
        held = step.held_around_opaque(problem, schedule, fit.transfers)
        return {
            work.node: Unmeasured(
                work.name,
                work.module,
                fit.kinds[op],
                held[op] + step.copied_bytes(problem, op),
                step.unplanned_around_opaque[op],
            )
            for op, work in step.opaque.items()
            if self._usages.get(fit.kinds[op]) is None
        }


def _unsolved(problem: Problem, schedule: Schedule, status: Any) -> Solution:
    run = simulate(problem, schedule)
    return Solution(schedule, run.peak_bytes, run.extra_seconds, status, 0.0, 0.0)


def _main_device(tape: Tape) -> torch.device:
    """The device with the most bytes. Those on any other count against the budget too."""
    totals: dict[torch.device, int] = {}
    for slot in tape.slots:
        totals[slot.layout.device] = totals.get(slot.layout.device, 0) + slot.nbytes
    return max(totals, key=totals.__getitem__, default=torch.device("cpu"))
