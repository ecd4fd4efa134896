"""A lower bound on the time that any schedule adds within a budget.

Take the moment at which one op first runs. What is held then must fit the budget, and an op that
runs both before and after it is recomputed. With a price on each byte held in place of the budget,
the cheapest choice is a minimum cut. Its cost, less the price of the budget, is a bound (Lagrangian
relaxation). It is close where one moment decides the plan, as at a loose budget, not at a floor.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from ortools.graph.python.max_flow import SimpleMaxFlow

from autoremat.solve.graph import Graph

_SCALE = 2**40
_UNCUTTABLE = 2**44
_PRICES = 10
_SOURCE, _SINK = 0, 1


class TimeBound:
    """The bound that follows from the first run of the op `moment`.

    On the source's side of a cut lie the ops that have yet to run for the first time, those that
    run after the moment, and the tensors that these read.
    """

    def __init__(self, graph: Graph, moment: int) -> None:
        self._graph, op = graph, graph.ops[moment]
        self._own = {*op.inputs, *op.outputs}
        reused_bytes = max((graph.sizes[tensor] for tensor in op.overwrites), default=0)
        self._own_bytes = sum(graph.sizes[tensor] for tensor in self._own) - reused_bytes
        self._own_bytes += op.workspace_bytes + graph.problem.reserved_bytes
        columns = map(np.array, zip(*self._arcs(moment), strict=True))
        self._tails, self._heads, self._bytes, self._seconds, self._fixed = columns
        self._flow = SimpleMaxFlow()
        self._ids = self._flow.add_arcs_with_capacity(self._tails, self._heads, self._fixed)

    def seconds(self, budget_bytes: int) -> float:
        room_bytes = budget_bytes - self._own_bytes
        fat, lean = self._cut(0.0, 1.0), self._cut(1.0, 0.0)
        bound = 0.0
        for _ in range(_PRICES):
            if fat[0] <= max(room_bytes, lean[0]) or lean[1] <= fat[1]:
                break
            price = (lean[1] - fat[1]) / (fat[0] - lean[0])
            held_bytes, _, cost = between = self._cut(price, 1.0)
            bound = max(bound, cost - price * room_bytes)
            if held_bytes in (fat[0], lean[0]):
                break
            fat, lean = (between, lean) if held_bytes > room_bytes else (fat, between)
        return bound

    def _cut(self, byte_price: float, second_price: float) -> tuple[int, float, float]:
        """The cheapest cut's bytes and seconds, and its cost, rounded down."""
        prices = byte_price * self._bytes + second_price * self._seconds
        scale = _SCALE / (prices.sum() or 1.0)
        self._flow.set_arcs_capacity(self._ids, (prices * scale).astype(np.int64) + self._fixed)
        if (status := self._flow.solve(_SOURCE, _SINK)) != SimpleMaxFlow.OPTIMAL:
            raise RuntimeError(f"OR-Tools found no minimum cut: {status.name}")
        near = np.zeros(self._flow.num_nodes(), bool)
        near[self._flow.get_source_side_min_cut()] = True
        cut = near[self._tails] & ~near[self._heads]
        cost = float(self._flow.optimal_flow() / scale)
        return int(self._bytes[cut].sum()), float(self._seconds[cut].sum()), cost

    def _arcs(self, moment: int) -> Iterator[tuple[int, int, int, float, int]]:
        """Tail, head, bytes, seconds and fixed capacity."""
        graph, count = self._graph, len(self._graph.ops)
        waiting, later, read = 2, 2 + count, 2 + 2 * count
        places = graph.places[moment]
        parents = {graph.maker[tensor] for tensor in graph.ops[moment].inputs}

        def implies(tail: int, head: int) -> tuple[int, int, int, float, int]:
            return tail, head, 0, 0.0, _UNCUTTABLE

        for index, op in enumerate(graph.ops):
            if index == moment or index >= places.stop:
                yield implies(_SOURCE, waiting + index)
            elif index < places.start or index in parents:
                yield implies(waiting + index, _SINK)
            yield implies(waiting + index, later + index)
            yield later + index, waiting + index, 0, op.seconds, _UNCUTTABLE * (not op.recomputable)
            for tensor in op.inputs:
                yield implies(waiting + graph.maker[tensor], waiting + index)
                yield implies(later + index, read + tensor)
            for tensor in set(op.outputs) - self._own:
                ends = (_SOURCE, waiting) if tensor in graph.results else (read + tensor, later)
                yield ends[0], ends[1] + index, graph.sizes[tensor], 0.0, 0
