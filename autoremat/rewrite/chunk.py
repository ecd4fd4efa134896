"""Finds the chains in which wide tensors live and die, and runs them in chunks of rows.

A value is *interior* if it is wide, and its maker and all its readers can be split. Calls joined by
interior values form a chain: an output head with its loss, an MLP, attention written out by hand.
A chain's forward calls become one loop and its backward calls another, which first makes the
interior values again. No interior value ever exists whole.

If the chain ends in the step's scalar loss, one loop does both. It takes the loss's gradient to be
one, and the backward pass scales what it found, so the chain is computed only once.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import networkx as nx
import torch

from autoremat.capture.ir import Call, Evaluate, Layout, Ref, Size, Value
from autoremat.capture.step import INCOMING, Loop, Step, needed_for, substituted
from autoremat.rewrite.build import Builder
from autoremat.rewrite.dimensions import rule
from autoremat.rewrite.loop import NotRowWise, make_loop
from autoremat.rewrite.splittable import splittable
from autoremat.rewrite.tidy import has_effect, without_dead_calls

aten = torch.ops.aten

_SMALLEST_CHUNK = 1 << 17  # elements; below this, overhead outweighs the memory
_LONGEST_SEED = 32  # calls
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
_GAP = 2  # between the classes of size that count as wide and those that do not


@dataclass(frozen=True)
class Grain:
    """Values of over `wide` elements are split, into chunks of about `chunk` elements."""

    wide: int
    chunk: int
    lone_convolutions: bool = False
    """Whether to split even a convolution in no chain, since its workspace grows with its batch."""


def grains(step: Step, evaluate: Evaluate) -> list[Grain]:
    """Ways to chunk the step, from the widest tensors alone to finer ones."""
    numels = sorted(
        {evaluate(v.layout.numel) for v in _activations(step, forward=True)}, reverse=True
    )
    found: list[Grain] = []
    for larger, smaller in itertools.pairwise([*numels, 0]):
        if larger >= _GAP * max(smaller, _SMALLEST_CHUNK):
            most_chunks = 64 if found else 16
            found.append(Grain(smaller, max(smaller, numels[0] // most_chunks, _SMALLEST_CHUNK)))
    return found


def chunk(step: Step, grain: Grain, evaluate: Evaluate) -> Step | None:
    """The step with its chains in loops, or None if it has none at this grain."""
    step = splittable(step, lambda layout: evaluate(layout.numel) > grain.wide)
    chunker = _Chunker(step, grain, evaluate)
    rewrites = [rewrite for chain in chunker.chains() if (rewrite := chunker.rewrite(chain))]
    while rewrites:
        graph = _dependencies(step, rewrites)
        with contextlib.suppress(nx.NetworkXUnfeasible):
            ranks = nx.get_node_attributes(graph, "rank")
            calls = list(nx.lexicographical_topological_sort(graph, ranks.__getitem__))
            notes = (*step.notes, _note(calls, evaluate))
            return without_dead_calls(replace(step, calls=tuple(calls), notes=notes))
        # A call outside a chain both needs it and feeds it.
        knotted = {
            c for part in nx.strongly_connected_components(graph) if len(part) > 1 for c in part
        }
        rewrites = [r for r in rewrites if knotted.isdisjoint(itertools.chain(*r.values()))]
    return None


Rewrite = dict[Call, list[Call]]
"""For each call of a chain, the calls that take its place."""


class _Chunker:
    def __init__(self, step: Step, grain: Grain, evaluate: Evaluate) -> None:
        self.step, self.grain, self.evaluate = step, grain, evaluate
        self.results = set(step.results)
        self.makers = {value: call for call in step.calls for value in call.makes}
        self.readers: dict[Value, list[Call]] = defaultdict(list)
        for call in step.calls:
            for value in call.reads:
                self.readers[value].append(call)
        wide = [v for v in _activations(step) if evaluate(v.layout.numel) > grain.wide]
        divisible = {call for value in wide for call in self._touching(value) if rule(call)}
        self.interior = {
            value
            for value in wide
            if value not in self.results and divisible.issuperset(self._touching(value))
        }
        self.wide = set(wide)
        for call in step.calls:  # a storage that is whole before a write is whole after it
            self.interior -= {new for old, new in call.writes if old not in self.interior}

    def _touching(self, value: Value) -> list[Call]:
        return [self.makers[value], *self.readers[value]]

    def chains(self) -> list[list[Call]]:
        joined: nx.utils.UnionFind[Call] = nx.utils.UnionFind()
        for value in self.interior:
            joined.union(*self._touching(value))
        chains: dict[Call, list[Call]] = defaultdict(list)
        for call in self.step.calls:
            lone = self.grain.lone_convolutions and call.func in _CONVOLUTIONS
            if call in joined.parents or (lone and self._wide_values([call])):
                chains[joined[call]].append(call)
        return list(chains.values())

    def rewrite(self, chain: list[Call]) -> Rewrite | None:
        """Split into the most rows that work: tokens if possible, else heads, else samples."""
        wide = self._wide_values(chain)
        chunks = -(-max(self.evaluate(value.layout.numel) for value in wide) // self.grain.chunk)
        if chunks < 2:
            return None
        for rows in self._row_counts(wide):
            count = _dividing(chunks, rows)
            with contextlib.suppress(NotRowWise):
                return self._one_pass(chain, rows, count) or self._two_passes(chain, rows, count)
        return None

    def _wide_values(self, calls: list[Call]) -> list[Value]:
        return [v for call in calls for v in (*call.reads, *call.makes) if v in self.wide]

    def _row_counts(self, values: list[Value]) -> list[Size]:
        counts: dict[int, Size] = {}
        for layout in (value.layout for value in dict.fromkeys(values)):
            strides = layout.at(self.evaluate).strides
            dims = sorted(range(len(strides)), key=lambda dim: -strides[dim])
            for depth in range(1, len(dims)):
                rows = math.prod(layout.shape[dim] for dim in dims[:depth])
                counts.setdefault(self.evaluate(rows), rows)
        return [counts[count] for count in sorted(counts, reverse=True) if count > 1]

    def _exported(self, calls: Sequence[Call]) -> set[Value]:
        inside = set(calls)
        return {
            value
            for call in calls
            for value in call.makes
            if value not in self.interior
            and (value in self.results or not inside.issuperset(self.readers[value]))
        }

    def _two_passes(self, chain: list[Call], rows: Size, chunks: int) -> Rewrite:
        forward = [call for call in chain if call.forward]
        backward = chain[len(forward) :]
        again = _made_inside(forward, backward, self.interior)
        rewrite: Rewrite = {call: [] for call in chain}
        for calls, replayed in ((forward, []), (backward, again)):
            if exported := self._exported(calls):
                loop, outputs = make_loop(
                    [*replayed, *calls], exported, rows, chunks, self.evaluate, replayed
                )
                rewrite[calls[-1]] = _finished(loop, outputs)
        return rewrite

    def _one_pass(self, chain: list[Call], rows: Size, chunks: int) -> Rewrite | None:
        forward = [call for call in chain if call.forward]
        backward = chain[len(forward) :]
        seed = self._seed(chain, backward) if forward and backward else None
        if seed is None:
            return None
        incoming, *prelude = seed
        (gradient,) = incoming.makes
        twins = {value: replace(value) for call in seed for value in call.makes}
        calls: list[Call] = []
        Builder(calls, forward[-1]).full(gradient.layout, 1, after=twins[gradient])
        calls += [replace(substituted(call, twins), forward=True) for call in prelude]
        body = [*forward, *(substituted(call, twins) for call in backward)]
        loop, outputs = make_loop(body, self._exported(chain), rows, chunks, self.evaluate)

        rewrite: Rewrite = {call: [] for call in chain}
        linear = _downstream([*prelude, *backward], gradient)
        for value in [value for value in outputs if value in linear]:
            build = Builder(rewrite[self.makers[value]], self.makers[value])
            unscaled = outputs.pop(value)
            same_type = unscaled.layout.dtype == value.layout.dtype
            result = value if same_type else unscaled.layout
            scaled = build.call(aten.mul.Tensor, result, Ref.whole(unscaled), Ref.whole(gradient))
            if not same_type:
                build.cast(scaled, value.layout.dtype, value)
        loop = replace(loop, forward=True, module=forward[0].module, source=forward[0].source)
        rewrite[forward[-1]] = [*calls, *_finished(loop, outputs)]
        return rewrite

    def _seed(self, chain: list[Call], backward: list[Call]) -> list[Call] | None:
        """The few calls from the loss's gradient to the chain, if they can run ahead of it."""
        inside = set(chain)
        pending = [v for call in backward for v in call.reads if self.makers.get(v) not in inside]
        seed: set[Call] = set()
        while pending:
            value = pending.pop()
            maker = self.makers.get(value)
            if maker in inside:
                return None
            if maker is not None and not maker.forward and maker not in seed:
                if len(seed) > _LONGEST_SEED or self.evaluate(value.layout.numel) > self.grain.wide:
                    return None
                seed.add(maker)
                pending += maker.reads
        calls = [call for call in self.step.calls if call in seed]
        scalar = [call for call in calls if has_effect(call)] == calls[:1] and calls[:1] != []
        if not scalar or calls[0].func is not INCOMING or calls[0].makes[0].layout.shape != ():
            return None
        # Unscaled gradients would underflow in the type for which loss scaling exists.
        if any(value.layout.dtype == torch.float16 for call in backward for value in call.makes):
            return None
        ahead = needed_for(
            self.step.calls,
            [
                v
                for call in (*calls, *backward)
                for v in call.reads
                if self.makers.get(v) not in inside
            ],
        )
        return calls if inside.isdisjoint(ahead) else None


