"""Divides a chain into stages, each of which can run as one loop.

A stage ends where a later call needs all of something that the stage makes. In a graph network the
sum of one layer's messages must be complete before the next layer gathers from it, and features of
the edges that all layers share put them into one chain. A step that differentiates twice passes
through each layer four times. A stage makes again the interior values that it needs from earlier
stages.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence

import networkx as nx

from autoremat.ir.calls import Call, Evaluate, Value
from autoremat.passes.rows import NotRowWise, RowFinder, require

_MOST_REMAKING = 32  # elements that a stage may write again, to keep one element out of memory


def divided(
    span: Sequence[Call],
    chain: Collection[Call],
    interior: set[Value],
    finder: RowFinder,
    may_join: Callable[[Call], bool],
) -> list[list[Call]]:
    """The calls of `chain` by stage. `span` also has the step's other calls between them.

    Raises `NotRowWise`.
    """
    stages: list[list[Call]] = []
    chunked = set(interior)  # and the narrow values that the last stage makes row by row
    late: set[Value] = set()  # what exists only once the last stage has ended

    def totals(call: Call) -> list[Value] | None:
        with contextlib.suppress(NotRowWise):
            return finder.labelled(call, chunked).totals if late.isdisjoint(call.reads) else None
        return None

    for call in span:
        if call in chain:
            goes_on = bool(stages) and stages[-1][-1].forward == call.forward
            if (found := totals(call) if goes_on else None) is None:
                stages.append([])
                chunked, late = set(interior), set()
                found = finder.labelled(call, chunked).totals
            require(interior.isdisjoint(found))
            stages[-1].append(call)
        elif chunked.isdisjoint(call.reads) and late.isdisjoint(call.reads):
            continue
        elif not may_join(call) or (found := totals(call)) is None:
            found = call.makes
        late.update(found)
        chunked.update(value for value in call.makes if value not in late)
    return stages


def made_again(earlier: Sequence[Call], calls: Iterable[Call], interior: set[Value]) -> list[Call]:
    """The `earlier` calls that make the interior values which `calls` read."""
    missing = {value for call in calls for value in call.reads} & interior
    found = []
    for call in reversed(earlier):
        if not missing.isdisjoint(call.makes):
            missing |= interior.intersection(call.reads)
            found.append(call)
    return found[::-1]


def carried(stages: Sequence[list[Call]], interior: set[Value], evaluate: Evaluate) -> set[Value]:
    """The interior values that should go from stage to stage whole, as remaking them takes long.

    Where each layer updates the edges' features, each stage would otherwise repeat all before it.
    """
    remade, earlier = set(interior), [call for stage in stages for call in stage]
    overwritten = {before for call in earlier for before, _ in call.writes}
    for stage in reversed(stages):
        del earlier[-len(stage) :]
        exporting = [call for call in stage if not remade.issuperset(call.makes)]
        own = [*made_again(stage, exporting, remade), *exporting]
        if again := made_again(earlier, own, remade):
            remade -= _cheapest_cut(again, own, remade, overwritten, evaluate)
    return interior - remade


def _cheapest_cut(
    again: list[Call],
    own: list[Call],
    interior: set[Value],
    overwritten: set[Value],
    evaluate: Evaluate,
) -> set[Value]:
    """A minimum cut, with the calls that run again on the side of the stage.

    Each of those costs the elements that it writes, and each value that they read whole costs
    `_MOST_REMAKING` times its own. An edge with no capacity cannot be cut.
    """
    flow: nx.DiGraph[object] = nx.DiGraph()
    for call in again:
        numels = {value: evaluate(value.layout.numel) for value in call.makes}
        flow.add_edge("inputs", call, capacity=sum(numels.values()))
        flow.add_edges_from((value, call) for value in call.reads if value in interior)
        for value, numel in numels.items():
            price = {} if value in overwritten else {"capacity": _MOST_REMAKING * numel}
            flow.add_edge(call, value, **price)
    flow.add_edges_from((v, "stage") for call in own for v in call.reads if v in interior)
    _, (skipped, inside) = nx.minimum_cut(flow, "inputs", "stage")
    return {value for call in again if call in skipped for value in call.makes if value in inside}
