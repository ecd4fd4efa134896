"""Finds the plan for a forward pass that has just ended."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from autoremat._torch import view_base
from autoremat.cost.rescale import rescaling_slack_bytes
from autoremat.planner import require_plannable
from autoremat.recorded import notes as noting
from autoremat.recorded.catch_up import catch_up_bytes, missing_slots
from autoremat.recorded.ending import Ending, Remains
from autoremat.recorded.inputs import Inputs
from autoremat.recorded.known import Known
from autoremat.recorded.lower import Lowering
from autoremat.recorded.passes import Pass
from autoremat.recorded.sharding import add_reductions
from autoremat.recorded.sources import Sources
from autoremat.recorded.steps import Fit, Step, sizes_of
from autoremat.recorded.survey import Survey
from autoremat.recorded.tape import Tape
from autoremat.reserve import current_reserve
from autoremat.run.session import Session, Weights
from autoremat.solve.problem import Problem, Solution
from autoremat.solve.simulate import simulate, unplanned

_MOST_SOLVES = 4


class Fitting:
    """One search: among known fits, then known schedules, and only then with the solver."""

    def __init__(
        self, session: Session, run: Pass, inputs: Inputs, remains: Remains, ending: Ending
    ) -> None:
        assert run.tape is not None
        self._session, self._planner = session, session.planner
        self._run, self._inputs, self._remains, self._ending = run, inputs, remains, ending
        self._tape: Tape = run.tape
        self._sizes = sizes_of(run.tape.slots)

    def find(self, known: Known, notes: Sequence[str], untaped_bytes: int) -> Fit:
        """`untaped_bytes` were held before the tape started. Raises `BudgetError`."""
        tokens = [entry.token for entry in self._tape.entries]
        step = None if untaped_bytes else known.step(self._inputs.kind, tokens, self._ending)
        if step is not None and (fit := known.fit(step, self._sizes)) and self._reaches(fit):
            return fit
        if step is not None and step.covers(self._sizes) and (fit := self._refit(step)):
            return fit
        with self._session.planning():
            step = self._survey(notes)
            return self._solve(step, untaped_bytes)

    def _reaches(self, fit: Fit) -> bool:
        """Whether this pass can catch up with a known fit inside the budget."""
        step, plan, tape = fit.step, fit.plan, self._tape
        if fit.reserve != current_reserve():
            return False
        if not missing_slots(step, fit.program.keep, tape):
            return True
        peak_bytes = catch_up_bytes(step, plan.problem, plan.schedule, tape, self._remains)
        return self._planner.needed_bytes(peak_bytes) <= plan.budget_bytes

    def _survey(self, notes: Sequence[str]) -> Step:
        run, tape, ending = self._run, self._tape, self._ending
        require_plannable(len(tape.entries))
        handles = run.handles()
        survey = run.surveyor = Survey(tape, handles, self._remains.nodes)
        try:
            survey.run(self._remains.roots)
        finally:
            run.surveyor = None
        add_reductions(ending.units, survey.works, survey.results, survey.leaves)
        costs = self._session.costs(_main_device(tape))
        lowering = Lowering(tape, ending, survey, Sources.of(tape, handles, ending), costs)
        weights = Weights.of(
            self._session.model, list(dict.fromkeys(map(view_base, tape.externals.values())))
        )
        estimate = current_reserve().unplanned.added_to(lowering.problem(eager=True))
        estimate_bytes = simulate(estimate, unplanned(estimate)).peak_bytes
        limit_bytes = self._planner.foresee(estimate_bytes, costs.device, weights.trainable_bytes)
        lowering.measure(float("inf") if limit_bytes is None else limit_bytes)
        return Step(
            lowering, self._inputs, weights, [*notes, *noting.about(lowering, self._remains)]
        )

    def _solve(self, step: Step, untaped_bytes: int) -> Fit:
        planner, problem = self._planner, current_reserve().added_to(step.problem)
        if untaped_bytes:
            problem = replace(problem, reserved_bytes=problem.reserved_bytes + untaped_bytes)
        baseline_bytes = step.unplanned_peak_bytes(step.eager)
        planner.settle(baseline_bytes, step.costs.device, step.weights.trainable_bytes)
        slack_bytes = step.incoming_bytes(problem)
        for attempt in range(_MOST_SOLVES):
            found = self._fastest(step, problem, slack_bytes, baseline_bytes)
            solution = _as_run(step, problem, found)
            peak_bytes = max(solution.peak_bytes, self._catch_up_bytes(step, problem, solution))
            if found.status == "over budget" or planner.budget_bytes is None:
                slack_bytes = max(slack_bytes, peak_bytes - solution.peak_bytes)
                break
            excess_bytes = self._excess_bytes(step, problem, solution, peak_bytes)
            if excess_bytes <= 0:
                break
            slack_bytes = max(slack_bytes, planner.room_bytes() - found.peak_bytes)  # type: ignore[operator]
            slack_bytes += excess_bytes << attempt
        else:
            solution = replace(solution, status="over budget")
        return self._conclude(step, problem, solution, slack_bytes, baseline_bytes)

    def _refit(self, step: Step) -> Fit | None:
        planner = self._planner
        if not step.laddered:
            with self._session.planning():
                planner.ladder(step.problem)
            if step.ending.checkpoints:
                planner.learn(step.problem, step.own_schedule)
            step.laddered = True
        bare = step.at(self._sizes)
        problem = current_reserve().added_to(bare)
        slack_bytes = step.incoming_bytes(problem) + rescaling_slack_bytes(problem)
        own_bytes = step.unplanned_peak_bytes(bare)
        if (found := planner.refit(problem, self._ceiling(step, own_bytes, slack_bytes))) is None:
            return None
        solution = _as_run(step, problem, found)
        peak_bytes = max(solution.peak_bytes, self._catch_up_bytes(step, problem, solution))
        if planner.budget_bytes is None:
            slack_bytes = max(slack_bytes, peak_bytes - solution.peak_bytes)
        elif self._excess_bytes(step, problem, solution, peak_bytes) > 0:
            return None
        baseline_bytes = own_bytes - bare.reserved_bytes + step.standing_bytes
        return self._conclude(step, problem, solution, slack_bytes, baseline_bytes)

    def _excess_bytes(
        self, step: Step, problem: Problem, solution: Solution, peak_bytes: int
    ) -> int:
        room_bytes = self._planner.room_bytes()
        assert room_bytes is not None
        return max(peak_bytes, solution.peak_bytes + step.incoming_bytes(problem)) - room_bytes

    def _catch_up_bytes(self, step: Step, problem: Problem, solution: Solution) -> int:
        """With "min", also the peak that this pass has had, for the budget to cover."""
        peak_bytes = catch_up_bytes(step, problem, solution.schedule, self._tape, self._remains)
        if self._planner.budget_bytes is not None:
            return peak_bytes
        return max(peak_bytes, self._tape.peak_bytes + step.standing_bytes)

    def _ceiling(self, step: Step, baseline_bytes: int, slack_bytes: int) -> int:
        """The slack that also keeps the plan below what the model's own checkpoints would need."""
        planner = self._planner
        if planner.budget_bytes is None or not step.ending.checkpoints:
            return slack_bytes
        return max(slack_bytes, planner.budget_bytes - planner.needed_bytes(baseline_bytes))

    def _fastest(
        self, step: Step, problem: Problem, slack_bytes: int, baseline_bytes: int
    ) -> Solution:
        ceiling = self._ceiling(step, baseline_bytes, slack_bytes)
        found, room_bytes = (
            self._planner.solve(problem, ceiling),
            self._planner.room_bytes(slack_bytes),
        )
        if found.status == "over budget" and room_bytes and found.peak_bytes <= room_bytes:
            return replace(found, status="feasible")
        return found

    def _conclude(
        self,
        step: Step,
        problem: Problem,
        solution: Solution,
        slack_bytes: int,
        baseline_bytes: int,
    ) -> Fit:
        program = step.program(solution.schedule)
        plan = self._session.conclude(
            problem,
            solution,
            costs=step.costs,
            capture="recorded",
            baseline_peak_bytes=baseline_bytes,
            baseline_seconds=sum(op.seconds for op in problem.ops),
            weights=step.weights,
            slack_bytes=slack_bytes,
            notes=step.notes,
            code=step.listing(solution.schedule),
        )
        return Fit(
            step, self._inputs, self._sizes, plan, program, self._run.numels, current_reserve()
        )


def _as_run(step: Step, problem: Problem, solution: Solution) -> Solution:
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
