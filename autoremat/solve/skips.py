"""Long skips that are made again in the forward pass, instead of being held through it.

The chain of blocks cannot drop a skip. So the forward pass is first planned alone, and each of its
recomputations becomes an op of its own. In that unrolled problem the skips are short.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from autoremat.solve.drops import Candidate
from autoremat.solve.graph import Graph
from autoremat.solve.problem import Op, Problem, Schedule
from autoremat.solve.simulate import unplanned


def forward_alone(graph: Graph) -> Candidate:
    """The unplanned forward pass, keeping nothing for backward."""
    problem = graph.problem
    results = tuple(sorted(problem.outputs))
    forward = replace(problem, ops=graph.ops[: graph.turn], results=results, dropped=())
    return Candidate(Graph(forward), unplanned(forward))


def unrolled(graph: Graph, forward: Schedule) -> tuple[Problem, Schedule]:
    """The problem whose forward ops are the steps of `forward`, and the op that each op copies."""
    sizes = list(graph.sizes)
    copies: dict[int, list[tuple[int, int]]] = defaultdict(list)  # each is a step and a tensor

    def reading(op: Op, names: dict[int, int]) -> Op:
        inputs = tuple(names.get(tensor, tensor) for tensor in op.inputs)
        overwrites = tuple(names.get(tensor, tensor) for tensor in op.overwrites)
        return replace(op, inputs=inputs, overwrites=overwrites)

    def copy(tensor: int, step: int) -> int:
        name = tensor
        if copies[tensor]:
            name = len(sizes)
            sizes.append(sizes[tensor])
        if name == tensor or tensor not in graph.results:
            copies[tensor].append((step, name))
        return name

    ops = []
    for step, index in enumerate(forward):
        op = graph.ops[index]
        op = reading(op, {tensor: copies[tensor][-1][1] for tensor in op.inputs})
        ops.append(replace(op, outputs=tuple(copy(tensor, step) for tensor in op.outputs)))

    # A backward op reads the copy made nearest to the step that backward has come back to.
    here = len(forward)
    for op in graph.ops[graph.turn :]:
        saved = [tensor for tensor in op.inputs if tensor in copies]
        here = max((copies[t][0][0] for t in saved if len(copies[t]) == 1), default=here)
        nearest = {t: min((abs(step - here), name) for step, name in copies[t])[1] for t in saved}
        ops.append(reading(op, nearest))
    problem = replace(graph.problem, tensor_bytes=tuple(sizes), ops=tuple(ops), dropped=())
    return replace(problem, reruns_from=len(forward)), (
        *forward,
        *range(graph.turn, len(graph.ops)),
    )
