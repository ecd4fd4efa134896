"""Look-ups on a `Problem`, and the edits that turn one schedule into another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import check, turn_of

Insertions = Mapping[int, Sequence[int]]
"""For some steps of a schedule, the ops to run again just before each."""


class Graph:
    """A problem with the maker and the readers of each tensor."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.ops = problem.ops
        self.sizes = problem.tensor_bytes
        self.results = frozenset(problem.results)
        self.turn = sum(op.forward for op in self.ops)
        """The index of the first backward op."""
        self.maker = {tensor: i for i, op in enumerate(self.ops) for tensor in op.outputs}
        self.forward_readers: list[list[int]] = [[] for _ in self.sizes]
        self.backward_readers: list[list[int]] = [[] for _ in self.sizes]
        for index, op in enumerate(self.ops):
            readers = self.forward_readers if op.forward else self.backward_readers
            for tensor in op.inputs:
                readers[tensor].append(index)
        self.rebuildable = frozenset(
            tensor
            for op in self.ops
            if op.recomputable
            for tensor in op.outputs
            if tensor not in self.results
        )
        self.dropped = frozenset(
            t for t in problem.dropped if t in self.rebuildable and self.maker[t] < self.turn
        )

    @cached_property
    def places(self) -> list[range]:
        return self.problem.places()

    @cached_property
    def step_seconds(self) -> float:
        """The time of the unplanned step, or 1 if that is nothing."""
        return self.seconds(range(len(self.ops))) or 1.0

    def seconds(self, indices: Iterable[int]) -> float:
        return sum(self.ops[index].seconds for index in indices)

    def allows(self, schedule: Schedule) -> bool:
        """Whether the schedule repeats and moves only what may be, and drops what it must."""
        try:
            check(self.problem, schedule)
        except ValueError:
            return False
        return not self._rebuilds_owed(schedule)

    def settled(self, schedule: Schedule) -> Schedule:
        """The schedule with the recomputations that it needs, and no others."""
        schedule = self._without_dead_ops(schedule)
        return insert(schedule, self._rebuilds_owed(schedule))

    def _rebuilds_owed(self, schedule: Schedule) -> Insertions:
        """What must still run again so that backward reads no forward copy of a dropped tensor."""
        owed: dict[int, list[int]] = {}
        missing = set(self.dropped)
        turn = turn_of(self.problem, schedule) if missing else len(schedule)
        for step, index in enumerate(schedule[turn:], turn):
            makers, pending = [], list(self.ops[index].inputs)
            while pending:
                if (tensor := pending.pop()) in missing:
                    makers.append(self.maker[tensor])
                    missing.difference_update(self.ops[makers[-1]].outputs)
                    pending += self.ops[makers[-1]].inputs
            missing.difference_update(self.ops[index].outputs)
            if makers:
                owed[step] = sorted(makers)
        return owed

    def _without_dead_ops(self, schedule: Schedule) -> Schedule:
        """Leave out every recomputation whose outputs nothing reads."""
        wanted: set[int] = set()
        kept, firsts = [], first_steps(schedule)
        for step in reversed(range(len(schedule))):
            op = self.ops[index := schedule[step]]
            if step > firsts[index] and self.results.issuperset(wanted.intersection(op.outputs)):
                continue
            wanted.difference_update(op.outputs)
            wanted.update(op.inputs)
            kept.append(index)
        return tuple(reversed(kept))


def first_steps(schedule: Schedule) -> dict[int, int]:
    """The step at which each op first runs. Its other steps are recomputations."""
    return dict(zip(reversed(schedule), reversed(range(len(schedule))), strict=True))


def insert(schedule: Schedule, insertions: Insertions) -> Schedule:
    steps: list[int] = []
    done = 0
    for step in sorted(insertions):
        steps += schedule[done:step]
        steps += insertions[step]
        done = step
    return (*steps, *schedule[done:])
