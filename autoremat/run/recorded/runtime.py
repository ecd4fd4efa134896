"""Tells the `Scheduler` what a recorded pass can and cannot do with a schedule."""

from __future__ import annotations

from autoremat.capture.tape.tape import Tape
from autoremat.planning.scheduler import Runtime, Scheduled
from autoremat.run.recorded.catch_up import catch_up_bytes
from autoremat.run.recorded.ending import Turn
from autoremat.run.recorded.outline import Outline
from autoremat.run.session import Session
from autoremat.solve.problem import Problem, Schedule


class TapeRuntime(Runtime):
    """A pass can recompute only when autograd opens a handle, and first has to catch up."""

    def __init__(
        self, session: Session, step: Outline, tape: Tape, turn: Turn, measuring_bytes: int
    ) -> None:
        self._session, self._step, self._tape, self._turn = session, step, tape, turn
        self._measuring_bytes, self.movable = measuring_bytes, step.movable

    def feasible(self, schedule: Schedule) -> Schedule:
        return self._step.feasible(schedule)

    def needed_bytes(self, problem: Problem, found: Scheduled) -> int:
        """Moving a recomputation may also have raised the schedule's own peak."""
        own_bytes = found.solution.peak_bytes + self._step.incoming_bytes(problem)
        return max(self.catching_up_bytes(problem, found), 0 if found.transfers else own_bytes)

    def catching_up_bytes(self, problem: Problem, found: Scheduled) -> int:
        """With "min", that is at least the peak that this pass has had."""
        step, tape, schedule = self._step, self._tape, found.solution.schedule
        peak_bytes = catch_up_bytes(step, problem, schedule, found.transfers, tape, self._turn)
        if self._session.planner.budget_bytes is not None:
            return peak_bytes
        past_bytes = max(tape.peak_bytes, tape.foreseen_bytes, self._measuring_bytes)
        return max(peak_bytes, past_bytes + step.standing_bytes)

    def learn_more(self) -> bool:
        step, planner = self._step, self._session.planner
        if step.laddered:
            return False
        with self._session.planning():
            planner.ladder(step.problem)
        if step.ending.checkpoints:
            planner.learn(step.problem, step.own_schedule)
        step.laddered = True
        return True
