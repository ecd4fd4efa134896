"""What one model's calls have learnt about its deferred logits, for later plans to use."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from autoremat.cost.reserve import Reserve
from autoremat.run.deferred.heads import Head
from autoremat.run.deferred.room import Room
from autoremat.run.deferred.steps import HeadSteps
from autoremat.run.session import Session

_SPARE_LOGITS = 2
_UNREAD_SHARE = 8  # of the budget, at most


class Deferral:
    _unread: ClassVar[weakref.WeakSet[Room]] = weakref.WeakSet()
    """The room of any model's latest `no_grad` call, such as a teacher's, while its logits live."""

    def __init__(self, session: Session, steps: HeadSteps, strict: bool = True) -> None:
        self.session, self.steps = session, steps
        self.strict = strict
        """Whether work that cannot fit is refused, or else runs at its lowest peak."""
        self.turn_bytes = 0
        """The most that work on an output has needed, where the reserve was too small for it."""
        self.lasting_bytes = 0
        """What the latest call's outputs and their gradients held through its backward pass."""
        self.waiting: list[weakref.ref[Tensor]] = []
        """Small results, such as an accuracy, that the caller has asked for and not yet read."""
        self.head_shapes: set[tuple[int, ...]] = set()
        """The shapes of the head weights that have been deferred outside a traced step."""
        self.read_whole: set[tuple[int, int]] = set()
        """The width and classes of products that the model's own code turned out to need whole."""

    @property
    def spare_logits(self) -> int:
        """Logits stay plain only if the unplanned step fits with so many more copies of them."""
        return 0 if self._is_whole_share else _SPARE_LOGITS

    def limit_bytes(self) -> float:
        """The budget in bytes. Before that is known, infinity for 100% or more, and else 0."""
        planner = self.session.planner
        return planner.budget_bytes or (math.inf if self._is_whole_share else 0)

    def reserve(self, heads: Sequence[Head], least: Reserve) -> Reserve:
        """`least`, raised to what earlier calls needed, plus what a teacher's logits hold."""
        unread_bytes = sum(room.own_bytes for room in self._unread if room.deferral is not self)
        if budget_bytes := self.session.planner.budget_bytes:
            unread_bytes = min(unread_bytes, budget_bytes // _UNREAD_SHARE)
        return replace(
            least,
            turn_bytes=max(least.turn_bytes, self.turn_bytes),
            lasting_bytes=max(least.lasting_bytes, self.lasting_bytes) + unread_bytes,
            deferred_bytes=sum(head.logits_bytes for head in heads),
        )

    def unread(self, room: Room) -> None:
        """Note a finished `no_grad` call, whose logits the next training call may yet read."""
        Deferral._unread = weakref.WeakSet([room])

    @property
    def _is_whole_share(self) -> bool:
        budget = self.session.planner.budget
        return budget.kind == "share" and budget.amount >= 1
