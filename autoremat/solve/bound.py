"""A quick lower bound on the peak of any schedule."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from autoremat.solve.graph import Graph
from autoremat.solve.problem import Problem


def lower_bound_bytes(problem: Problem) -> int:
    """No schedule peaks below this.

    While an op first runs, it holds its own tensors. It also holds whatever has surely been made,
    is a result or is surely read later, and cannot be recomputed by then.
    """
    graph = Graph(problem)
    change = [problem.reserved_bytes] + [0] * (len(graph.ops) + 1)
    held = {tensor: _surely_held(graph, tensor) for tensor in graph.maker}
    for tensor, ops in held.items():
        if ops:
            change[ops.start] += graph.sizes[tensor]
            change[ops.stop] -= graph.sizes[tensor]

    bound = 0
    for index, (op, held_bytes) in enumerate(zip(graph.ops, accumulate(change), strict=False)):
        own = sum(graph.sizes[t] for t in {*op.inputs, *op.outputs} if index not in held[t])
        dying = (t for t in op.overwrites if held[t].stop <= index + 1)
        reused = max((graph.sizes[tensor] for tensor in dying), default=0)
        bound = max(bound, held_bytes + own + op.workspace_bytes - reused)
    return bound


def _surely_held(graph: Graph, tensor: int) -> range:
    """The ops during whose first runs every schedule holds the tensor."""
    start = graph.places[graph.maker[tensor]].stop
    if tensor in graph.results:
        return range(start, len(graph.ops) + 1)
    readers = _readers_of_first_copy(graph, tensor)
    return range(start, max((graph.places[index].start for index in readers), default=0))


def _readers_of_first_copy(graph: Graph, tensor: int) -> Iterator[int]:
    for index in (*graph.forward_readers[tensor], *graph.backward_readers[tensor]):
        if tensor not in graph.rebuildable or index < graph.problem.reruns_from:
            yield index
