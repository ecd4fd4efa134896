"""Runs each call of a model that does not trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from autoremat import _torch
from autoremat.capture.weightless import faking
from autoremat.plan import Plan
from autoremat.recorded import storages
from autoremat.recorded.ending import Reach, Remains
from autoremat.recorded.fitting import Fitting
from autoremat.recorded.guide import Guide
from autoremat.recorded.inputs import Inputs
from autoremat.recorded.known import Known
from autoremat.recorded.passes import Pass, replayer_for, slot_of
from autoremat.recorded.playback import Playback
from autoremat.recorded.rollback import rollback
from autoremat.recorded.sources import watch_results
from autoremat.recorded.steps import Fit
from autoremat.recorded.tape import Tape
from autoremat.run.session import Session
from autoremat.solve.simulate import simulate

_AMPLE = 2  # a step that varies runs without a tape only if this many of it would fit


class Recorded:
    """The user's `forward` runs for real, once for each call, and under ordinary autograd."""

    def __init__(self, session: Session, forward: Callable[..., Any]) -> None:
        self._session, self._forward = session, forward
        self._known = Known()
        self._reach = Reach.LOSSES

    def __call__(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], notes: Sequence[str] = ()
    ) -> Any:
        """Run one forward pass. Raises `BudgetError` at its end if no plan fits."""
        if _torch.inside_saved_tensor_hooks():  # an enclosing model plans for this one too
            return self._forward(*args, **kwargs)
        session, inputs = self._session, Inputs.of(args, kwargs)
        guide = Guide(
            session.model, inputs, self._known.guides(inputs), session.planner.room_bytes()
        )
        rehearsal = self._rehearsal(inputs)
        run = Pass(Tape(guide), session.stats, rehearsal and rehearsal.numels)
        with run.running():
            output = self._forward(*args, **kwargs)
        if rehearsal is not None and run.started_at is None:
            session.latest, run.tape = rehearsal.plan, None
        else:
            untaped_bytes = 0 if rehearsal is None else self._interrupted(rehearsal, inputs)
            remains, fit = self._fit(run, guide, inputs, output, notes, untaped_bytes)
            self._prepare(run, fit, remains)
        session.in_flight.add(run)
        return output

    def plan(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], notes: Sequence[str] = ()
    ) -> Plan:
        """Plan from a trial forward pass that keeps almost nothing, and undo that pass."""
        fake, (args, kwargs) = faking(self._session.model, (args, kwargs))
        session, inputs = self._session, Inputs.of(args, kwargs)
        guide = Guide(session.model, inputs, (), None)
        run = Pass(Tape(guide, fake=fake is not None), session.stats)
        with contextlib.ExitStack() as undo:
            with contextlib.ExitStack() as modes:
                modes.enter_context(fake or contextlib.nullcontext())
                modes.enter_context(rollback(undo, session.model, self._forward, args, kwargs))
                with torch.enable_grad(), run.running():
                    output = self._forward(*args, **kwargs)
            return self._fit(run, guide, inputs, output, notes, 0)[1].plan

    def _rehearsal(self, inputs: Inputs) -> Fit | None:
        """The fit of an earlier pass, if it shows that this one should need no plan."""
        fit, steady = self._known.habit(inputs)
        room_bytes = self._session.planner.room_bytes()
        if fit is None or room_bytes is None or len(fit.plan.schedule) > len(fit.plan.problem.ops):
            return None
        return fit if steady or _AMPLE * fit.plan.peak_bytes <= room_bytes else None

    def _interrupted(self, rehearsal: Fit, inputs: Inputs) -> int:
        """A bound on what a pass held when it stopped being like its rehearsal."""
        problem = rehearsal.plan.problem
        profile = simulate(problem, rehearsal.plan.schedule).profile_bytes
        return max(profile[: sum(op.forward for op in problem.ops)])

    def _fit(
        self,
        run: Pass,
        guide: Guide,
        inputs: Inputs,
        output: Any,
        notes: Sequence[str],
        untaped_bytes: int,
    ) -> tuple[Remains, Fit]:
        session, tape = self._session, run.tape
        assert tape is not None
        node_count = _torch.next_sequence_number() - run.first_node
        tape.end()
        for slot, position in guide.freed_at.items():
            tape.freed_at[slot] = min(position, tape.freed_at.get(slot, position))
        remains = Remains(tape, output, self._reach)
        saved = [slot_of(h) if h and h.tensor is None else None for h in run.handles()]
        ending = remains.ending(tape, saved, run.unpacked, node_count)
        with session.lock:
            fit = Fitting(session, run, inputs, remains, ending).find(
                self._known, notes, untaped_bytes
            )
            self._known.remember(fit, inputs)
            session.latest = fit.plan
        return remains, fit

    def _prepare(self, run: Pass, fit: Fit, remains: Remains) -> None:
        """Bring the pass to the state that its program starts from."""
        tape, run.tape = run.tape, None
        assert tape is not None
        sources, ending = fit.step.sources, fit.step.ending
        wanted = fit.program.keep | set(sources.pins)
        tape.kept = {slot: storage for slot, storage in tape.kept.items() if slot.index in wanted}
        with _torch.no_function_modes():
            replayer = replayer_for(tape, self._session.stats)
            replayer.hold([tape.slots[index] for index in wanted])
            replayer.borrowed.clear()
            for index in ending.loose & wanted:
                replayer.held[index] = storages.copy(replayer.held[index])
            watch_results(remains, replayer)
            sources.secure(tape, run.handles(), replayer)
        run.playback = Playback(fit.program, replayer, self._widen)
        run.clears_casts = bool(ending.casts)

    def _widen(self, reach: Reach) -> None:
        self._reach = max(self._reach, reach)
