"""Works out what a step holds outside its graphs, from the tape's problem for the whole step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from autoremat.run.recorded.fit import Fit
from autoremat.run.segments.survey import Visit
from autoremat.solve.problem import Problem
from autoremat.solve.simulate import simulate, unplanned


@dataclass(frozen=True)
class Place:
    """Where one call of a graph lies among the recorded step's ops, and what it needs there."""

    first_op: int
    last_op: int
    """`first_op` starts the graph's forward pass, and this one ends its backward pass."""
    outside_bytes: int
    """The most that the gaps hold while either pass of this graph runs."""
    saved_bytes: int
    """What the graph saves for its backward pass, if nothing is recomputed."""
    working_bytes: int
    """By how much its own peak then exceeds `saved_bytes`."""


class Outer:
    """The memory that no graph's plan can lower, at each op of a surveyed step.

    The gaps run as in eager, and each graph's inputs are held until the step ends.
    """

    def __init__(self, fit: Fit, visits: Sequence[Visit], problem: Problem) -> None:
        self._problem = problem
        self._owners = owners = _owners(fit, visits)
        self._lives = self._lifetimes()
        change = [0] * (len(owners) + 2)
        for tensor, (first, last, inner) in self._lives.items():
            if not inner:
                change[first] += problem.tensor_bytes[tensor]
                change[last + 1] -= problem.tensor_bytes[tensor]
        self._levels = [problem.reserved_bytes + held for held in accumulate(change)]
        self.gaps = {
            index: self._levels[index] + op.workspace_bytes
            for index, op in enumerate(problem.ops)
            if owners[index] is None
        }
        """The bytes in use at each op of a gap, not counting what the graphs keep."""
        ops: dict[Visit | None, list[int]] = {}
        for index, owner in enumerate(owners):
            ops.setdefault(owner, []).append(index)
        self.places = {visit: self._place(ops[visit]) for visit in visits if visit in ops}

    def _lifetimes(self) -> dict[int, tuple[int, int, bool]]:
        """Each tensor's first and last op, and whether it never leaves the graph that makes it."""
        problem, owners = self._problem, self._owners
        lives = {t: (a, b) for t, a, b in simulate(problem, unplanned(problem)).lifetimes}
        outer, held = set(problem.results), set[int]()
        for owner, op in zip(owners, problem.ops, strict=True):
            foreign = [t for t in op.inputs if owners[lives[t][0]] is not owner]
            outer.update(foreign if owner else (*op.inputs, *op.outputs))
            held.update(foreign if owner and op.forward else ())
        return {
            t: (first, len(owners) if t in held else last, t not in outer)
            for t, (first, last) in lives.items()
        }

    def _place(self, indices: list[int]) -> Place:
        ops, sizes = self._problem.ops, self._problem.tensor_bytes
        backward = [index for index in indices if not ops[index].forward] or indices[-1:]
        made = {t: self._lives[t] for index in indices for t in ops[index].outputs}
        change = dict.fromkeys(indices, 0)
        inner, outer = 0, 0
        for tensor, (first, last, is_inner) in made.items():
            inner += sizes[tensor] * (is_inner and first < backward[0] <= last)
            outer += sizes[tensor] * (not is_inner and first <= backward[0] <= last)
            change[first] += sizes[tensor]
            change[last + 1] = change.get(last + 1, 0) - sizes[tensor]
        peak_bytes = max(accumulate(change[index] for index in sorted(change)))
        peak_bytes += max(ops[index].workspace_bytes for index in indices)
        outside_bytes = max(self._levels[indices[0]], self._levels[backward[0]] - outer)
        return Place(indices[0], indices[-1], outside_bytes, inner, peak_bytes - inner)


def _owners(fit: Fit, visits: Sequence[Visit]) -> list[Visit | None]:
    """The call of a graph to which each op belongs, or None for an op of a gap.

    An op that only keeps a tensor alive has no entry on the tape, and goes with the one before it.
    """
    step, ops = fit.step, fit.step.eager.ops
    by_entry = {entry: visit for visit in visits for entry in visit.entries}
    by_node = {node: visit for visit in visits for node in visit.nodes}
    owners = [by_node.get(step.node_of.get(op, -1)) for op in range(len(ops))]
    entry = -1
    for op in range(step.eager.turn - 1):  # the last is what the pass ends with
        entry = step.entry_of.get(op, entry)
        owners[op] = by_entry.get(entry)
    return owners
