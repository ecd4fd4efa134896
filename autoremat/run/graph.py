"""One traced graph: its plans and programs, for each set of input sizes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from autoremat.budget import Budget, format_bytes
from autoremat.capture import operators
from autoremat.capture.joint import trace_joint
from autoremat.capture.step import EXPECT, INCOMING, Step, needed_for
from autoremat.cost.lower import Lowering
from autoremat.errors import Untraceable
from autoremat.offload.transfers import Transfer
from autoremat.options import Options
from autoremat.plan import Plan
from autoremat.recorded import Reach, Recorded
from autoremat.reserve import current_reserve
from autoremat.rewrite.regions import rewrite, straight_line
from autoremat.rewrite.tidy import has_effect
from autoremat.run.autograd import Pass, Runnable
from autoremat.run.choose import Choice, Chooser
from autoremat.run.session import Session, Weights
from autoremat.solve import Schedule
from autoremat.timeline import Timeline, highest_bytes

_REMEMBERED_SIZES = 64
_SEVERAL_OUTPUTS = "it has several differentiable outputs"


class OtherBranch(Exception):
    """The data takes another branch than the one that this graph followed."""


class Graph:
    """One graph from Dynamo, with a plan and a program for each set of sizes seen lately."""

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], session: Session, options: Options
    ) -> None:
        self._session, self._options = session, options
        self._joint = trace_joint(
            module, inputs, loss_only=options.compile, relayout=options.compile
        )
        self.step = step = self._joint.step
        _require_repeatable(step)
        self._device = step.device
        session.costs(self._device).lend(inputs)
        self._eager = _with_current_autocast(module, self._device)
        self._conditions, self._outcomes = _conditions(step)
        self._symbols = {i: x for i, x in enumerate(step.inputs) if isinstance(x, sympy.Symbol)}
        self._weights = Weights.of(session.model, [x for x in inputs if isinstance(x, Tensor)])
        self._detour = _Detour(session)
        self._chooser: Chooser | None = None
        self._plans: OrderedDict[Hashable, tuple[Plan, Runnable]] = OrderedDict()
        self._runnables: dict[Hashable, tuple[Runnable, str]] = {}

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._detour.taken:
            raise Untraceable(_SEVERAL_OUTPUTS)
        _, runnable = self._prepared(inputs)
        return Pass(runnable, inputs, self._session).forward()

    def plan(self, inputs: Sequence[Any]) -> Plan:
        plan, chooser = self._prepared(inputs)[0], self._chooser
        if chooser is None or self._session.planner.budget_bytes in (None, plan.budget_bytes):
            return plan
        choice = chooser.choose(self._weights.trainable_bytes)  # a sweep has changed the budget
        return self._conclude(choice, chooser.baseline(chooser.sizes))[0]

    def _prepared(self, inputs: Sequence[Any]) -> tuple[Plan, Runnable]:
        if self._outcomes:
            found = self._conditions.forward([*inputs, *self.step.constants.values()])
            if tuple(map(bool, found)) != self._outcomes:
                raise OtherBranch
        sizes = {symbol: inputs[index] for index, symbol in self._symbols.items()}
        key = *sizes.values(), current_reserve()
        if (prepared := self._plans.get(key)) is None:
            with self._session.planning():
                prepared = self._plans[key] = self._prepare(sizes)
                if len(self._plans) > _REMEMBERED_SIZES:
                    self._plans.popitem(last=False)
        self._session.latest = prepared[0]
        return prepared

    def _prepare(self, sizes: dict[sympy.Symbol, int]) -> tuple[Plan, Runnable]:
        session = self._session
        choice = self._chooser and self._chooser.refit(sizes)
        chooser = self._chooser
        if not choice or not chooser:
            chooser = Chooser(
                self._joint, sizes, session.costs(self._device), session.planner, self._options
            )
            choice = chooser.choose(self._weights.trainable_bytes)
            if choice.fits:
                self._chooser = chooser
                for schedule in chooser.ladder() if sizes else ():
                    self._runnable(choice.lowering, schedule)
        return self._conclude(choice, chooser.baseline(sizes))

    def _conclude(self, choice: Choice, baseline: Timeline) -> tuple[Plan, Runnable]:
        lowering, solution = choice.lowering, choice.solution
        if not choice.fits:
            raise self._session.planner.refuse(choice.problem, solution, choice.slack_bytes)
        runnable, code = self._runnable(lowering, solution.schedule, choice.transfers)
        seconds = sum(op.seconds for op in choice.problem.ops)
        rewriting_seconds = seconds * max(0.0, 1 - 1 / choice.overhead)
        plan = self._session.conclude(
            choice.problem,
            replace(
                solution,
                extra_seconds=solution.extra_seconds + rewriting_seconds,
                bound_seconds=solution.bound_seconds + rewriting_seconds,
            ),
            costs=lowering.costs,
            capture="traced",
            baseline_peak_bytes=highest_bytes(baseline),
            baseline_timeline=baseline,
            baseline_seconds=seconds - rewriting_seconds,
            weights=self._weights,
            slack_bytes=choice.slack_bytes,
            notes=(*lowering.step.notes, *_offload_notes(choice)),
            code=code,
        )
        return plan, runnable

    def _runnable(
        self, lowering: Lowering, schedule: Schedule, transfers: tuple[Transfer, ...] = ()
    ) -> tuple[Runnable, str]:
        key = lowering, schedule, transfers
        if key not in self._runnables:
            step, program = lowering.step, rewrite(lowering, schedule, transfers)
            written = {before for call in step.calls for before, _ in call.writes}
            random = (call for call in step.calls if operators.is_random(call))
            runnable = Runnable(
                program,
                self._eager,
                copied=tuple(
                    i for i, x in enumerate(step.inputs) if x in lowering.protection.copied
                ),
                written=tuple(i for i, x in enumerate(step.inputs) if x in written),
                random_devices=tuple({call.makes[0].layout.device for call in random}),
                bystanders=step.bystanders,
                detour=self._detour,
            )
            self._runnables[key] = runnable, program.code
        return self._runnables[key]


def _offload_notes(choice: Choice) -> list[str]:
    sizes = [choice.problem.tensor_bytes[transfer.tensor] for transfer in choice.transfers]
    note = f"{len(sizes)} saved tensors, {format_bytes(sum(sizes))}, wait in pinned host memory."
    return [note] if sizes else []


class _Detour:
    """Serves the backward pass that shows the loss not to be the only output in use."""

    def __init__(self, session: Session) -> None:
        self._planner, self.taken = session.planner, False

    def __call__(self, function: Callable[..., Any], held_bytes: int) -> Callable[..., Any]:
        self.taken, limit = True, self._planner.budget_bytes
        budget = Budget("min") if limit is None else Budget("bytes", limit - held_bytes)
        recorded = Recorded(Session(function, budget), function, Reach.RETURNED)
        return lambda *inputs: recorded(inputs, {})


def _require_repeatable(step: Step) -> None:
    """Regions serve one differentiable output, whose forward pass can be run a second time."""
    if sum(call.func is INCOMING for call in step.calls) > 1:
        raise Untraceable(_SEVERAL_OUTPUTS)
    updated = {
        value for call in step.calls for pair in call.writes for value in pair if value.external
    }
    for call in needed_for(step.calls, step.results):
        again = operators.replayed(call)
        if again is None or (call.forward and not updated.isdisjoint(again.reads)):
            raise Untraceable("it computes with an input or a buffer that it also updates")


def _conditions(step: Step) -> tuple[fx.GraphModule, tuple[bool, ...]]:
    """A module that computes what the step branches on, and the outcomes that the trace saw."""
    expected = [call.args for call in step.calls if call.func is EXPECT]
    calls = needed_for(step.calls, [condition.value for condition, _ in expected])
    if any(map(has_effect, calls)):
        raise Untraceable("it branches on random data, or on data that it changes")
    module = straight_line(calls, [*step.inputs, *step.constants], [pair[0] for pair in expected])
    return module, tuple(outcome for _, outcome in expected)


def _with_current_autocast(module: fx.GraphModule, device: torch.device) -> Callable[..., Any]:
    kind = device.type
    state = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def run(*inputs: Any) -> Any:
        with torch.autocast(kind, *state):
            return module(*inputs)

    return run
