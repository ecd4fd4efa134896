"""Decides, for each call of a step that does not trace whole, whether it runs in segments."""

from __future__ import annotations

import gc
import operator
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from autoremat.budget import Budget
from autoremat.capture.graphs._dynamo_frames import call_in_segments
from autoremat.capture.graphs.thread_state import Modes
from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.sharding import is_sharded
from autoremat.compat import _torch
from autoremat.cost.reserve import NO_RESERVE, reserving
from autoremat.planning.options import Options
from autoremat.run.deferred import break_graphs_at_heads
from autoremat.run.recorded.ending import Turn
from autoremat.run.recorded.fit import Fit
from autoremat.run.recorded.passes import RecordedPass
from autoremat.run.recorded.running import running_pass
from autoremat.run.segments.division import Divider, Division
from autoremat.run.segments.passes import SegmentedPass
from autoremat.run.segments.survey import Graphs, GraphSurvey
from autoremat.run.session import Session

_STEPS_TO_WAIT = 8  # unless the user asked for graphs: a short job would not repay their tracing
_MOST_SURVEYS = 16
_MOST_KINDS = 8
_BUDGET_STEP = 1.1


@dataclass
class _Known:
    """What earlier calls have shown, for one kind of arguments and one training mode."""

    steps: int = 0
    surveys: int = 0
    refusal: str | None = None
    """Why such calls stay on the tape."""
    sizes: tuple[int, ...] = ()
    """The sizes of the surveyed call's inputs. Calls that are no larger can run in segments."""
    divider: Divider | None = None
    division: Division | None = None
    floor_bytes: int = 0
    """The budget of the recorded step, which under "min" is its lowest peak."""
    is_host_bound: bool = False
    """Whether the recorded step recomputes on an accelerator, where the tape's host time shows."""