def _dividing(chunks: int, rows: Size) -> int:
    """A few more chunks, if that makes them equal. They then share their kernels."""
    counts = range(chunks, 2 * chunks) if isinstance(rows, int) else ()
    return next((count for count in counts if rows % count == 0), chunks)


def _activations(step: Step, forward: bool = False) -> list[Value]:
    """The values that are not shaped like a weight, as its casts and its gradient are."""
    weights = {_unordered(value.layout) for value in step.parameters}
    made = (v for call in step.calls if call.forward or not forward for v in call.makes)
    return [v for v in made if not v.external and _unordered(v.layout) not in weights]


def _unordered(layout: Layout) -> tuple[str, ...]:
    return tuple(sorted(map(str, layout.shape)))


def _made_inside(forward: list[Call], backward: list[Call], interior: set[Value]) -> list[Call]:
    """The forward calls that make the interior values which the backward calls read."""
    missing = {value for call in backward for value in call.reads} & interior
    found = []
    for call in reversed(forward):
        if not missing.isdisjoint(call.makes):
            missing |= interior.intersection(call.reads)
            found.append(call)
    return found[::-1]


def _downstream(calls: Iterable[Call], source: Value) -> set[Value]:
    reached = {source}
    for call in calls:
        if not reached.isdisjoint(call.reads):
            reached.update(call.makes)
    return reached


