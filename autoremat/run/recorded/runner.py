"""Runs each call of a model that does not trace."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autoremat.capture.tape import storages
from autoremat.capture.tape.inputs import Inputs, tensors_in
from autoremat.capture.tape.opaque import Usages
from autoremat.capture.tape.rollback import rollback
from autoremat.capture.tape.roots import Expectation, Reach, is_scalar
from autoremat.capture.tape.tape import Tape
from autoremat.capture.weightless import dry_run
from autoremat.compat import _torch
from autoremat.errors import BudgetError
from autoremat.plan.plan import Plan
from autoremat.planning.portion import saved_bytes
from autoremat.run.ledger import Costing
from autoremat.run.recorded.backward_checks import Review
from autoremat.run.recorded.borrowing import Borrowing
from autoremat.run.recorded.buffers import restored_on_refusal
from autoremat.run.recorded.catch_up import belated, to_keep
from autoremat.run.recorded.ending import Ending, Remains
from autoremat.run.recorded.fit import Fit
from autoremat.run.recorded.keep_policy import KeepPolicy
from autoremat.run.recorded.passes import RecordedPass, replayer_for
from autoremat.run.recorded.plan_cache import PlanCache
from autoremat.run.recorded.plan_search import PlanSearch, Recording
from autoremat.run.recorded.playback import Playback
from autoremat.run.recorded.recurrences import TimeChunks, may_recur
from autoremat.run.recorded.running import running_pass
from autoremat.run.recorded.sources import watch_results
from autoremat.run.recorded.untaped import Untaped
from autoremat.run.recorded.workspace import Sampled
from autoremat.run.session import Session
from autoremat.support.collector import nothing_promoted
from autoremat.support.undo import locked, undoing

log = logging.getLogger("autoremat")

_TRANSFORMED = (
    "This call runs inside a torch.func transform, which allows no recomputation, so autoremat's "
    "budget does not hold for it."
)


class Recorded:
    """The user's `forward` runs for real, once for each call, and under ordinary autograd."""

    def __init__(
        self,
        session: Session,
        forward: Callable[..., Any],
        reach: Reach = Reach.LOSSES,
        exact: bool = True,
    ) -> None:
        self._session, self._forward = session, forward
        self._chunks_time = not exact and may_recur(session.model)
        self._plans, self._usages, self._expectation = PlanCache(), Usages(), Expectation(reach)
        self._sampled: Sampled = {}
        self._fitted: deque[object] = deque(maxlen=64)
        """Input sizes that have had a plan, each with its budget."""

    def __call__(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], notes: Sequence[str] = ()
    ) -> Any:
        """Run one forward pass. Raises `BudgetError` at its end if no plan fits."""
        if running_pass() is not None:  # an enclosing model plans for this one too
            return self._forward(*args, **kwargs)
        if _torch.inside_func_transform():
            warnings.warn(_TRANSFORMED, stacklevel=1)
            return self._forward(*args, **kwargs)
        planner = self._session.planner
        setting = Inputs.of(args, kwargs).sizes, planner.budget_bytes
        if planner.budget.kind == "min" or setting in self._fitted:
            return _leaving_no_state(self._run, args, kwargs, notes)
        with restored_on_refusal(self._session.model):
            output = _leaving_no_state(self._run, args, kwargs, notes)
        self._fitted.append((setting[0], planner.budget_bytes))
        return output

    def _run(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], notes: Sequence[str]) -> Any:
        session, inputs = self._session, Inputs.of(args, kwargs)
        room_bytes = session.planner.room_bytes()
        claim = session.claim
        needs_tape = claim is not None and claim.may_give_way
        untaped = None if needs_tape else Untaped.find(self._plans, inputs, room_bytes)
        likely = () if untaped else self._plans.likely(inputs, session.planner.portion)
        policy = KeepPolicy(session.model, inputs, likely, room_bytes)
        run = RecordedPass(Tape(policy), session.stats, untaped.allows if untaped else None)
        with run.running(session.model):
            output, notes = self._in_time_chunks(args, kwargs, notes)
        if run.guest is not None and run.started_at is None:
            session.latest, run.tape = run.guest.plan, None
            plan, standing_bytes = session.latest, 0
        elif untaped is not None and run.started_at is None:
            session.latest, run.tape = untaped.plan(run.numels), None
            plan, standing_bytes = session.latest, 0
        else:
            is_late = (untaped or run.guest) and not run.is_surveyed
            untaped_bytes = run.untaped_bytes(tensors_in((args, kwargs))) if is_late else 0
            recording, remains = self._end(run, policy, inputs, output)
            if claim is not None:
                claim.expect(run.saved_bytes)
            is_whole_step = any(map(is_scalar, remains.roots))
            borrow = functools.partial(self._borrowing, run, policy, remains)
            may_borrow = run.guest is None and not run.is_surveyed
            if may_borrow and (borrowing := session.planned(borrow, is_whole_step)):
                borrowing.apply()
                remains = Remains(recording.tape, output, self._expectation, remains.nodes)
                fit = borrowing.fit(remains.ending(recording.tape, run))
                session.latest = fit.plan
            else:
                find = functools.partial(self._fit, run, recording, remains, notes, untaped_bytes)
                fit = session.planned(find, is_whole_step)
            plan, standing_bytes = fit.plan, fit.bare.reserved_bytes - fit.step.standing_bytes
            _report_overshoot(run, fit, untaped_bytes)
            if (on_fit := run.on_fit) is not None:
                run.on_fit = None
                on_fit(fit, remains.turn)
            self._prepare(run, fit, remains)
            run.review = Review(run, recording, fit, remains)
            recording.tape.release()
        session.in_flight.add(run)
        if claim is not None:
            run.claim, planner = claim, session.planner
            slack_bytes = 0 if run.review is None else run.review.slack_bytes
            spare_bytes = plan.budget_bytes - planner.needed_bytes(plan.peak_bytes, slack_bytes)
            saved = functools.partial(_saved_bytes, plan)
            claim.join(run, Costing(plan, spare_bytes, standing_bytes, saved), tensors_in(output))
        return output

    def plan(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], notes: Sequence[str] = ()
    ) -> Plan:
        """Plan from a trial forward pass that keeps almost nothing, and undo that pass."""
        return _leaving_no_state(self._plan, args, kwargs, notes)

    def _plan(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], notes: Sequence[str]) -> Plan:
        fake, (args, kwargs) = dry_run(self._session.model, (args, kwargs))
        session, inputs = self._session, Inputs.of(args, kwargs)
        policy = KeepPolicy(session.model, inputs, (), None)
        run = RecordedPass(Tape(policy, trial=True, fake=fake is not None), session.stats)
        with contextlib.ExitStack() as undo:
            with contextlib.ExitStack() as modes:
                journal = rollback(undo, session.model, self._forward, args, kwargs)
                modes.enter_context(fake or journal)  # a fake mode writes to no real tensor
                with torch.enable_grad(), run.running(session.model):
                    output, notes = self._in_time_chunks(args, kwargs, notes)
            return self._fit(run, *self._end(run, policy, inputs, output), notes, 0).plan

    def _in_time_chunks(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], notes: Sequence[str]
    ) -> tuple[Any, Sequence[str]]:
        """The forward pass's result, and the notes with one more if an RNN ran in chunks."""
        chunks = TimeChunks(self._session.planner, self._chunks_time)
        with chunks.diverting():
            return self._forward(*args, **kwargs), (*notes, *chunks.notes)

    def _end(
        self, run: RecordedPass, policy: KeepPolicy, inputs: Inputs, output: Any
    ) -> tuple[Recording, Remains]:
        session, tape = self._session, run.tape
        assert tape is not None
        nodes = range(run.first_node, _torch.next_sequence_number())
        policy.finish_copies(tape)
        tape.end()
        for slot, position in policy.freed_at.items():
            tape.freed_at[slot] = min(position, tape.freed_at.get(slot, position))
        recording = Recording(session, self._usages, self._sampled, self._expectation, tape, inputs)
        return recording, Remains(tape, output, self._expectation, nodes)

    def _borrowing(
        self, run: RecordedPass, policy: KeepPolicy, remains: Remains
    ) -> Borrowing | None:
        """For a pass that a longer one's plan covers, the way to run it under that plan."""
        alignment, planner = policy.alignment(), self._session.planner
        if alignment is None or self._expectation.lean:
            return None
        fit, tape = alignment.fit, run.tape
        assert tape is not None
        if not fit.can_be_lent(planner):
            return None
        borrowing = Borrowing(alignment, run, tape, remains.ending(tape, run))
        excess_bytes = borrowing.excess_bytes()
        if excess_bytes is None or (excess_bytes and not fit.has_room_for(excess_bytes, planner)):
            return None
        is_lent = locked(self._session.lock, self._plans.lend, fit, tuple(alignment.gaps))
        return borrowing if is_lent else None

    def _fit(
        self,
        run: RecordedPass,
        recording: Recording,
        remains: Remains,
        notes: Sequence[str],
        untaped_bytes: int,
    ) -> Fit:
        """Find the pass's plan. If none fits, try again without room for guesses and outputs."""
        session, expectation = self._session, self._expectation
        ending = remains.ending(recording.tape, run)

        def find(ending: Ending) -> Fit:
            search = PlanSearch(recording, run, remains.turn, ending)
            fit = search.find(PlanCache() if run.is_surveyed else self._plans, notes, untaped_bytes)
            fit.unexpected_bytes = remains.unexpected_bytes
            self._plans.remember(fit, recording.inputs)
            session.latest, expectation.lean = fit.plan, ending.lean
            return fit

        if expectation.lean:
            return locked(session.lock, find, ending.made_lean(remains.droppable))
        try:
            return locked(session.lock, find, ending)
        except BudgetError as refusal:
            lean = ending.made_lean(remains.droppable)
            with contextlib.suppress(BudgetError):
                if lean.dropped or remains.turn.has_functions:
                    return locked(session.lock, find, lean)
            raise refusal

    def _prepare(self, run: RecordedPass, fit: Fit, remains: Remains) -> None:
        """Bring the pass to the state that its program starts from."""
        tape, run.tape = run.tape, None
        assert tape is not None
        sources, ending = fit.step.sources, fit.step.ending
        program = fit.program
        if ending.units:
            program = fit.step.program(belated(fit.step, fit.plan.schedule, tape, remains.turn))
        wanted = program.keep.union(sources.pins, sources.stand_ins)
        if fit.plain:
            wanted = frozenset(index for index in ending.saved if index is not None)
        kept = to_keep(fit, wanted, tape, remains.turn, self._session.planner)
        tape.kept = {slot: tape.kept[slot] for slot in kept}
        tape.parked = {slot: parcel for slot, parcel in tape.parked.items() if slot.index in wanted}
        with _torch.no_function_modes():
            replayer = replayer_for(tape, self._session.stats)
            replayer.held, tape.kept = {slot.index: x for slot, x in tape.kept.items()}, {}
            replayer.hold([tape.slots[index] for index in wanted], program.away)
            if fit.plain:
                run.hand_back(replayer)
                return
            replayer.borrowed.clear()
            for index in ending.loose & wanted:
                replayer.held[index] = storages.copy(replayer.held[index])
            watch_results(remains, replayer)
            sources.secure(tape, run.handles(), replayer, bool(ending.units))
            for index in program.keep.intersection(sources.stand_ins):
                replayer.held[index] = replayer.borrowed[index]
        run.playback = Playback(program, replayer, self._expectation.widen, fit.absent)
        run.clears_casts = bool(ending.casts)


def _saved_bytes(plan: Plan) -> int:
    """What the pass would save without a plan, which its own checkpoints may keep lower."""
    return min(saved_bytes(plan.problem), plan.baseline_peak_bytes)


def _leaving_no_state(action: Callable[..., Any], *args: Any) -> Any:
    """`action(*args)`, after which this thread is as it was, wherever an interrupt has landed."""
    restore = _torch.thread_state()
    try:
        modes = _torch.dispatch_modes()
        with undoing(), undoing(_torch.set_dispatch_modes, modes), nothing_promoted():
            return action(*args)
    except BaseException:
        restore()
        raise


def _report_overshoot(run: RecordedPass, fit: Fit, untaped_bytes: int) -> None:
    """Warn if the pass went over the budget. The rest of the step fits, so it is no error."""
    assert run.tape is not None
    held_bytes, budget_bytes = run.tape.peak_bytes + untaped_bytes, fit.plan.budget_bytes
    if held_bytes > budget_bytes:
        message = "A forward pass unlike earlier ones held up to %d bytes, over the budget of %d."
        log.warning(message, held_bytes, budget_bytes)
