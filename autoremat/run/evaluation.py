"""Runs the calls that are made without gradients, inside the budget of the training step."""

from __future__ import annotations

import functools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from autoremat.budget import Budget
from autoremat.capture.tape.inputs import Inputs, contents, tensors_in
from autoremat.capture.tape.opaque import Watch
from autoremat.capture.tape.sharding import is_sharded
from autoremat.errors import BudgetError, Untraceable
from autoremat.plan.plan import Plan
from autoremat.planning.options import Options
from autoremat.run.deferred import Deferral, DeferringGraph, FitsAnyway, HeadSteps, Watched
from autoremat.run.session import Session
from autoremat.run.traced import Traced

log = logging.getLogger(__name__)

_DATA = Tensor, type(None), bool, int, float, str
_FEWEST_TOKENS = 512  # in a call with a cache. With fewer, it is one step of decoding
_MOST_PEAKS = 32
_UNTRAINED = "This call is made without gradients, as in evaluation."


class Evaluation:
    """A call runs the original code if it is known to fit, and is traced and chunked if not.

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
        self._peaks: deque[tuple[Inputs, int]] = deque(maxlen=_MOST_PEAKS)
        """The peaks of earlier calls under the original code, measured or predicted."""
        self._watched_peaks: deque[tuple[Inputs, int]] = deque(maxlen=_MOST_PEAKS)
        """The measured peaks of calls that ran with only their heads deferred."""
        self._noted: Plan | None = None

    def trained(self, args: Any, kwargs: Any) -> None:
        """Note what the latest training step would need with none of its forward pass freed."""
        if (plan := self._training.latest) is not None and plan is not self._noted:
            self._noted = plan
            made = (x for op in plan.problem.ops if op.forward for x in op.outputs)
            made_bytes = sum(plan.problem.tensor_bytes[tensor] for tensor in made)
            self._peaks.append((Inputs.of(args, kwargs), plan.baseline_peak_bytes + made_bytes))

    def run(self, args: Any, kwargs: Any, traceable: bool) -> Any:
        latest, planner = self._training.latest, self._session.planner
        budget_bytes = self._training.planner.budget_bytes or (latest and latest.budget_bytes)
        planner.budget_bytes = budget_bytes or None
        if headroom := self._training.planner.headroom:
            planner.allow(headroom)
        leaves = list(contents((args, kwargs)))
        if not all(isinstance(x, _DATA) for x in leaves):  # a key-value cache, say
            first = next((x for x in leaves if isinstance(x, Tensor)), None)
            decodes = first is not None and first.shape[:2].numel() < _FEWEST_TOKENS
            return self._forward(*args, **kwargs) if decodes else self._as_written(args, kwargs)
        if self._fits(inputs := Inputs.of(args, kwargs), planner.budget_bytes):
            return self._forward(*args, **kwargs)
        if traceable and (planner.room_bytes() or 0) > 0:  # tracing itself takes a few KiB
            try:
                return self._planned(args, kwargs)
            except FitsAnyway as fits:
                self._peaks.append((inputs, fits.peak_bytes))
                reason = None
            except Untraceable as refusal:
                log.debug("the call does not trace whole", exc_info=True)
                reason = str(refusal)
            if reason is None:
                return self._forward(*args, **kwargs)
            output = self._untraced(inputs, args, kwargs)
            self._traced.give_up(reason)
            return output
        return self._untraced(inputs, args, kwargs)

    def _fits(self, inputs: Inputs, budget_bytes: int | None) -> bool:
        if budget_bytes is None:
            return self._budget.kind == "share" and self._budget.amount >= 1
        return _is_below(self._peaks, inputs, budget_bytes)

    def _planned(self, args: Any, kwargs: Any) -> Any:
        try:
            return self._traced(args, kwargs)
        except BudgetError as error:
            if self.deferral.strict:
                raise BudgetError(f"{_UNTRAINED} {error}", error.minimum_bytes) from None
        self._session.planner.budget_bytes = None
        return self._traced(args, kwargs)

    def _untraced(self, inputs: Inputs, args: Any, kwargs: Any) -> Any:
        """Run a call that does not trace. It cannot be made smaller, so it is measured until it is
        known to fit.

        Sharded models are not: FSDP frees its storages by resizing them, which the meter would not
        see.
        """
        budget_bytes, model = self._session.planner.budget_bytes, self._session.model
        if not (budget_bytes and self.deferral.strict) or is_sharded(model):
            return self._as_written(args, kwargs)
        if _is_below(self._watched_peaks, inputs, budget_bytes):
            return self._as_written(args, kwargs)
        weights = model.parameters() if isinstance(model, nn.Module) else ()
        devices = (x.device for x in (*tensors_in((args, kwargs)), *weights) if not x.is_cpu)
        costs = self._session.costs(next(devices, torch.device("cpu")))
        with Watch(costs, budget_bytes, lambda _: None) as watch:
            output = self._as_written(args, kwargs)
        planner = self._session.planner
        needed_bytes = planner.needed_bytes(watch.reached_bytes)
        if watch.reached_bytes > budget_bytes and not planner.stretch_to(needed_bytes):
            advice = "It cannot be split into chunks, so shrink its batch or raise the budget."
            raise planner.refuse_work(f"{_UNTRAINED} It", needed_bytes, advice)
        self._watched_peaks.append((inputs, watch.reached_bytes))
        return output

    def _as_written(self, args: Any, kwargs: Any) -> Any:
        output, room = self._watched(args, kwargs)
        if room is not None:
            room.close()
        return output


def _is_below(peaks: Iterable[tuple[Inputs, int]], inputs: Inputs, budget_bytes: int) -> bool:
    """Whether the peak of an earlier call, scaled to these inputs, is within the budget."""
    for known, peak_bytes in peaks:
        if list(map(len, known.sizes)) == list(map(len, inputs.sizes)):
            growth = _growth(inputs, known)
            if peak_bytes * max(growth, growth**2) <= budget_bytes:  # as for attention
                return True
    return False


def _growth(inputs: Inputs, known: Inputs) -> float:
    """How much larger a call is at most. A size that shrinks does not offset one that grows."""

    def of_one(new: tuple[int, ...], old: tuple[int, ...]) -> float:
        ratios = [size / max(1, before) for size, before in zip(new, old, strict=True)]
        return math.prod([ratio for ratio in ratios if ratio > 1] or ratios)

    pairs = zip(inputs.sizes, known.sizes, strict=True)
    return max((of_one(*pair) for pair in pairs if pair[0]), default=1.0)