def _finished(loop: Call, outputs: dict[Value, Value]) -> list[Call]:
    """The loop making the values that its outputs stand for, with casts where types differ."""
    alike = {new: old for old, new in outputs.items() if new.layout.dtype == old.layout.dtype}
    calls = [substituted(loop, alike)]
    for old, new in outputs.items():
        if new not in alike:
            Builder(calls, loop).cast(Ref.whole(new), old.layout.dtype, old)
    return calls


def _dependencies(step: Step, rewrites: list[Rewrite]) -> nx.DiGraph[Call]:
    """The new calls, ranked by their old places, and what must come before what."""
    replacements = {old: new for rewrite in rewrites for old, new in rewrite.items()}
    calls = [new for old in step.calls for new in replacements.get(old, [old])]
    graph: nx.DiGraph[Call] = nx.DiGraph()
    graph.add_nodes_from((call, {"rank": rank}) for rank, call in enumerate(calls))
    makers = {value: call for call in calls for value in call.makes}
    writers = {old: call for call in calls for old, _ in call.writes if old.external}
    for call in calls:
        graph.add_edges_from((makers[value], call) for value in call.reads if value in makers)
        graph.add_edges_from(
            (call, writers[v]) for v in call.reads if writers.get(v, call) is not call
        )
    graph.add_edges_from(itertools.pairwise(filter(has_effect, calls)))
    return graph


def _note(calls: list[Call], evaluate: Evaluate) -> str:
    loops = [call for call in calls if isinstance(call.func, Loop)]
    loops = [loop for loop in loops if loop.forward] or loops
    places = [f"`{_place(x)}` in {min(x.func.chunks, evaluate(x.func.rows))}" for x in loops]
    shown = ", ".join(places if len(places) <= 3 else [places[0], "...", *places[-2:]])
    return f"Run in chunks, which changes rounding (exact=True forbids it): {shown}."


def _place(loop: Call) -> str:
    """The innermost module around all of a loop's calls."""
    levels = zip(*(call.module.split(".") for call in loop.func.body.calls), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in shared) or loop.module or "the loss"
