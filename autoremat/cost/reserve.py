"""Memory that a plan leaves free for other work, such as the loss on deferred logits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from autoremat.budget import format_bytes
from autoremat.solve.problem import Problem
from autoremat.support.undo import undoing


@dataclass(frozen=True)
class Reserve:
    """Bytes to leave free. The turn is the moment between the forward and the backward pass."""

    turn_bytes: int = 0
    """Needed only at the turn."""
    lasting_bytes: int = 0
    """Needed from the turn until the backward pass ends, in addition to `turn_bytes`."""
    unplanned_bytes: int = 0
    """What the same work would need at the turn without a plan, which the baseline includes."""
    deferred_bytes: int = 0
    """The size of the logits that the step returns without computing them."""
    early_bytes: int = field(default=0, compare=False)
    """The part of `turn_bytes` that is in use already when a recorded forward pass ends."""

    @property
    def unplanned(self) -> Reserve:
        """The reserve to add to the step as eager runs it."""
        return Reserve(self.unplanned_bytes)

    @property
    def notes(self) -> tuple[str, ...]:
        size = format_bytes(self.deferred_bytes)
        note = f"{size} of logits are deferred: work on them runs in chunks, when it is needed."
        return (note,) if self.deferred_bytes else ()

    def added_to(self, problem: Problem) -> Problem:
        """The problem with this memory added. Its ops and tensors, and so its schedules, stay."""
        if self == NO_RESERVE or not problem.ops:
            return problem
        ops, at = list(problem.ops), min(problem.turn, len(problem.ops) - 1)
        ops[at] = replace(ops[at], workspace_bytes=ops[at].workspace_bytes + self.turn_bytes)
        reserved_bytes = problem.reserved_bytes + self.lasting_bytes
        return replace(problem, ops=tuple(ops), reserved_bytes=reserved_bytes)


NO_RESERVE = Reserve()
_current = ContextVar("reserve", default=NO_RESERVE)


def current_reserve() -> Reserve:
    """The reserve of the step that this thread is planning."""
    return _current.get()


@contextlib.contextmanager
def reserving(reserve: Reserve) -> Iterator[None]:
    with undoing(_current.set, _current.get()):
        _current.set(reserve)
        yield


def reserve_instead(reserve: Reserve) -> None:
    """Replace the reserve of the `reserving` block that is open."""
    _current.set(reserve)
