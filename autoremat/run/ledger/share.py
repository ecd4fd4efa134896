"""Turns a budget such as "50%" into bytes, for steps that have several forward passes or grow.

A planner takes the share of the first call that it sees. Through the first step, the share then
follows the unplanned peak of all the passes so far. Afterwards it keeps its bytes until some pass
has no plan in them, and is then taken of that step in the same way.
"""

from __future__ import annotations

import logging

from autoremat.budget import format_bytes
from autoremat.planning import refusal

log = logging.getLogger("autoremat")


class Share:
    """The bytes of a share: those kept from earlier steps, or more if this step needs them."""

    def __init__(self) -> None:
        self.fraction = 0.0
        self.is_following = True
        """Whether the share is being taken of the present step, and so grows with each pass."""
        self.is_proven = False
        """Whether a step has run within the share. One that is too small from the start is refused,
        and a proven one grows to whatever a later step needs."""
        self._kept_bytes = self._followed_bytes = self._needed_bytes = 0

    @property
    def budget_bytes(self) -> int:
        return max(self._kept_bytes, self._followed_bytes, self._needed_bytes)

    def keep(self, budget_bytes: int) -> None:
        """Never fall below this from now on."""
        self._kept_bytes = max(self._kept_bytes, budget_bytes)

    def follow(self, unplanned_bytes: int) -> None:
        """The passes of the step so far would peak at this without a plan."""
        if self.is_following:
            self._followed_bytes = max(self._followed_bytes, int(self.fraction * unplanned_bytes))

    def grow_to(self, needed_bytes: int) -> None:
        """Allow what the smallest plan needs. Further passes may yet raise the share that far."""
        self._needed_bytes = max(self._needed_bytes, needed_bytes)

    def require_enough(self) -> None:
        """When backward starts, refuse a first step that needs more than its share. A later step
        gets what it needs, with a warning."""
        share_bytes, needed_bytes = max(self._kept_bytes, self._followed_bytes), self._needed_bytes
        if needed_bytes <= share_bytes or self.fraction >= 1:
            return None
        if self.is_proven:
            message = "No plan fits %s of this step, which is %s. The budget grows to %s."
            sizes = format_bytes(share_bytes), format_bytes(needed_bytes)
            log.warning(message, f"{self.fraction:.0%}", *sizes)
            return self.keep(needed_bytes)
        self._needed_bytes = 0
        raise refusal.of_share(self.fraction, share_bytes, needed_bytes)

    def end_step(self, unplanned_bytes: int | None) -> None:
        """Fix the share's bytes. If it has counted passes that the backward pass did not reach,
        `unplanned_bytes` is the step's peak without them."""
        if unplanned_bytes is not None and self._followed_bytes:
            self._followed_bytes = self._needed_bytes = 0
            self.follow(unplanned_bytes)
        self.keep(self.budget_bytes)
        self._followed_bytes = self._needed_bytes = 0
        self.is_following, self.is_proven = False, True
