"""Runs the calls that are made without gradients, inside the budget of the training step."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from autoremat.budget import Budget
from autoremat.capture.tape.inputs import Inputs, contents, tensors_in
from autoremat.capture.tape.rollback import rollback
from autoremat.capture.tape.sharding import root_bytes
from autoremat.compat.reachable import reachable
from autoremat.errors import BudgetError, Untraceable
from autoremat.plan.plan import Plan
from autoremat.planning import refusal
from autoremat.planning.options import Options
from autoremat.run.deferred import Deferral, DeferringGraph, FitsAnyway, HeadSteps, Watched
from autoremat.run.metering import CallMeter, Peaks
from autoremat.run.recorded.buffers import restored_on_refusal
from autoremat.run.session import Session
from autoremat.run.traced import Traced

log = logging.getLogger(__name__)

_DATA = Tensor, type(None), bool, int, float, str
_FEWEST_TOKENS = 512  # in a call with a cache. With fewer, it is one step of decoding


class _Arguments:
    """The arguments of one call, which may include objects such as a key-value cache."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs
        self.objects = [x for x in contents((args, kwargs)) if not isinstance(x, _DATA)]
        self.inputs = Inputs.of((*args, *self.held()), kwargs)

    def held(self) -> list[Tensor]:
        """The tensors inside the objects. They are not stored, so that the call can free them."""
        return [x for x in reachable(*self.objects) if isinstance(x, Tensor)]

    @property
    def decodes(self) -> bool:
        """Whether it adds a few tokens to a cache. Chunks would save little of its memory."""
        first = next(iter(tensors_in((self.args, self.kwargs))), None)
        is_short = (
            first is not None and first.dim() < 4 and first.shape[:2].numel() < _FEWEST_TOKENS
        )
        return is_short and any(x.numel() for x in self.held())


