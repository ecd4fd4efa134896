"""The best sets of ops to recompute when only the bytes kept for backward count."""

from __future__ import annotations

from collections import deque

import numpy as np
from ortools.graph.python.max_flow import SimpleMaxFlow

from autoremat.solve.graph import Graph

_SCALE = 2**32
_UNCUTTABLE = 2**48

Point = tuple[int, float, frozenset[int]]
"""Bytes kept, seconds added, and the ops recomputed."""


def convex_hull(graph: Graph, max_points: int) -> list[frozenset[int]]:
    """Recomputed sets that are each the best at some price of memory, from none to the leanest."""
    network = _Network(graph)
    keep_all = network.point(frozenset())
    leanest = network.cut(byte_price=1.0, second_price=0.0)
    if leanest[0] >= keep_all[0]:
        return [keep_all[2]]
    leanest = network.cut(1.0, 1e-4 * keep_all[0] / (leanest[1] or 1.0))
    points = [keep_all, leanest]
    gaps = deque([(keep_all, leanest)])
    while gaps and len(points) < max_points:
        fat, lean = gaps.popleft()
        if (fat[0] - lean[0]) * 2 * max_points < keep_all[0] or lean[1] <= fat[1]:
            continue
        between = network.cut(lean[1] - fat[1], fat[0] - lean[0])
        if lean[0] < between[0] < fat[0]:
            points.append(between)
            gaps += [(fat, between), (between, lean)]
    return [ops for _, _, ops in points]


class _Network:
    """On the source's side of a cut lie the ops recomputed and the tensors that backward needs.

    A needed tensor whose maker is on the other side is kept, at its price in bytes. A recomputed
    op pays its seconds on the arc to the sink, and makes its inputs needed.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._saved = [
            t
            for t, maker in graph.maker.items()
            if maker < graph.turn and graph.backward_readers[t]
        ]
        self._source, self._sink = graph.turn, graph.turn + 1
        offset = graph.turn + 2
        arcs = [(self._source, offset + t, 0, 0.0, _UNCUTTABLE) for t in self._saved]
        for index, op in enumerate(graph.ops[: graph.turn]):
            # The fixed unit settles ties in favour of keeping.
            arcs.append((index, self._sink, 0, op.seconds, 1 if op.recomputable else _UNCUTTABLE))
            arcs += [(index, offset + t, 0, 0.0, _UNCUTTABLE) for t in op.inputs]
            arcs += [(offset + t, index, graph.sizes[t], 0.0, 0) for t in op.outputs]
        tails, heads, self._bytes, self._seconds, self._fixed = map(
            np.array, zip(*arcs, strict=True)
        )
        self._flow = SimpleMaxFlow()
        self._arcs = self._flow.add_arcs_with_capacity(tails, heads, self._fixed)

    def cut(self, byte_price: float, second_price: float) -> Point:
        prices = byte_price * self._bytes + second_price * self._seconds
        scaled = (prices * (_SCALE / (prices.max() or 1.0))).astype(np.int64)
        self._flow.set_arcs_capacity(self._arcs, scaled + self._fixed)
        status = self._flow.solve(self._source, self._sink)
        if status != SimpleMaxFlow.OPTIMAL:
            raise RuntimeError(f"OR-Tools found no minimum cut: {status.name}")
        nodes = self._flow.get_source_side_min_cut()
        return self.point(frozenset(node for node in nodes if node < self._source))

    def point(self, ops: frozenset[int]) -> Point:
        graph = self._graph
        needed = {*self._saved, *(tensor for index in ops for tensor in graph.ops[index].inputs)}
        kept_bytes = sum(graph.sizes[t] for t in needed if graph.maker[t] not in ops)
        return kept_bytes, graph.seconds(sorted(ops)), ops
