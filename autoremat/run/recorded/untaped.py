"""Lets a forward pass run without the tape, if an earlier one shows that it fits as it is."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

from autoremat.capture.tape.inputs import Inputs
from autoremat.cost.reserve import current_reserve
from autoremat.plan.plan import Plan
from autoremat.run.recorded.fit import Fit
from autoremat.run.recorded.plan_cache import PlanCache
from autoremat.solve.simulate import simulate

_AMPLE = 2  # a step that varies runs without a tape only if this many of it would fit
_FEW = 1024  # elements. Under the tape some operators save more such tensors, as `ctc_loss` does.
_BYTES_PER_ELEMENT = 32  # what one more saved element may take, with its gradient and temporaries


class Untaped:
    """Compares the sizes of what a pass saves with an earlier pass's, to tell if it still fits."""

    def __init__(self, fit: Fit, growth: float, room_bytes: int) -> None:
        self._fit, self._growth = fit, growth
        self._allowance = room_bytes / (_AMPLE * max(1, fit.plan.peak_bytes))
        self._earlier, self._saved = max(1, sum(fit.numels)), 0
        self._totals = [0, *accumulate(fit.numels)]
        large = (at for at, numel in enumerate(fit.numels) if numel > _FEW)
        self._before_large = [*large, len(fit.numels)]
        """For each larger tensor of the earlier pass, and for its end, how many came before."""
        self._large = 0
        """How many tensors of more than a few elements the pass has saved."""
        self._spare = max(0, room_bytes - fit.plan.peak_bytes) // _BYTES_PER_ELEMENT

    @classmethod
    def find(cls, known: PlanCache, inputs: Inputs, room_bytes: int | None) -> Untaped | None:
        fit, steady = known.habit(inputs)
        fit = fit or next(iter(known.likely(inputs)), None)
        if fit is None or room_bytes is None or len(fit.plan.schedule) > len(fit.plan.problem.ops):
            return None
        if fit.transfers or not fit.needs_no_review(room_bytes):
            return None
        untaped = cls(fit, inputs.growth(fit.inputs), room_bytes)
        ample = max(1.0, untaped._growth) ** 2 <= untaped._allowance  # as for attention
        return untaped if steady or ample else None

    def allows(self, index: int, numel: int) -> bool:
        """Whether the pass, which now saves this, can go on without a tape."""
        self._saved += numel
        if self._allowance >= 1:
            return self._saved <= self._allowance * self._earlier
        self._large += numel > _FEW
        reached = self._before_large[min(self._large, len(self._before_large) - 1)]
        count = min(max(index + 1, reached), len(self._fit.numels))
        return self._saved <= self._totals[count] + self._spare

    def plan(self, numels: list[int]) -> Plan:
        """The earlier plan, scaled to a pass whose saved tensors had so many elements."""
        fit = self._fit
        if numels == fit.numels or len(numels) != len(fit.numels):
            return fit.plan
        growth = {old: new / old for old, new in zip(fit.numels, numels, strict=True) if old}
        sizes = [
            nbytes
            if itemsize is None
            else round(nbytes * growth.get(nbytes // itemsize, self._growth))
            for nbytes, itemsize in zip(fit.sizes, fit.step.itemsizes, strict=True)
        ]
        problem = fit.step.at(sizes)
        baseline_bytes = fit.step.unplanned_peak_bytes(problem)
        problem = current_reserve().added_to(problem)
        peak_bytes = simulate(problem, fit.plan.schedule).peak_bytes
        return replace(
            fit.plan, problem=problem, peak_bytes=peak_bytes, baseline_peak_bytes=baseline_bytes
        )
