"""A cache of the plans for one model's recorded steps, with a limit on its size."""

from __future__ import annotations

import math
from collections.abc import Hashable

from autoremat.capture.tape.entries import Token
from autoremat.capture.tape.inputs import Inputs
from autoremat.planning.portion import Portion
from autoremat.run.recorded.ending import Ending
from autoremat.run.recorded.fit import Fit
from autoremat.run.recorded.outline import Outline

_MOST_STEPS = 32
_MOST_FITS = 32
_MOST_LOANS = 2  # in a row, to passes with the same gaps


class PlanCache:
    """Its lists have the latest first. They are replaced whole, so other threads can read them."""

    def __init__(self) -> None:
        self._fits: list[Fit] = []
        self._latest: dict[Outline, Fit] = {}
        self._loans: list[tuple[Fit, Hashable]] = []
        self._runs: dict[Inputs, tuple[Fit, int]] = {}
        """For recent inputs, their fit and how many passes had it, or -1 if they have varied."""

    def steps(self, kind: Hashable, tokens: list[Token], ending: Ending) -> list[Outline]:
        """The outlines of the known steps that differ from this pass in their sizes alone."""
        alike = (s for s in self._latest if s.kind == kind and s.ending == ending)
        return [step for step in alike if step.tokens == tokens and not step.outdated]

    def fit(
        self, step: Outline, sizes: tuple[int, ...], inputs: Inputs, portion: Portion
    ) -> Fit | None:
        fits = (x for x in (*self._fits, *self._latest.values()) if x.portion == portion)
        alike = (fit for fit in fits if fit.step is step and fit.sizes == sizes)
        return next(
            (fit for fit in alike if fit.inputs.sizes == inputs.sizes and not fit.outdated), None
        )

    def likely(self, inputs: Inputs, portion: Portion | None = None) -> list[Fit]:
        """The fits that a pass on these inputs may resemble, likeliest first."""
        fits = dict.fromkeys((*self._fits, *self._latest.values()))
        alike = [fit for fit in fits if fit.inputs.kind == inputs.kind]
        alike.sort(key=lambda fit: (_distance(inputs, fit.inputs), fit.portion != portion))
        larger = [fit for fit in alike if inputs.growth(fit.inputs) <= 1]
        # A loop over a longer input would run past the end of a shorter step.
        length = len(larger[0].step.tokens) if larger else 0
        return sorted(alike, key=lambda fit: fit not in larger and len(fit.step.tokens) < length)

    def habit(self, inputs: Inputs) -> tuple[Fit | None, bool]:
        """The latest fit for exactly these inputs, and whether several passes all had it."""
        fit, count = self._runs.get(inputs, (None, 0))
        return fit, count > 1

    def lend(self, fit: Fit, gaps: Hashable) -> bool:
        """Whether a shorter pass should use `fit`. One that keeps coming deserves its own plan."""
        self._loans = [*self._loans[-_MOST_LOANS:], (fit, gaps)]
        self._put_first(fit)
        return self._loans.count((fit, gaps)) <= _MOST_LOANS

    def _put_first(self, fit: Fit) -> None:
        step = fit.step
        steps = [step, *(s for s in self._latest if s is not step)][:_MOST_STEPS]
        self._latest = {s: fit if s is step else self._latest[s] for s in steps}
        others = (f for f in self._fits if f is not fit and f.step in self._latest)
        self._fits = [fit, *others][:_MOST_FITS]

    def remember(self, fit: Fit, inputs: Inputs) -> None:
        self._put_first(fit)
        self._loans = []
        last, count = self._runs.get(inputs, (fit, 0))
        last, count = (fit, 0) if last.outdated else (last, count)
        count = count + 1 if last is fit and count >= 0 else -1
        recent = [item for item in self._runs.items() if item[0] != inputs][-_MOST_FITS:]
        self._runs = dict([*recent, (inputs, (fit, count))])


def _distance(inputs: Inputs, other: Inputs) -> tuple[float, bool]:
    return abs(math.log(inputs.growth(other) or 1.0)), inputs != other
