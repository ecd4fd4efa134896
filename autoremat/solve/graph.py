"""Look-ups on a `Problem`, and the edits that turn one schedule into another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from autoremat.solve.problem import Problem, Schedule

Insertions = Mapping[int, Sequence[int]]
"""For some steps of a schedule, the forward ops to run again just before each."""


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
            for op in self.ops[: self.turn]
            if op.recomputable
            for tensor in op.outputs
            if tensor not in self.results
        )
        self.dropped = self.rebuildable.intersection(problem.dropped)

    def seconds(self, indices: Iterable[int]) -> float:
        return sum(self.ops[index].seconds for index in indices)

    def allows(self, schedule: Schedule) -> bool:
        """Whether the schedule repeats only what may run again, and drops what it must."""
        again = (self.ops[index] for index in schedule[self.turn :] if index < self.turn)
        return all(op.recomputable for op in again) and not self._rebuilds_owed(schedule)

    def settled(self, schedule: Schedule) -> Schedule:
        """The schedule with the recomputations that it needs, and no others."""
        schedule = self._without_dead_ops(schedule)
        return insert(schedule, self._rebuilds_owed(schedule))

    def _rebuilds_owed(self, schedule: Schedule) -> Insertions:
        """What must still run again so that backward reads no first copy of a dropped tensor."""
        owed: dict[int, list[int]] = {}
        missing = set(self.dropped)
        for step, index in enumerate(schedule[self.turn :] if missing else (), self.turn):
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
        kept = []
        for index in reversed(schedule[self.turn :]):
            op = self.ops[index]
            if op.forward:
                if self.results.issuperset(wanted.intersection(op.outputs)):
                    continue
                wanted.difference_update(op.outputs)
            wanted.update(op.inputs)
            kept.append(index)
        return (*schedule[: self.turn], *reversed(kept))


def insert(schedule: Schedule, insertions: Insertions) -> Schedule:
    steps: list[int] = []
    done = 0
    for step in sorted(insertions):
        steps += schedule[done:step]
        steps += insertions[step]
        done = step
    return (*steps, *schedule[done:])