class Segmenter:
    """Stands in for a step's `forward`, inside its recorded pass.

    A first call is recorded as it is written. A later one is surveyed, and the calls after that
    run in segments if they are no larger, and if the budget has room for what the gaps hold.
    """

    def __init__(self, session: Session, forward: Callable[..., Any], options: Options) -> None:
        self._session, self._forward, self._options = session, forward, options
        own = Session(session.model, Budget("min"))
        own.stats = session.stats
        self._graphs = Graphs(own, replace(options, saved=None))
        self._known: dict[Hashable, _Known] = {}
        self.obstacle: str | None = None
        """Why no part of the present call may be traced."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = running_pass()
        if run is None or run.tape is None or run.tape.trial:
            return self._forward(*args, **kwargs)
        if obstacle := self.obstacle or _obstacle(self._options):
            self._warn_of_unused_options(obstacle)
            return self._forward(*args, **kwargs)
        inputs = Inputs.of(args, kwargs)
        options = (type(x) if type(x) in (int, float) else x for x in inputs.options)
        kind: Any = inputs.kind, *options, getattr(self._session.model, "training", None)
        if len(self._known) >= _MOST_KINDS and kind not in self._known:
            return self._forward(*args, **kwargs)
        known = self._known.setdefault(kind, _Known())
        listener = self._listener(run, known, sum(inputs.sizes, ()))
        known.steps += 1
        if listener is None:
            run.on_fit = lambda fit, _: self._note(known, fit)
            return self._forward(*args, **kwargs)
        break_graphs_at_heads()
        modes = Modes.now()
        try:
            output = call_in_segments(listener, self._forward, args, kwargs)
        except BaseException:
            modes.restore()  # a graph's `with` blocks are plain calls, which an error skips
            raise
        if listener.has_traced:  # Dynamo's garbage holds the calling frames, and so the outputs
            gc.collect()
        if run.guest is not None and run.started_at is not None:
            known.divider = None
        return output

    def _listener(
        self, run: RecordedPass, known: _Known, sizes: tuple[int, ...]
    ) -> GraphSurvey | SegmentedPass | None:
        if (claim := self._session.claim) and not claim.is_alone:
            self._warn_of_unused_options("several forward passes share one backward pass")
            return None
        if known.refusal or not self._is_worthwhile(known):
            return None
        if known.divider is not None and all(map(operator.le, sizes, known.sizes)):
            if (division := self._division(run, known)) is None:
                return None
            guest = SegmentedPass(run, self._graphs, division, self._session)
            run.host(guest)
            return guest
        if known.surveys >= _MOST_SURVEYS:
            return None
        reason = "the gradient of a tensor inside one of its graphs is looked at"
        survey = GraphSurvey(run, self._graphs, lambda: self._refuse(known, reason))
        run.surveyed(lambda fit, turn: self._learn(known, sizes, survey, fit, turn))
        return survey

    def _is_worthwhile(self, known: _Known) -> bool:
        """Whether segments would repay their tracing.

        Without `compile=True` they only save host time, which matters on an accelerator alone.
        """
        if self._options.compile or (self._needs_graphs_to_offload and known.is_host_bound):
            return known.steps > 0
        return known.steps >= _STEPS_TO_WAIT and known.is_host_bound

    def _division(self, run: RecordedPass, known: _Known) -> Division | None:
        assert known.divider is not None
        budget_bytes = self._session.planner.budget_bytes
        division = known.division
        if division is None or not _serves(division.budget_bytes, budget_bytes):
            with run.suspended(), _torch.no_function_modes(), reserving(NO_RESERVE):
                division = known.division = known.divider.divide(budget_bytes)
        if division is None or (budget_bytes is None and _raises_the_floor(division, known)):
            self._refuse(known, "its graphs, with what the code between them holds, do not fit")
            return None
        self._graphs.session.planner.budget_bytes = division.budget_bytes
        return division

    def _note(self, known: _Known, fit: Fit) -> None:
        recomputes = len(fit.plan.schedule) > len(fit.plan.problem.ops)
        known.is_host_bound = recomputes and fit.step.costs.device.type != "cpu"
        if fit.step.ending.checkpoints:
            self._refuse(known, "it has checkpoints of its own")

    def _learn(
        self, known: _Known, sizes: tuple[int, ...], survey: GraphSurvey, fit: Fit, turn: Turn
    ) -> None:
        self._note(known, fit)
        survey.finish(turn)
        known.surveys += 1
        if all(visit.graph is None for visit in survey.visits):
            self._refuse(known, "no part of it can be traced")
        elif not fit.step.has_guesses:
            known.sizes, known.division, known.floor_bytes = sizes, None, fit.plan.budget_bytes
            known.divider = Divider(self._graphs.session, fit, survey.visits, survey.counted_bytes)

    def _refuse(self, known: _Known, reason: str) -> None:
        if known.refusal is None:
            known.refusal, known.divider, known.division = reason, None, None
            self._warn_of_unused_options(reason)

    @property
    def _needs_graphs_to_offload(self) -> bool:
        """The tape offloads by itself, except under FSDP."""
        wanted = self._options.offload and torch.cuda.is_available()
        return wanted and is_sharded(self._session.model)

    def _warn_of_unused_options(self, reason: str) -> None:
        asked = {"compiles": self._options.compile, "offloads": self._needs_graphs_to_offload}
        if unused := " and ".join(verb for verb, is_asked in asked.items() if is_asked):
            message = f"autoremat keeps the budget but {unused} nothing, because {reason}."
            warnings.warn(message, stacklevel=1)


def _raises_the_floor(division: Division, known: _Known) -> bool:
    """Under "min" the lowest peak counts, so segments must need no more than the tape does."""
    return division.budget_bytes > known.floor_bytes


def _serves(divided_bytes: int, budget_bytes: int | None) -> bool:
    """Whether a division made for `divided_bytes` still does for this budget.

    A total budget leaves the step a little more or less at each call.
    """
    return budget_bytes is None or divided_bytes <= budget_bytes <= _BUDGET_STEP * divided_bytes


def _obstacle(options: Options) -> str | None:
    if options.exact:
        return "gradients that cross a graph break would add up in another order than eager's"
    if options.manual:
        return "`keep=` and `recompute=` need the whole step in one plan"
    if _torch.graph_task_id() != -1:
        return "it runs inside a backward pass"
    return "anomaly detection is on" if torch.is_anomaly_enabled() else None
