"""Small graphs: CP-SAT is offered every op in every place.

A schedule is its first runs in some order, with a gap before each for recomputation. Offering a gap
all ops, a few times over, finds plans. That alone proves nothing, since a gap may be of any length.
So a second model makes each gap `loose`, which every schedule satisfies. A plan that meets its
bound is optimal among all schedules.
"""

from __future__ import annotations

from collections.abc import Iterator

from autoremat.solve.drops import Candidate
from autoremat.solve.graph import Graph
from autoremat.solve.model import Model, Run
from autoremat.solve.refinement import Refinement

MAX_OPS = 40
MAX_SWEEPS = 3


def solve_exactly(search: Refinement, budget_bytes: int) -> None:
    """Improve the search's plan and its bound, until they meet or half of its work is spent."""
    graph, spare_seconds = search.graph, search.work_seconds / 2
    for sweeps in range(MAX_SWEEPS + 1):
        if search.is_settled(budget_bytes) or search.work_seconds <= spare_seconds:
            return
        runs, choices = _every_run(graph, sweeps)
        model = Model(graph, runs, budget_bytes)
        for positions in choices:
            model.one_of(positions)
        model.adds_at_least(search.bound_seconds)
        answer = search.solve(model, (search.work_seconds - spare_seconds) / 2)
        if not sweeps:
            search.bound_seconds = max(search.bound_seconds, answer.bound_seconds)
        if answer.schedule and graph.allows(answer.schedule):
            search.offer(Candidate(graph, graph.settled(answer.schedule)), budget_bytes)


def _every_run(graph: Graph, sweeps: int) -> tuple[list[Run], list[range]]:
    """The runs, and for each place in the order of first runs, the positions of its rivals.

    Each gap goes over the ops `sweeps` times. With none, it is loose.
    """
    runs: list[Run] = []
    choices = []
    places = list(_narrowed_places(graph))
    for place in range(len(places)):
        if place >= graph.problem.reruns_from:
            useful = _worth_repeating(graph, places, place)
            gap = [Run(index, optional=True, hint=False, loose=not sweeps) for index in useful]
            runs += gap * (sweeps or 1)
        rivals = [index for index, own in enumerate(places) if place in own]
        choices.append(range(len(runs), len(runs) + len(rivals)))
        runs += [Run(index, optional=True, first=True, hint=index == place) for index in rivals]
    return runs, choices


def _narrowed_places(graph: Graph) -> Iterator[range]:
    """Each op's places, less those that its ancestors and descendants must take."""
    ancestors: list[set[int]] = []
    for op in graph.ops:
        parents = {graph.maker[tensor] for tensor in op.inputs}
        ancestors.append(parents.union(*(ancestors[parent] for parent in parents)))
    for index, places in enumerate(graph.places):
        before = len(ancestors[index].intersection(places))
        after = sum(index in ancestors[other] for other in places)
        yield range(places.start + before, places.stop - after)


def _worth_repeating(graph: Graph, places: list[range], place: int) -> list[int]:
    """The ops that may have run before `place`, and whose outputs may still be read."""
    wanted: set[int] = set()
    useful = []
    for index in reversed(range(len(places))):
        op = graph.ops[index]
        again = places[index].start < place and wanted & graph.rebuildable.intersection(op.outputs)
        if again:
            useful.append(index)
        if again or places[index].stop > place:
            wanted.update(op.inputs)
    return useful[::-1]
