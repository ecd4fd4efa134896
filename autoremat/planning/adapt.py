"""Picks a variant and a schedule for each call of a traced graph, and solves only if it must."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from autoremat.capture.graphs.joint import Joint
from autoremat.cost.costs import Costs
from autoremat.cost.lower import Sizes
from autoremat.cost.reserve import current_reserve
from autoremat.planning.baseline import Baseline
from autoremat.planning.choose import Chooser, Chosen
from autoremat.planning.options import Options
from autoremat.planning.planner import Planner
from autoremat.planning.refit import Refitter
from autoremat.solve import Schedule
from autoremat.solve.timeline import Timeline

_BUDGET_STEP = 1.25  # budgets within this factor share their variant


class Adapted(NamedTuple):
    choice: Chosen
    baseline: Timeline
    ladder: list[Schedule]
    """Further schedules of the choice's variant, which other sizes are likely to need."""


class Adapter:
    """Plans one graph as its sizes, the reserve, the backend settings or the budget change."""

    def __init__(self, joint: Joint, planner: Planner, options: Options) -> None:
        self._joint, self._planner, self._options = joint, planner, options
        self._choosers: dict[Hashable, Chooser] = {}
        self._refitters: dict[Costs, Refitter] = {}
        self._solved: set[tuple[Costs, Hashable]] = set()
        self._shaping = joint.step.size_symbols
        self._numbers: Sizes | None = None

    def baseline(self, sizes: Sizes, costs: Costs) -> Timeline:
        """The memory of the step without a plan, from the measurements made so far."""
        if refitter := self._refitters.get(costs):
            return refitter.baseline(sizes)
        return Baseline(self._joint, sizes, costs).timeline(sizes)

    def choose(self, sizes: Sizes, costs: Costs, fastest: bool = False) -> Adapted:
        """The fastest choice known to fit, or else a new one, which may be over the budget.

        With `fastest`, sizes that were solved for under another budget are solved for again.
        """
        sizes = self._steadied(sizes)
        again = fastest and _key(sizes, costs) in self._choosers
        if not again and (costs, self._budget_class()) in self._solved:
            refitter = self._refitters[costs]
            baseline = refitter.baseline(sizes)
            if choice := refitter.refit(sizes, baseline):
                return Adapted(choice, baseline, [])
        return self._solve(sizes, costs)

    def _solve(self, sizes: Sizes, costs: Costs) -> Adapted:
        key = _key(sizes, costs)
        chooser = self._choosers.get(key) or Chooser(
            self._joint, sizes, costs, self._planner, self._options
        )
        choice = chooser.choose()
        ladder = []
        if choice.fits:
            self._choosers[key] = chooser
            self._solved.add((costs, self._budget_class()))
            self._refitters.setdefault(costs, Refitter(chooser)).add(chooser, choice)
            ladder = self._planner.ladder(choice.problem) if self._shaping else []
        return Adapted(choice, chooser.baseline(sizes), ladder)

    def _steadied(self, sizes: Sizes) -> Sizes:
        """The sizes, with the first value of each number that shapes no tensor.

        A loss weight, for example, can then change without a new plan.
        """
        if self._numbers is None:
            self._numbers = {x: number for x, number in sizes.items() if x not in self._shaping}
        return {**sizes, **self._numbers}

    def _budget_class(self) -> Hashable:
        return tuple(x and int(math.log(max(x, 1), _BUDGET_STEP)) for x in self._planner.portion)


def _key(sizes: Sizes, costs: Costs) -> Hashable:
    return costs, tuple(sizes.values()), current_reserve()
