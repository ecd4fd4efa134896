"""Finds the chains in which wide tensors live and die, and runs them in chunks of rows.

A value is *interior* if it is wide, and its maker and all its readers can be split. Calls joined by
interior values form a chain: an output head with its loss, an MLP, attention written out by hand.
A chain's forward calls become one loop and its backward calls another, which first makes the
interior values again. No interior value ever exists whole. A chain that needs one of its own sums
midway, as message passing does, gets more loops than two: see `stages`.

If the chain ends in the step's scalar loss, one loop does both. It takes the loss's gradient to be
one, and the backward pass scales what it found, so the chain is computed only once. That needs a
proof that the chain's backward calls are linear in that gradient.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import ChainMap, Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import networkx as nx
import torch

from autoremat.ir.build import Builder
from autoremat.ir.calls import Call, Evaluate, Ref, Size, Value
from autoremat.ir.step import INCOMING, Loop, Step, needed_for, substituted
from autoremat.passes.accumulate import accumulate_in_place
from autoremat.passes.grains import Grain, activations
from autoremat.passes.linearity import proportional
from autoremat.passes.loop import Split, make_loop
from autoremat.passes.rows import NotRowWise, RowFinder, needed_whole
from autoremat.passes.splittable import splittable
from autoremat.passes.stages import carried, divided, made_again
from autoremat.passes.tidy import has_effect, without_dead_calls

aten = torch.ops.aten

_NOTE = "Run in chunks, which changes rounding (exact=True forbids it)"
_LONGEST_SEED = 64  # calls

Chain = tuple[Call, ...]
Rewrite = dict[Call, list[Call]]
"""For each call of a chain, the calls that take its place."""


def chunk(step: Step, grain: Grain, evaluate: Evaluate) -> Step | None:
    """The step with its chains in loops, or None if it has none at this grain."""
    step = splittable(step, lambda layout: evaluate(layout.numel) > grain.wide)
    knots: Counter[Chain] = Counter()
    while rewrites := _Chunker(step, grain, evaluate).rewrites(knots):
        graph = _dependencies(step, list(rewrites.values()))
        with contextlib.suppress(nx.NetworkXUnfeasible):
            ranks = nx.get_node_attributes(graph, "rank")
            calls = list(nx.lexicographical_topological_sort(graph, ranks.__getitem__))
            return _with_loops(step, calls, evaluate)
        # Loops need each other's results.
        parts = (part for part in nx.strongly_connected_components(graph) if len(part) > 1)
        knotted = set().union(*parts)
        culprits = [
            chain
            for chain, rewrite in rewrites.items()
            if not knotted.isdisjoint(itertools.chain(*rewrite.values()))
        ]
        knots.update(culprits or list(rewrites))
    return None


def in_fewer_chunks(step: Step, evaluate: Evaluate) -> Step | None:
    """The step with half as many trips in each loop, or None if no loop has over two."""

    def halved(call: Call) -> Call:
        if not isinstance(loop := call.func, Loop) or not loop.resizable:
            return call
        trips = min(loop.chunks, evaluate(loop.rows))
        return replace(call, func=replace(loop, chunks=-(-trips // 2))) if trips > 2 else call

    calls = list(map(halved, step.calls))
    if calls == list(step.calls):
        return None
    notes = tuple(_note(calls, evaluate) if x.startswith(_NOTE) else x for x in step.notes)
    return replace(step, calls=tuple(calls), notes=notes)


def _with_loops(step: Step, calls: list[Call], evaluate: Evaluate) -> Step:
    bodies = (call.func.body for call in calls if isinstance(call.func, Loop))
    assumed = dict.fromkeys(each for body in (step, *bodies) for each in body.assumptions)
    notes = (*step.notes, _note(calls, evaluate))
    chunked = replace(step, calls=tuple(calls), notes=notes, assumptions=tuple(assumed))
    users_casts = _made_by([call for call in step.calls if call.func is aten._to_copy.default])
    return accumulate_in_place(without_dead_calls(chunked), users_casts)


class _Chunker:
    def __init__(self, step: Step, grain: Grain, evaluate: Evaluate) -> None:
        self.step, self.grain, self.evaluate = step, grain, evaluate
        self.results = set(step.results)
        self.positions = {call: position for position, call in enumerate(step.calls)}
        self.makers = _makers(step.calls)
        self.readers: dict[Value, list[Call]] = defaultdict(list)
        for call in step.calls:
            for value in call.reads:
                self.readers[value].append(call)
        self.wide = {v for v in activations(step) if evaluate(v.layout.numel) > grain.wide}
        touching = {call for value in self.wide for call in self._touching(value)}
        whole = (needed_whole(call, evaluate) for call in touching)
        self.interior = self.wide.difference(self.results, grain.whole, *whole)
        for call in step.calls:  # a storage that is whole before a write is whole after it
            self.interior -= {new for old, new in call.writes if old not in self.interior}
        self.claimed: set[Call] = set()
        """The calls that belong to some chain."""

    def _touching(self, value: Value) -> list[Call]:
        return [self.makers[value], *self.readers[value]]

    def _chains(self, calls: Sequence[Call]) -> list[Chain]:
        """The chains among `calls`. Their calls become `claimed`."""
        joined: nx.utils.UnionFind[Call] = nx.utils.UnionFind()
        for value in self.interior & _made_by(calls):
            joined.union(*self._touching(value))
        chains: dict[Call, list[Call]] = defaultdict(list)
        for call in calls:
            if call in joined.parents:
                chains[joined[call]].append(call)
        self.claimed.update(*chains.values())
        return list(map(tuple, chains.values()))

    def rewrites(self, knots: Counter[Chain]) -> dict[Chain, Rewrite]:
        """The loops for each chain.

        `knots` counts how often a chain's loops were part of a cycle of dependencies. After one
        such time it is not run in one pass, and after two it is left as it is.
        """
        pending, found = deque(self._chains(self.step.calls)), {}
        while pending:
            if knots[chain := pending.popleft()] >= 2:
                continue
            rewrite = self._in_few_loops(chain, not knots[chain])
            for split, stages in () if rewrite else self._stagings(chain):
                if whole := carried(stages, self.interior, self.evaluate):
                    self.interior -= whole
                    self.claimed.difference_update(chain)
                    pending += self._chains(chain)
                    break
                with contextlib.suppress(NotRowWise):
                    rewrite = self._in_stages(stages, split)
                    break
            if rewrite:
                found[chain] = rewrite
                self.claimed.update(rewrite)
        return found

    def _in_few_loops(self, chain: Chain, in_one_pass: bool) -> Rewrite | None:
        """The chain as one loop, or else as one for each pass. None if neither is possible."""
        passes = [list(calls) for _, calls in itertools.groupby(chain, lambda call: call.forward)]
        for split in self._splits(chain):
            if in_one_pass:
                with contextlib.suppress(NotRowWise):
                    return self._one_pass(chain, split)
            with contextlib.suppress(NotRowWise):
                return self._in_stages(passes, split)
        return None

    def _stagings(self, chain: Chain) -> Iterator[tuple[Split, list[list[Call]]]]:
        """The splits that need more than a loop for each pass, each with its stages."""
        for split in self._splits(chain):
            finder = RowFinder(split.rows, self.evaluate)
            try:
                stages = divided(
                    self._span(chain), set(chain), self.interior, finder, self._is_free
                )
            except NotRowWise:
                continue
            if len(stages) > len({call.forward for call in chain}):
                yield split, stages

    def _span(self, calls: Sequence[Call]) -> Sequence[Call]:
        return self.step.calls[self.positions[calls[0]] : self.positions[calls[-1]] + 1]

    def _is_free(self, call: Call) -> bool:
        """Whether a loop may take in this call from outside its chain."""
        return call not in self.claimed and not has_effect(call)

    def _splits(self, chain: Chain) -> Iterator[Split]:
        """Ways to split a chain, with the most rows first: by token, by head, and by sample."""
        wide, grain = self._wide_values(chain), self.grain
        chunks = -(-max(self.evaluate(value.layout.numel) for value in wide) // grain.chunk)
        chunks = min(chunks, grain.most_chunks or chunks)
        for rows in self._row_counts(wide) if chunks > 1 else ():
            yield Split(rows, _dividing(chunks, rows), max(grain.wide, grain.chunk))

    def _closed(self, calls: Sequence[Call]) -> list[Call]:
        """The calls, with the calls on narrow values that lie on a path between two of them."""
        span, inside = self._span(calls), set(calls)
        feeding = set(needed_for(span, (value for call in calls for value in call.reads)))
        reached: set[Value] = set()
        closed = []
        for call in span:
            if call in inside or (call in feeding and not reached.isdisjoint(call.reads)):
                if call not in inside and not self._is_free(call):
                    raise NotRowWise
                reached.update(call.makes)
                closed.append(call)
        return closed

    def _wide_values(self, calls: Sequence[Call]) -> list[Value]:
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

    def _in_stages(self, stages: list[list[Call]], split: Split) -> Rewrite:
        stages = list(map(self._closed, stages))
        earlier = [call for stage in stages for call in stage]
        rewrite: Rewrite = {call: [] for call in earlier}
        awaited: set[Value] = set()  # what later loops read, as they make interior values again
        for stage in reversed(stages):
            del earlier[-len(stage) :]
            if exported := self._exported(stage) | (awaited & _made_by(stage)):
                own, last = needed_for(stage, exported), stage[-1]
                again = made_again(earlier, own, self.interior)
                awaited |= {value for call in again for value in call.reads} - _made_by(again)
                body = [*again, *own]
                rewrite[last] = _finished(
                    *make_loop(body, exported, split, self.evaluate, self.makers, last, again)
                )
        return rewrite

    def _one_pass(self, chain: Chain, split: Split) -> Rewrite:
        if not chain[0].forward or chain[-1].forward:
            raise NotRowWise
        incoming, *seed = self._seed(chain)
        (gradient,), members = incoming.makes, self._closed(chain)
        rewrite: Rewrite = {call: [] for call in members}
        prelude = [call for call in seed if call not in rewrite]
        scaling = proportional(self._in_order({*members, *prelude}), gradient, self.makers)
        if scaling is None:
            raise NotRowWise
        twins = {value: replace(value) for value in _made_by([incoming, *prelude])}
        calls: list[Call] = []
        Builder(calls, chain[0]).full(gradient.layout, 1, after=twins[gradient])
        calls += [replace(substituted(call, twins), forward=True) for call in prelude]
        body = [substituted(call, twins) for call in members]
        exported, makers = self._exported(members), ChainMap(_makers(calls), self.makers)
        loop, outputs = make_loop(body, exported, split, self.evaluate, makers, chain[0])

        for value in [value for value in outputs if value in scaling]:
            maker = self.makers[value]
            _scale(Builder(rewrite[maker], maker), outputs.pop(value), gradient, value)
        last = next(call for call in reversed(members) if call.forward)
        rewrite[last] = [*calls, *_finished(loop, outputs)]
        for call in calls:  # so that a later loop exports what they read
            for value in call.reads:
                self.readers[value].append(call)
        return rewrite

    def _seed(self, chain: Chain) -> list[Call]:
        """The few backward calls from the gradient of a scalar loss to the chain."""
        inside = set(chain)
        pending = [value for call in chain if not call.forward for value in call.reads]
        seed: set[Call] = set()
        while pending:
            maker = self.makers.get(value := pending.pop())
            if maker is None or maker.forward or maker in inside or maker in seed:
                continue
            too_wide = self.evaluate(value.layout.numel) > self.grain.wide
            if too_wide or len(seed) > _LONGEST_SEED or maker in self.claimed:
                raise NotRowWise
            seed.add(maker)
            pending += maker.reads
        effects = list(filter(has_effect, seed))
        if len(effects) != 1 or effects[0].func is not INCOMING or effects[0].makes[0].layout.shape:
            raise NotRowWise
        return effects + self._in_order(seed - {effects[0]})

    def _in_order(self, calls: set[Call]) -> list[Call]:
        return sorted(calls, key=self.positions.__getitem__)


def _scale(build: Builder, unscaled: Value, gradient: Value, result: Value) -> None:
    factor, layout = Ref.whole(gradient), unscaled.layout
    if not layout.shape and factor.layout.dtype != layout.dtype:  # two scalars would promote
        factor = build.cast(factor, layout.dtype)
    if layout.dtype == result.layout.dtype:
        build.call(aten.mul.Tensor, result, Ref.whole(unscaled), factor)
    else:
        scaled = build.call(aten.mul.Tensor, layout, Ref.whole(unscaled), factor)
        build.cast(scaled, result.layout.dtype, result)


def _dividing(chunks: int, rows: Size) -> int:
    """A few more chunks, if that makes them equal. They then share their kernels."""
    counts = range(chunks, 2 * chunks) if isinstance(rows, int) else ()
    return next((count for count in counts if rows % count == 0), chunks)


def _made_by(calls: Sequence[Call]) -> set[Value]:
    return {value for call in calls for value in call.makes}


def _makers(calls: Sequence[Call]) -> dict[Value, Call]:
    return {value: call for call in calls for value in call.makes}


def _finished(calls: list[Call], outputs: dict[Value, Value]) -> list[Call]:
    """The loop making the values that its outputs stand for, with casts where types differ."""
    *before, loop = calls
    alike = {new: old for old, new in outputs.items() if new.layout.dtype == old.layout.dtype}
    calls = [*before, substituted(loop, alike)]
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
    makers = _makers(calls)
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
    return f"{_NOTE}: {shown}."


def _place(loop: Call) -> str:
    """The innermost module around all of a loop's calls."""
    levels = zip(*(call.module.split(".") for call in loop.func.body.calls), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return ".".join(names[0] for names in shared) or loop.module or "the loss"
