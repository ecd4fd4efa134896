"""Runs a backward pass with `create_graph=True` as the forward pass of one more planned step.

That step computes the gradients from the first one's inputs and the incoming gradients. It is
traced, chunked and solved like any other, so its own backward pass may create a graph in turn.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoremat.capture.graphs.derivatives import Derivative
from autoremat.capture.graphs.outputs import Seeds
from autoremat.compat import _autograd
from autoremat.errors import Untraceable

if TYPE_CHECKING:
    from autoremat.run.passes import TracedPass


class Family:
    """A model call's pass and those derived from it, which share one budget.

    Only the newest keeps more than its inputs. Autograd reaches it first, so the others leave room
    for the gradients that it will have made.
    """

    def __init__(self, first: TracedPass) -> None:
        self._passes = weakref.WeakSet([first])
        self._given_bytes = 0
        self._gradient_bytes = 0

    def make_room(self, given: Sequence[Tensor]) -> int:
        """Sheds all that can be recomputed. Returns the bytes that are still held."""
        self._given_bytes += (given_bytes := sum(gradient.nbytes for gradient in given))
        for state in self._passes:
            state.shed()
            state.leave_free(given_bytes)
        return self._given_bytes + sum(state.least_bytes() for state in self._passes)

    def add(self, newest: TracedPass, gradient_bytes: int) -> None:
        more_bytes = max(0, gradient_bytes - self._gradient_bytes)
        self._gradient_bytes += more_bytes
        *_, previous = earlier = sorted(self._passes, key=lambda state: state.order)
        for state in earlier:
            is_covered = state is not previous  # it has room for the earlier gradients already
            gradients = more_bytes if is_covered else self._gradient_bytes
            state.leave_free(newest.least_bytes() + gradients)
        newest.family, newest.order = self, previous.order + 1
        self._passes.add(newest)


class DerivedExecutor:
    """Finds differentiable gradients, all at once. Raises `Untraceable` before it runs anything."""

    def __init__(self, state: TracedPass, seeds: Seeds, given: Mapping[int, Tensor]) -> None:
        self.kept: dict[str, Any] = {}
        saved, trainers = state.inputs, state.graph.outputs.trainers
        if (
            seeds.stops
            or saved.swapped()
            or any(output() is not None for output in state.results.values())
        ):
            raise Untraceable("its gradients may lead back to an output inside the step")
        wanted = tuple(i for i in trainers if _autograd.needs_gradient(saved.live[i]))
        roots = tuple(sorted(seeds.roots))
        incoming = [given[at].clone(memory_format=torch.contiguous_format) for at in roots]
        derivative = Derivative(roots, tuple(x.requires_grad for x in incoming), wanted)
        graph = state.graph.derived(derivative, [*saved.live, *incoming])
        held_bytes = state.family.make_room(incoming)
        state.graph.has_rerun = True
        inputs = [*_first_inputs(state), *incoming]
        graph.widen_share(inputs)
        with state.terms.restored(held_bytes):
            gradients, newest = graph.start(inputs, state.draws.copy())
        if graph.outputs.order:
            state.family.add(newest, sum(inputs[i].nbytes for i in graph.outputs.trainers))
        self._found = dict(zip(wanted, gradients, strict=True))

    def takes(self, position: int, gradient: Tensor | None) -> bool:
        return gradient is None

    def stops_at(self, position: int) -> bool:
        return False

    def toward(self, position: int) -> Sequence[Tensor]:
        return ()

    def gradients(self, indices: Sequence[int]) -> Sequence[Tensor | None]:
        return [self._found.pop(index, None) for index in indices]


def _first_inputs(state: TracedPass) -> list[Any]:
    """The values that the forward pass saw, with the history of the caller's tensors."""
    saved, reads = state.inputs, state.prepared.runnable.program.forward.reads
    saved.require_same_contents(reads)
    inputs = saved.for_rerun(reads)
    for index in state.graph.outputs.trainers:
        connected = saved.live[index]
        if not connected.is_set_to(inputs[index]):
            connected = connected.view_as(connected)
            connected.data = inputs[index]
        inputs[index] = connected
    return inputs
