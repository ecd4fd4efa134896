"""The step of local search: free one tensor between two uses, and recompute it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from autoremat.solve.graph import Graph, first_steps, insert
from autoremat.solve.problem import Schedule
from autoremat.solve.simulate import simulate

MAX_REBUILD_OPS = 96


@dataclass(frozen=True, slots=True)
class Drop:
    """Free `tensor` after step `after`, and run `ops` just before step `before` to get it back."""

    tensor: int
    after: int
    before: int
    ops: tuple[int, ...]
    seconds: float
    sources: frozenset[int]
    """What `ops` read and do not make. These live at least until `before`."""
    freed_bytes: int
    """By how much it lowers memory at the step in question, counting the `sources`."""


class Candidate:
    """A simulated schedule that can say what might be dropped at each step."""

    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self.graph = graph
        self.schedule = schedule
        self.simulation = simulate(graph.problem, schedule)
        self.profile_bytes = self.simulation.profile_bytes
        self.peak_bytes = self.simulation.peak_bytes
        self.extra_seconds = self.simulation.extra_seconds
        self.turn = self.simulation.turn

    @cached_property
    def firsts(self) -> dict[int, int]:
        """The step at which each op first runs."""
        return first_steps(self.schedule)

    @cached_property
    def reads(self) -> dict[int, list[int]]:
        """The steps that read each tensor, in order."""
        reads = defaultdict(list)
        for step, index in enumerate(self.schedule):
            for tensor in self.graph.ops[index].inputs:
                reads[tensor].append(step)
        return reads

    @cached_property
    def _copies(self) -> dict[int, list[tuple[int, int]]]:
        copies = defaultdict(list)
        for tensor, first, last in sorted(self.simulation.lifetimes):
            copies[tensor].append((first, last))
        return copies

    def copy_before(self, tensor: int, step: int) -> tuple[int, int]:
        """The first and last step of the copy that an op put just before `step` would read."""
        copies = self._copies[tensor]
        if tensor in self.graph.results:
            return copies[0]
        return copies[bisect_left(copies, (step, 0)) - 1]

    def drops(self, step: int, min_bytes: int = 1) -> Iterator[Drop]:
        """Ways to free at least `min_bytes` at `step`."""
        graph = self.graph
        for tensor, first, last in self.simulation.lifetimes:
            if first < step < last and graph.sizes[tensor] >= min_bytes:
                reads = self.reads[tensor]
                if tensor not in graph.rebuildable:
                    continue
                at = bisect_right(reads, step)
                after = max(first, reads[at - 1]) if at else first
                if after < step and reads[at] >= graph.problem.reruns_from:
                    yield from self._rebuilds(tensor, after, step, reads[at], min_bytes)

    def _rebuilds(
        self, tensor: int, after: int, step: int, before: int, min_bytes: int
    ) -> Iterator[Drop]:
        """Ways to recompute the tensor from ever earlier ones, for as long as that holds less."""
        graph = self.graph
        size = graph.sizes[tensor]
        ops: list[int] = []
        sources = {tensor}
        dead = {tensor: (0, 0)}  # the sources that must now live longer, and what each costs
        best = (size - min_bytes + 1, 0)
        while len(ops) < MAX_REBUILD_OPS:
            makers = [graph.maker[source] for source in dead if source in graph.rebuildable]
            if not makers:
                return
            ops.append(max(makers))
            op = graph.ops[ops[-1]]
            for made in op.outputs:
                sources.discard(made)
                dead.pop(made, None)
            for source in op.inputs:
                sources.add(source)
                _, last = self.copy_before(source, before)
                if last < before:
                    held = graph.sizes[source]
                    dead[source] = (held if last < step else 0, held)
            cost = (sum(c[0] for c in dead.values()), sum(c[1] for c in dead.values()))
            if cost < best:
                seconds, freed = graph.seconds(ops), size - cost[0]
                order = tuple(reversed(ops))
                yield Drop(tensor, after, before, order, seconds, frozenset(sources), freed)
                if cost[1] <= size // 16:
                    return
                best = (cost[0] - size // 16, 0) if cost[0] else (0, cost[1] - size // 16)

    def with_drops(self, drops: Iterable[Drop]) -> Candidate:
        """The schedule with these drops made. Those that recompute at one step share their ops."""
        ops: dict[int, set[int]] = defaultdict(set)
        for drop in drops:
            ops[drop.before].update(drop.ops)
        schedule = insert(self.schedule, {step: sorted(ops[step]) for step in ops})
        return Candidate(self.graph, self.graph.settled(schedule))

    def without(self, steps: Container[int]) -> Candidate:
        schedule = tuple(index for step, index in enumerate(self.schedule) if step not in steps)
        return Candidate(self.graph, self.graph.settled(schedule))

    def is_owed(self, step: int) -> bool:
        """Whether this recomputation must stay, since it makes a tensor of `Problem.dropped`."""
        dropped = self.graph.dropped.intersection(self.graph.ops[self.schedule[step]].outputs)
        return any(self.copy_before(tensor, step)[0] < self.turn <= step for tensor in dropped)

    def gaps_closed_by_skipping(self, step: int) -> Iterator[tuple[slice, int]]:
        """The steps and the bytes that would be held, if this recomputation were left out."""
        for tensor in self.graph.ops[self.schedule[step]].outputs:
            if tensor in self.graph.rebuildable and self.copy_before(tensor, step + 1)[1] > step:
                last = self.copy_before(tensor, step)[1]
                overwritten = self.simulation.overwritten.get(last) == tensor
                yield slice(last if overwritten else last + 1, step), self.graph.sizes[tensor]
