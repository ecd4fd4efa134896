"""The exact Pareto front of bytes kept against seconds recomputed, for a small graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from autoremat.solve.graph import Graph

MAX_TRADES = 400

Trade = tuple[int, float, tuple[int, ...]]
"""Bytes kept, seconds added, and the ops recomputed."""


def pareto_front(graph: Graph, grain_bytes: int) -> list[tuple[int, ...]]:
    """The sets of ops to recompute that lie on the front, or none if there are too many.

    Unlike min-cuts, this finds the sets above the convex hull. Ops are decided from last to first,
    and the only state is which further tensors the recomputed ops read. Of sets whose bytes are
    within `grain_bytes` of each other, only the fastest is carried on.
    """
    fronts: dict[frozenset[int], list[Trade]] = {frozenset(): [(0, 0.0, ())]}
    for index in reversed(range(graph.turn)):
        grown: dict[frozenset[int], list[Trade]] = defaultdict(list)
        for wanted, front in fronts.items():
            for still_wanted, (size, seconds, ops) in _decisions(graph, index, wanted):
                grown[still_wanted] += [(b + size, s + seconds, o + ops) for b, s, o in front]
        fronts = {wanted: _unbeaten(trades, grain_bytes) for wanted, trades in grown.items()}
        if sum(map(len, fronts.values())) > MAX_TRADES:
            return []
    return [ops for _, _, ops in fronts[frozenset()]]


def _decisions(
    graph: Graph, index: int, wanted: frozenset[int]
) -> Iterator[tuple[frozenset[int], Trade]]:
    """Keep what is needed of the op's outputs, or else run it again."""
    op = graph.ops[index]
    needed = [t for t in op.outputs if t in wanted or graph.backward_readers[t]]
    wanted = wanted.difference(needed)
    yield wanted, (sum(graph.sizes[tensor] for tensor in needed), 0.0, ())
    if needed and op.recomputable:
        unsaved = (tensor for tensor in op.inputs if not graph.backward_readers[tensor])
        yield wanted.union(unsaved), (0, op.seconds, (index,))


def _unbeaten(trades: list[Trade], grain_bytes: int) -> list[Trade]:
    front: list[Trade] = []
    for trade in sorted(trades, key=lambda trade: (trade[1], trade[0], len(trade[2]))):
        if not front or trade[0] + grain_bytes <= front[-1][0]:
            front.append(trade)
    return front