class Evaluation:
    """A call runs the original code if it is known to fit, and is traced and chunked if not. One
    that does not trace runs as written, under a meter.

    Only a budget that was given as a size is grounds for refusing one. The others describe the
    training step, so a call that cannot keep to them runs at its lowest peak.
    """

    def __init__(
        self, training: Session, forward: Callable[..., Any], options: Options, steps: HeadSteps
    ) -> None:
        options = replace(options, saved=None, manual=None, compile=False, offload=False)
        self._training, self._forward, self._budget = training, forward, options.budget
        self._session = Session(training.model, Budget("min"), options.stand_in)
        self.deferral = Deferral(
            self._session, steps, strict=options.budget.kind in ("bytes", "total")
        )
        graph = functools.partial(DeferringGraph, self.deferral)
        self._traced = Traced(self._session, forward, options, graph)
        self._watched = Watched(self.deferral, forward, options.exact)
        self._peaks = Peaks()
        """Those of calls under the original code."""
        self._deferring_peaks = Peaks()
        """Those of calls under the original code with its heads deferred."""
        self._excesses = Peaks()
        """What trials had reached when they were stopped."""
        self._noted: Plan | None = None

    def trained(self, args: Any, kwargs: Any) -> None:
        """Note what the latest training step would need with none of its forward pass freed."""
        if (plan := self._training.latest) is not None and plan is not self._noted:
            self._noted = plan
            made = (x for op in plan.problem.ops if op.forward for x in op.outputs)
            made_bytes = sum(plan.problem.tensor_bytes[tensor] for tensor in made)
            peak_bytes = plan.baseline_peak_bytes + made_bytes
            self._peaks.add(_Arguments(args, kwargs).inputs, peak_bytes, for_any_options=True)

    def run(self, args: Any, kwargs: Any, is_traceable: Callable[[], bool]) -> Any:
        latest, planner = self._training.latest, self._session.planner
        budget_bytes = self._training.planner.budget_bytes or (latest and latest.budget_bytes)
        planner.budget_bytes = budget_bytes or None
        if headroom := self._training.planner.headroom:
            planner.allow(headroom)
        if self._fits(call := _Arguments(args, kwargs)):
            return self._forward(*args, **kwargs)
        if call.decodes:
            return self._as_written(call, self._forward, self._peaks)
        if not is_traceable() or planner.budget_bytes is None:
            return self._untraced(call)
        if (room_bytes := planner.room_bytes() or 0) <= 0:  # tracing itself takes a few KiB
            return self._untraced_or_refused(call)
        is_too_large = self._excesses.show_an_excess(call.inputs, room_bytes)
        if call.objects and not is_too_large:
            with contextlib.suppress(BudgetError):
                return self._tried(call)
        return self._traced_if_possible(call)

    def _fits(self, call: _Arguments) -> bool:
        if (budget_bytes := self._session.planner.budget_bytes) is None:
            return self._budget.kind == "share" and self._budget.amount >= 1
        return self._peaks.show_a_fit(call.inputs, budget_bytes)

    def _tried(self, call: _Arguments) -> Any:
        """Run the original code, and undo it if it is about to exceed the budget.

        Most prompts of `generate` fit, and a trace would delay them by many seconds.
        """

        def stop(needed_bytes: int) -> int:
            self._excesses.add(call.inputs, needed_bytes)
            raise self._refusal(needed_bytes)

        with contextlib.ExitStack() as undo:
            journal = rollback(undo, self._session.model, self._forward, call.args, call.kwargs)
            limit_bytes = self._session.planner.room_bytes() or 0  # the undoing takes a few KiB
            with self._measuring(call, self._peaks, limit_bytes, stop), journal:
                output = self._forward(*call.args, **call.kwargs)
            undo.pop_all()
        return output

    def _traced_if_possible(self, call: _Arguments) -> Any:
        try:
            return self._planned(call.args, call.kwargs)
        except FitsAnyway as fits:
            self._peaks.add(call.inputs, fits.peak_bytes)
            run = functools.partial(self._forward, *call.args, **call.kwargs)
        except Untraceable as refused:
            log.debug("the call does not trace whole", exc_info=True)
            run = functools.partial(self._after_failed_trace, call, str(refused))
        except BudgetError:
            if not any(x.numel() for x in call.held()):
                raise
            # A graph holds the old cache beside the new one, and the original code does not.
            run = functools.partial(self._untraced_or_refused, call)
        return run()

    def _planned(self, args: Any, kwargs: Any) -> Any:
        try:
            return self._traced(args, kwargs)
        except BudgetError as error:
            if self.deferral.strict:
                raise refusal.without_gradients(error) from None
        self._session.planner.budget_bytes = None
        return self._traced(args, kwargs)

    def _after_failed_trace(self, call: _Arguments, reason: str) -> Any:
        output = self._untraced(call)
        self._traced.give_up(reason)
        return output

    def _untraced(self, call: _Arguments) -> Any:
        return self._as_written(call, self._deferring, self._deferring_peaks)

    def _untraced_or_refused(self, call: _Arguments) -> Any:
        """If the call is stopped, a plan tells what budget would do. The meter cannot."""
        try:
            return self._untraced(call)
        except BudgetError as stopped:
            error = stopped.with_traceback(None)
        try:
            self._traced.plan(call.args, call.kwargs)
        except BudgetError as refused:
            error = refusal.without_gradients(refused)
        except (FitsAnyway, Untraceable):
            log.debug("the stopped call has no plan to go by", exc_info=True)
        raise error from None

    def _deferring(self, /, *args: Any, **kwargs: Any) -> Any:
        output, room = self._watched(args, kwargs)
        if room is not None:
            room.close()
        return output

    def _as_written(self, call: _Arguments, forward: Callable[..., Any], peaks: Peaks) -> Any:
        """Run code that cannot be made smaller. Until `peaks` show that it fits, it is measured,
        and stopped before it exceeds the budget."""
        planner = self._session.planner
        budget_bytes = planner.budget_bytes if self.deferral.strict else None
        if budget_bytes is None or peaks.show_a_fit(call.inputs, budget_bytes):
            return forward(*call.args, **call.kwargs)

        def stop(reached_bytes: int) -> int:
            if not planner.stretch_to(needed_bytes := planner.needed_bytes(reached_bytes)):
                raise self._refusal(needed_bytes)
            return planner.budget_bytes or 0

        with self._measuring(call, peaks, budget_bytes, stop):
            return forward(*call.args, **call.kwargs)

    @contextlib.contextmanager
    def _measuring(
        self, call: _Arguments, peaks: Peaks, limit_bytes: int, stop: Callable[[int], int]
    ) -> Iterator[None]:
        model, planner = self._session.model, self._session.planner
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        tensors = *tensors_in((call.args, call.kwargs)), *weights
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        taken_bytes = 0 if planner.headroom else root_bytes(model)  # a total has counted them
        costs = self._session.costs(device)
        meter = CallMeter(costs, limit_bytes, stop, call.held(), taken_bytes)
        with restored_on_refusal(model), meter.running():
            yield
        peaks.add(call.inputs, meter.reached_bytes)

    def _refusal(self, needed_bytes: int) -> BudgetError:
        error = self._session.planner.refuse_work("It", needed_bytes, refusal.STOPPED_CALL)
        return refusal.without_gradients(error)
