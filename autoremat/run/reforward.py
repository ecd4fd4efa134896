"""Runs a traced step's original graph again, under ordinary autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from autoremat.capture.graphs.derivatives import Replacement
from autoremat.capture.graphs.outputs import Seeds
from autoremat.capture.graphs.ties import divert, tied
from autoremat.capture.tape.roots import dependencies
from autoremat.compat import _autograd, _torch

if TYPE_CHECKING:
    from autoremat.run.passes import TracedPass


class TiedOutput(NamedTuple):
    original: Tensor
    """Has the place of the caller's output in the autograd graph, and none of its data."""
    source: int
    """The index of an input that the output is computed from."""


def tied_outputs(state: TracedPass) -> dict[int, TiedOutput]:
    """By position, the outputs whose higher-order gradients the caller could look at.

    The source is replaced by an alias, which would miss an assignment to its `.data`. So it is one
    that autograd does not save, if there is any.
    """
    found, saved = {}, state.prepared.runnable.saved_inputs
    for position, reference in state.nodes.items():
        if (node := reference()) is not None:
            sources = sorted(state.graph.outputs.trained_by([position]))
            with contextlib.suppress(RuntimeError):  # a backward pass has freed the node
                source = min(sources, key=saved.__contains__)
                found[position] = TiedOutput(node.saved_tensors[0], source)
    return found


class Reforward:
    """One run of the graph and of a backward pass through it.

    It starts from aliases of the inputs, so that no hook fires and no input leads to another.
    """

    def __init__(
        self,
        state: TracedPass,
        seeds: Seeds,
        given: Mapping[int, Tensor],
        ties: Mapping[int, TiedOutput],
    ) -> None:
        self._state, self._seeds, self.given = state, seeds, given
        saved, trainers = state.inputs, state.graph.outputs.trainers
        reads = state.prepared.runnable.program.forward.reads
        saved.require_same_contents(reads)
        self.inputs = inputs = saved.for_rerun(reads)
        self._swapped, self._aliases = saved.swapped(), dict[int, Tensor]()
        with torch.enable_grad(), _torch.no_vmap():
            for index in self._swapped:
                inputs[index] = inputs[index].detach()
            for index in trainers:
                alias = saved.live[index].view_as(saved.live[index])
                alias.data, inputs[index] = inputs[index], alias
            for position, (original, index) in ties.items():
                inputs[index] = self._aliases[position] = tied(inputs[index], original)
        self._creates_graph = torch.is_grad_enabled()
        self.wanted = wanted_inputs(state) if self._creates_graph else tuple(trainers)
        self.stops = tuple(sorted(seeds.stops.difference(given)))
        self.reached: set[int] = set()
        """The positions of the outputs that the gradients' own graph leads to."""

    def forward(self) -> dict[int, Tensor]:
        """Twins of the differentiable outputs that the caller has, by position."""
        state, graph = self._state, self._state.graph
        with graph.ambient.restored(), _torch.no_vmap(), state.draws.repeated():
            outputs = _Rerun(graph.module).run(*self.inputs)
        seeded = self._seeds.roots | self._seeds.stops
        return {at: outputs[at] for at in (graph.outputs.order if self._creates_graph else seeded)}

    def backward(self, twins: Mapping[int, Tensor]) -> list[Tensor | None]:
        """The gradients of the `wanted` inputs, and then those of the `stops`."""
        seeds, given, inputs = self._seeds, self.given, self.inputs
        for index in self._swapped:
            inputs[index].data = self._state.inputs.present(index)
        for position in seeds.stops.intersection(given):
            twins[position].register_hook(Replacement(given[position]))
        found = torch.autograd.grad(
            [twins[position] for position in seeds.roots],
            [*(inputs[index] for index in self.wanted), *(twins[at] for at in self.stops)],
            [given[position] for position in seeds.roots],
            create_graph=self._creates_graph,
            allow_unused=True,
        )
        for position, alias in self._aliases.items():
            divert(twins[position], alias)
        starts = (x.grad_fn for x in found if x is not None and x.grad_fn is not None)
        nodes = dependencies(starts, lambda _: True)
        self.reached = {position for position, twin in twins.items() if twin.grad_fn in nodes}
        return list(found)

    def run(self) -> list[Tensor | None]:
        return self.backward(self.forward())


def wanted_inputs(state: TracedPass) -> tuple[int, ...]:
    """The indices of the inputs whose gradients the running backward pass has a use for."""
    live = state.inputs.live
    return tuple(i for i in state.graph.outputs.trainers if _autograd.needs_gradient(live[i]))


class _Rerun(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The model's own checkpoints are left out, as they would draw random numbers anew."""
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return _Rerun(args[0]).run(*args[1:])
        return target(*args, **kwargs)
