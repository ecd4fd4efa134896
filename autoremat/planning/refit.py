"""Serves new input sizes with the variants and schedules that earlier sizes were given."""

from __future__ import annotations

from dataclasses import dataclass

from autoremat.cost.lower import Lowering, Sizes
from autoremat.cost.reserve import current_reserve
from autoremat.planning.choose import Chooser, Chosen
from autoremat.solve import lower_bound_bytes
from autoremat.solve.timeline import Timeline, highest_bytes

_NEAR = 1.08  # under "min", a peak within this factor of the floor is not solved for again
_MOST_GROWTH = 1.5  # and one that has grown by more is, since other chunks may now pay


@dataclass(frozen=True)
class _Earlier:
    chooser: Chooser
    choice: Chosen
    is_floor: bool


class Refitter:
    """Keeps every earlier choice, so sizes that have had a plan always find one again."""

    def __init__(self, first: Chooser) -> None:
        self._first, self._planner = first, first.planner
        self._earlier: dict[tuple[Lowering, bool], _Earlier] = {}

    def add(self, chooser: Chooser, choice: Chosen) -> None:
        is_floor = self._planner.budget_bytes is None
        self._earlier[choice.lowering, is_floor] = _Earlier(chooser, choice, is_floor)

    def baseline(self, sizes: Sizes) -> Timeline:
        return self._first.baseline(sizes)

    def refit(self, sizes: Sizes, baseline: Timeline) -> Chosen | None:
        """The fastest earlier choice that fits at these sizes, with its workspace measured."""
        baseline_bytes = highest_bytes(baseline)
        while choice := self._estimated(sizes, baseline_bytes):
            lowering = choice.lowering
            if not lowering.measure_at(sizes, self._planner.measuring_bytes()):
                return choice if lowering.layouts_hold(sizes) else None
        return None

    def _estimated(self, sizes: Sizes, baseline_bytes: int) -> Chosen | None:
        known = [x for x in self._earlier.values() if x.choice.lowering.serves(sizes)]
        if self._planner.budget_bytes is None:
            known.sort(key=lambda x: _distance(sizes, x.chooser.sizes))
            floors = (self._floor(x, sizes, baseline_bytes) for x in known if x.is_floor)
            return next(filter(None, floors), None)
        if unplanned := self._first.unplanned(sizes, baseline_bytes):
            return unplanned
        fitting = filter(None, (_refitted(x, sizes, baseline_bytes) for x in known))
        return min(fitting, key=lambda choice: choice.slowdown, default=None)

    def _floor(self, earlier: _Earlier, sizes: Sizes, baseline_bytes: int) -> Chosen | None:
        """An earlier choice for "min", if it is still about as near the lower bound as it was."""
        choice = _refitted(earlier, sizes, baseline_bytes)
        if choice is None:
            return None
        growth = choice.solution.peak_bytes / (earlier.choice.solution.peak_bytes or 1)
        if growth <= _NEAR and all(sizes[x] >= n for x, n in earlier.chooser.sizes.items()):
            return choice
        leanest, bound_bytes = earlier.chooser.leanest
        if growth > _MOST_GROWTH or not leanest.serves(sizes):
            return None
        problem = (
            choice.problem if leanest is choice.lowering else leanest.at(sizes, current_reserve())
        )
        return choice if growth * bound_bytes <= _NEAR * lower_bound_bytes(problem) else None


def _refitted(earlier: _Earlier, sizes: Sizes, baseline_bytes: int) -> Chosen | None:
    return earlier.chooser.refit(earlier.choice.lowering, sizes, baseline_bytes)


def _distance(sizes: Sizes, other: Sizes) -> float:
    pairs = ((size, other[x]) for x, size in sizes.items() if size != other[x])
    return sum(abs(a - b) / (abs(a) + abs(b)) for a, b in pairs)
