"""A quick lower bound on the peak of any schedule."""

from __future__ import annotations

from itertools import accumulate

from autoremat.solve.graph import Graph
from autoremat.solve.problem import Problem


def lower_bound_bytes(problem: Problem) -> int:
    """No schedule peaks below this.

    While an op first runs, it holds its own tensors, the results so far, whatever the forward pass
    still has to read, and whatever is read later and cannot be recomputed.
    """
    graph = Graph(problem)
    change = [problem.reserved_bytes] + [0] * (len(graph.ops) + 1)
    held_until = {tensor: _held_until(graph, tensor) for tensor in graph.maker}
    for tensor, last in held_until.items():
        change[graph.maker[tensor]] += graph.sizes[tensor]
        change[last + 1] -= graph.sizes[tensor]

    bound = 0
    for step, (op, held) in enumerate(zip(graph.ops, accumulate(change), strict=False)):
        rebuilt = sum(graph.sizes[t] for t in set(op.inputs) if held_until[t] < step)
        reused = max((graph.sizes[t] for t in op.overwrites if held_until[t] <= step), default=0)
        bound = max(bound, held + rebuilt + op.workspace_bytes - reused)
    return bound


def _held_until(graph: Graph, tensor: int) -> int:
    if tensor in graph.results:
        return len(graph.ops)
    readers = graph.forward_readers[tensor]
    if tensor not in graph.rebuildable:
        readers = graph.backward_readers[tensor] or readers
    return readers[-1] if readers else graph.maker[tensor]
