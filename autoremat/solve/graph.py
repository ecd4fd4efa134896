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

    def seconds(self, indices: Iterable[int]) -> float:
        return sum(self.ops[index].seconds for index in indices)

    def without_dead_ops(self, schedule: Schedule) -> Schedule:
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
    steps = list(schedule)
    for step in sorted(insertions, reverse=True):
        steps[step:step] = insertions[step]
    return tuple(steps)
