"""Runs a traced step whose logits are deferred. A loss of the model's own stays in the step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autoremat.compat import _torch
from autoremat.cost.reserve import NO_RESERVE, Reserve, reserving
from autoremat.plan.plan import Plan
from autoremat.planning.options import Options
from autoremat.run.deferred import _subclass
from autoremat.run.deferred.deferral import Deferral
from autoremat.run.deferred.heads import Head, reserve_for
from autoremat.run.deferred.memory import NotDeferrable, describing, is_hollow, term_of
from autoremat.run.deferred.node import attached
from autoremat.run.deferred.outcome import fake_mode
from autoremat.run.deferred.room import Room
from autoremat.run.deferred.split import OUT_OF_PLACE, HeadSplit, example, function_of, split
from autoremat.run.deferred.tensor import defer_head
from autoremat.run.graph import TracedGraph
from autoremat.run.session import Session


class FitsAnyway(Exception):
    """Raised in place of running a `no_grad` call whose original code fits the budget."""

    def __init__(self, peak_bytes: int) -> None:
        self.peak_bytes = peak_bytes


class DeferringGraph:
    """Runs one Dynamo graph with its logits deferred, or as it is if the budget is loose."""

    def __init__(
        self,
        deferral: Deferral,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        _session: Session,
        options: Options,
    ) -> None:
        self._deferral, self._module, self._options = deferral, module, options
        self._split = None if options.exact else _describable(split(module, inputs), deferral)
        self._plain: TracedGraph | None = None
        self._deferring: TracedGraph | None = None
        self._symbols = _symbol_positions(module)
        self._heads: dict[tuple[int, ...], list[Head]] = {}
        self._peaks: dict[tuple[int, ...], int] = {}
        self._totals: dict[tuple[int, ...], int] = {}
        self._graph([_subclass.traced_size(x) for x in inputs])

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if (graph := self._needed_graph(inputs)) is self._plain:
            return graph.run(inputs)
        assert self._split is not None
        room = Room(self._deferral, self._heads_at(inputs))
        with reserving(reserve := self._reserve(room.heads)):
            kept, step = graph.start(inputs)
        room.begin(step.prepared.plan, reserve, step, kept)
        return _results(self._split, inputs, kept, room)

    def plan(self, inputs: Sequence[Any]) -> Plan:
        if (graph := self._needed_graph(inputs)) is self._plain:
            return graph.plan(inputs)
        with reserving(self._reserve(self._heads_at(inputs))):
            return graph.plan(inputs)

    def _needed_graph(self, inputs: Sequence[Any]) -> TracedGraph:
        """The graph to run, or `FitsAnyway` for a `no_grad` call that needs none.

        The original code frees a local variable only when its function returns, so it is sure to
        fit only if it would with nothing freed.
        """
        graph = self._graph(inputs)
        if graph is self._plain and not torch.is_grad_enabled() and self._is_loose(inputs):
            sizes = self._sizes(inputs)
            if sizes not in self._totals:
                given = dict(zip(self._symbols, sizes, strict=True))
                self._totals[sizes] = self._peaks[sizes] + _total_bytes(self._module, given)
            if self._totals[sizes] <= self._deferral.limit_bytes():
                raise FitsAnyway(self._totals[sizes])
        return graph

    def _graph(self, inputs: Sequence[Any]) -> TracedGraph:
        if self._deferring is None and (self._split is None or self._is_loose(inputs)):
            return self._plain_graph(inputs)
        if self._deferring is None:
            assert self._split is not None
            self._deferring = self._built(self._split.body, inputs, self._split.expected)
        return self._deferring

    def _is_loose(self, inputs: Sequence[Any]) -> bool:
        """Whether the original code fits, with room for the caller's work on its logits."""
        heads = self._heads_at(inputs)
        limit_bytes = self._deferral.limit_bytes()
        work_bytes = self._deferral.spare_logits * sum(head.float_bytes for head in heads)
        if work_bytes + sum(head.logits_bytes for head in heads) >= limit_bytes:
            return False
        if (sizes := self._sizes(inputs)) not in self._peaks:
            self._peaks[sizes] = self._plain_graph(inputs).baseline_peak_bytes(inputs) + work_bytes
        return self._peaks[sizes] <= limit_bytes

    def _plain_graph(self, inputs: Sequence[Any]) -> TracedGraph:
        self._plain = self._plain or self._built(self._module, inputs)
        return self._plain

    def _built(
        self, module: fx.GraphModule, inputs: Any, expected: Sequence[int] = ()
    ) -> TracedGraph:
        with (session := self._deferral.session).planning():
            return TracedGraph(module, inputs, session, self._options, expected)

    def _reserve(self, heads: list[Head]) -> Reserve:
        assert self._split is not None
        budget_bytes = self._deferral.session.planner.budget_bytes
        callers_loss = torch.is_grad_enabled() and not self._split.losses
        least = reserve_for(heads, budget_bytes) if callers_loss else NO_RESERVE
        return self._deferral.reserve(heads, least)

    def _sizes(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple(inputs[index] for index in self._symbols.values())

    def _heads_at(self, inputs: Sequence[Any]) -> list[Head]:
        if self._split is not None and (sizes := self._sizes(inputs)) not in self._heads:
            given = dict(zip(self._symbols, sizes, strict=True))
            self._heads[sizes] = [_head(node, given) for node in self._split.heads]
        return self._heads.get(self._sizes(inputs), [])


def _symbol_positions(module: fx.GraphModule) -> dict[Any, int]:
    examples = map(example, module.graph.find_nodes(op="placeholder"))
    return {x.node.expr: i for i, x in enumerate(examples) if isinstance(x, torch.SymInt)}


def _total_bytes(module: fx.GraphModule, sizes: dict[Any, int]) -> int:
    """The total size of the storages that the graph's nodes make, as if none were freed."""

    def storages(nodes: Iterable[fx.Node]) -> set[torch.UntypedStorage]:
        values = _torch.tree_leaves(list(map(example, nodes)))
        return {x.untyped_storage() for x in values if isinstance(x, Tensor)}

    made = storages(module.graph.nodes) - storages(module.graph.find_nodes(op="placeholder"))
    return sum(_subclass.size_at(storage.nbytes(), sizes) for storage in made)


def _head(node: fx.Node, sizes: dict[Any, int]) -> Head:
    hidden, weight, product = map(example, (*node.args[:2], node))
    return Head.of([_subclass.size_at(n, sizes) for n in hidden.shape], weight, product)


def _results(split: HeadSplit, inputs: Sequence[Any], kept: Sequence[Any], room: Room) -> list[Any]:
    """The original graph's results, from those of its `body`, with deferred tensors for logits.

    Each loss also gets an autograd path through the logits, for a caller who wants their gradient.
    """
    computed = dict(zip(split.kept, kept, strict=True))
    values = {node: inputs[index] for node, index in split.placeholders.items()} | computed
    with describing():
        for node, modes in split.tail.items():
            with contextlib.ExitStack() as blocks:
                blocks.enter_context(torch.set_grad_enabled(modes.grad))
                for arguments in modes.autocasts:
                    blocks.enter_context(torch.autocast(*arguments))
                values[node] = _described(node, values, room if node in split.heads else None)
    for node in split.losses:
        loss = computed[node]
        computed[node] = attached(term_of(values[node]), loss.detach, computed=loss)
    return [computed.get(node, values.get(node)) for node in split.results]


def _described(node: fx.Node, values: dict[fx.Node, Any], room: Room | None) -> Any:
    args, kwargs = fx.map_arg((node.args, dict(node.kwargs)), values.__getitem__)
    if room is not None and not is_hollow(args[0]):
        result = defer_head(function_of(node), args, dict(kwargs), room)
        if result is None:
            raise NotDeferrable
        return result
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return OUT_OF_PLACE.get(node.target, node.target)(*args, **kwargs)


def _describable(split: HeadSplit | None, deferral: Deferral) -> HeadSplit | None:
    """The split, if a trial on fake tensors shows that all of its tail can be deferred."""
    if split is None:
        return None

    def stand_in(node: fx.Node) -> Any:
        if not isinstance(x := example(node), Tensor):
            return _subclass.traced_size(x)
        shape, strides = (list(map(_subclass.traced_size, n)) for n in (x.shape, x.stride()))
        empty = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)
        return empty.requires_grad_(x.requires_grad)

    try:
        with _subclass.no_modes(), fake_mode():
            inputs: Any = {index: stand_in(node) for node, index in split.placeholders.items()}
            room = Room(deferral, [_head(node, {}) for node in split.heads])
            results = _results(split, inputs, list(map(stand_in, split.kept)), room)
    except Exception:  # `NotDeferrable`, or an operator that only a graph can run
        return None
    pairs = zip(split.results, results, strict=True)
    return split if all(is_hollow(x) or node in split.kept for node, x in pairs) else None
