"""Divides a budget among the forward passes of a step, by those that recent steps have made.

The backward passes run one at a time, so they share one working space. What is left is for the
tensors that the passes keep meanwhile. Recomputation gets dearer as a pass keeps less, so each
keeps the same fraction of what it would save without a plan.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

_RECENT_STEPS = 4
_WORKING_SHARE = 0.8  # of the room, at most
_HOLD_STEP = 2**0.5
_LEAST_HOLD = 1 / 64  # of what a pass would save


class Demand(NamedTuple):
    """What one forward pass takes without a plan."""

    peak_bytes: int
    saved_bytes: int
    fixed_bytes: int
    """Its inputs and outputs, and copies of them, which no plan can drop."""
    output_bytes: int
    gradient_bytes: int
    has_derivative: bool
    """Whether these figures include a backward pass with `create_graph=True`."""


def unplanned_bytes(demands: Sequence[Demand]) -> int:
    """The peak of these passes and their backward passes."""
    earlier = accumulate((x.saved_bytes + x.fixed_bytes for x in demands), initial=0)
    return max((held + x.peak_bytes for held, x in zip(earlier, demands, strict=False)), default=0)


class Forecast:
    """Expects the largest of the recent steps, since too little room costs more than too much."""

    def __init__(self) -> None:
        self._recent = deque[Sequence[Demand]](maxlen=_RECENT_STEPS)
        self.demands: Sequence[Demand] = ()
        """Empty unless the step has several passes."""
        self.unplanned_bytes = self.gradient_bytes = 0

    def learn(self, demands: Sequence[Demand]) -> None:
        self._recent.append(demands)
        if (largest := max(self._recent, key=unplanned_bytes)) is self.demands or not largest:
            self.demands = largest
            return
        self.demands, self.unplanned_bytes = largest, unplanned_bytes(largest)
        self.gradient_bytes = max(x.gradient_bytes for x in largest)
        self._peak_bytes = max(x.peak_bytes + 2 * x.output_bytes for x in largest)
        *earlier, _ = largest
        self._saved_from = _sums_from([x.saved_bytes for x in earlier])
        self._fixed_bytes = sum(x.fixed_bytes for x in earlier)
        # The outputs count again for their gradients, which the caller may make all at once.
        self._fixed_from = _sums_from([x.fixed_bytes + x.output_bytes for x in earlier])

    def working_bytes(self, budget_bytes: int) -> int:
        """The room for the pass that is running, with the gradients of those before it."""
        room_bytes = max(0, budget_bytes - self._fixed_bytes - self.gradient_bytes)
        return self.gradient_bytes + min(self._peak_bytes, int(_WORKING_SHARE * room_bytes))

    def hold_bytes(self, position: int, budget_bytes: int, free_bytes: int) -> int | None:
        """The saved bytes that a pass before the last may keep, or None for all of them.

        They are rounded down coarsely, since each new value needs a new plan.
        """
        saved_bytes = self.demands[position].saved_bytes
        pool_bytes = free_bytes - self._fixed_from[position] - self.working_bytes(budget_bytes)
        fraction = pool_bytes / max(1, self._saved_from[position])
        if fraction >= 1 or self.unplanned_bytes <= budget_bytes:
            return None
        if fraction < _LEAST_HOLD:
            return 0
        return int(saved_bytes * _HOLD_STEP ** math.floor(math.log(fraction, _HOLD_STEP)))


def _sums_from(sizes: list[int]) -> list[int]:
    return list(accumulate(reversed(sizes)))[::-1]
