"""One forward pass in segments. Each graph runs its planned regions, and the gaps run as in eager.

The pass is compared with the survey as it runs. If it reaches code that the survey did not, or its
gaps hold more than there is room for, the graphs drop their saved tensors and the tape records the
rest of the pass.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import UntypedStorage

from autoremat.capture.graphs._dynamo_frames import Segment
from autoremat.capture.graphs.outputs import Seeds
from autoremat.compat import _torch
from autoremat.cost.reserve import reserving
from autoremat.errors import BudgetError, Untraceable
from autoremat.plan.plan import Plan
from autoremat.run.draws import Draws
from autoremat.run.graph import Terms, TracedGraph
from autoremat.run.passes import TracedPass
from autoremat.run.recorded.passes import RecordedPass
from autoremat.run.segments.division import Division
from autoremat.run.segments.survey import GraphCalls, Graphs, Visit
from autoremat.run.session import Session
from autoremat.run.unplanned import allow_unplanned_graph


class SegmentedPass(GraphCalls):
    """Runs the graphs inside a `RecordedPass`, through which all other code sees the step."""

    def __init__(
        self, run: RecordedPass, graphs: Graphs, division: Division, session: Session
    ) -> None:
        """`session` is the model's, which has the user's budget."""
        super().__init__(run, graphs)
        self._allow_graph = functools.partial(
            allow_unplanned_graph, session, division.plan, "the model does not trace whole"
        )
        self._division, self._owner = division, weakref.ref(run)
        self._next = 0
        """The index of the first surveyed call of a graph that this pass has not reached."""
        self._passes: list[tuple[Visit, weakref.ref[TracedPass]]] = []

    @property
    def plan(self) -> Plan:
        return self._division.plan

    def allows(self, _index: int, numel: int) -> bool:
        """Whether there is room for a gap to save so many elements. If not, the tape starts."""
        self._count_saved(numel)
        division, ahead = self._division, self._division.visits[self._next : self._next + 1]
        fits = self._is_within(ahead[0].counted_bytes if ahead else division.counted_bytes)
        if not fits:
            self.shed()
        return fits

    def run(self, segment: Segment, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._run.started_at is not None or not self._is_in_the_open():
            return segment.module.forward(*inputs)
        self._count(inputs)
        visit, outputs = self._visit(segment), None
        if visit is None or not self._is_within(visit.counted_bytes):
            self._give_way()
        elif visit.graph is not None:
            with self._run.suspended(), _torch.no_function_modes():
                outputs = self._traced(visit, segment, inputs)
            if outputs is None:
                self._give_way()
        outputs = segment.module.forward(*inputs) if outputs is None else outputs
        self._count(outputs)
        return outputs

    def storages(self) -> set[UntypedStorage]:
        """What the graphs keep, and the activations between them, until backward has ended."""
        passes = [state for state in self._alive() if not state.freed]
        return set(self._activations).union(*(x.storages() for x in passes)) if passes else set()

    def saved_bytes(self) -> int:
        """What the graphs so far would have saved unplanned."""
        return sum(self._division.saved_bytes[visit] for visit, _ in self._passes)

    def backward_bytes(self) -> int:
        """The most that the backward pass of one of the graphs so far needs."""
        allotments = self._division.allotments
        return max((allotments[visit].needed_bytes for visit, _ in self._passes), default=0)

    def shed(self) -> int:
        held = [(weakref.ref(storage), storage.nbytes()) for storage in self.storages()]
        for state in self._alive():
            state.shed()
        return sum(nbytes for storage, nbytes in held if storage() is None)

    def reserve_more(self, lasting_bytes: int) -> None:
        for state in self._alive():
            state.shed()
            state.reserve_more(lasting_bytes)

    def clear(self) -> None:
        for state in self._alive():
            state.clear()

    def _alive(self) -> Iterator[TracedPass]:
        return filter(None, (state() for _, state in self._passes))

    def _is_within(self, counted_bytes: int) -> bool:
        return self.counted_bytes <= counted_bytes + self._division.spare_bytes

    def _give_way(self) -> None:
        with self._run.suspended():
            self.shed()
        self._run.start()

    def _visit(self, segment: Segment) -> Visit | None:
        """The surveyed call whose plan this call of a graph takes.

        A call that the survey did not see takes over the memory of the last call of the same code,
        which drops its saved tensors.
        """
        visits = self._division.visits
        for index in range(self._next, len(visits)):
            if visits[index].segment.place is segment.place:
                self._next = index + 1
                return visits[index]
        earlier = (visit for visit in reversed(visits) if visit.segment.place is segment.place)
        last = next(earlier, None)
        for visit, reference in self._passes:
            if visit is last and (state := reference()) is not None:
                with self._run.suspended():
                    state.shed()
        return last

    def _traced(self, visit: Visit, segment: Segment, inputs: Sequence[Any]) -> list[Any] | None:
        """Runs the graph's planned forward pass. Returns None if no plan fits its allotment."""
        graph, allotment = self._graphs.of(segment, inputs), self._division.allotments[visit]
        if graph is None or graph.refusal or (seeds := _like(visit, graph)) is None:
            return None
        sizes, usage = graph.sizes(inputs), graph.usage(inputs)._replace(seeds=seeds)
        try:
            with reserving(allotment.reserve):
                prepared = graph.programs(usage, inputs).at(sizes)
        except (BudgetError, Untraceable):
            return None
        reserve, spare_bytes = allotment.reserve, allotment.output_bytes
        reserve = replace(reserve, lasting_bytes=reserve.lasting_bytes - spare_bytes)
        prepared = replace(prepared, spare_bytes=prepared.spare_bytes + spare_bytes)
        terms = Terms(graph, sizes, usage, reserve, self._division.budget_bytes, self._allow_graph)
        state = TracedPass(terms, prepared, Draws())
        outputs = state.forward(inputs)
        graph.passes += 1
        state.host = self._owner()
        if allotment.sheds:
            state.shed()
        self._passes.append((visit, weakref.ref(state)))
        return outputs


def _like(visit: Visit, graph: TracedGraph) -> Seeds | None:
    """The outputs of `graph` that match those which got gradients in the survey.

    A trace of the same code for other sizes may return its outputs at other positions.
    """
    assert visit.graph is not None
    if len(visit.graph.outputs.order) != len(graph.outputs.order):
        return None
    pairs = zip(visit.graph.outputs.order, graph.outputs.order, strict=True)
    return Seeds(frozenset(now for then, now in pairs if then in visit.usage.seeds.roots))
