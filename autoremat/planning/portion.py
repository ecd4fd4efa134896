"""The part of a budget that one forward pass gets, where several await their backward pass."""

from __future__ import annotations

from typing import NamedTuple

from autoremat.cost.reserve import Reserve
from autoremat.solve.problem import Problem


class Portion(NamedTuple):
    limit_bytes: int | None
    """The bound on this forward pass and its backward pass, or None for "min"."""
    hold_bytes: int | None = None
    """How much of its recomputable tensors it should keep while the later passes run."""


def with_hold(problem: Problem, hold_bytes: int, room_bytes: int) -> Problem:
    """A problem whose schedules fit `room_bytes` only if they keep at most `hold_bytes`.

    The solver knows only peaks. So the rest of the room becomes workspace between the forward pass
    and the backward pass, where all that is kept is in memory.
    """
    first = next((op for op in problem.ops if not op.forward), None)
    if first is None:
        return problem
    tensors = _unrecomputable(problem).union(problem.outputs, first.outputs)
    taken_bytes = problem.reserved_bytes + first.workspace_bytes + hold_bytes
    taken_bytes += sum(problem.tensor_bytes[tensor] for tensor in tensors)
    return Reserve(turn_bytes=max(0, room_bytes - taken_bytes)).added_to(problem)


def saved_bytes(problem: Problem) -> int:
    """What the forward pass keeps if nothing is recomputed, apart from its outputs."""
    made = {tensor for op in problem.ops if op.forward for tensor in op.outputs}
    saved = made.intersection(_read_in_backward(problem)) - problem.outputs
    return sum(problem.tensor_bytes[tensor] for tensor in saved)


def _unrecomputable(problem: Problem) -> set[int]:
    """The tensors that every schedule keeps for the backward pass."""
    needed, kept = _read_in_backward(problem), set[int]()
    for op in reversed(problem.ops):
        if op.forward and (made := needed.intersection(op.outputs)):
            if op.recomputable:
                needed.update(op.inputs)
            else:
                kept |= made
    return kept


def _read_in_backward(problem: Problem) -> set[int]:
    return {tensor for op in problem.ops if not op.forward for tensor in op.inputs}
