"""One backward pass through a traced step, as the engine's calls of its nodes drive it.

Take a model that returns a loss and the hidden state behind it. Usually nothing looks at the hidden
state's gradient. Each output's node then gets only what the caller sends it, and one program runs
from all of those. If a hook does look, the program stops at the hidden state, hands its gradient to
autograd, and goes on with what comes back.

A program starts when a gradient is first asked for. If an output then gets a gradient that the
program did not expect, another program starts over.

A zero-bubble pipeline splits the pass in two. It asks for the input's gradient, and holds on to the
tokens that the delivery nodes got. Later it starts from those nodes, for the weights' gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoremat.capture.graphs.outputs import Seeds
from autoremat.compat import _autograd, _torch
from autoremat.errors import Untraceable
from autoremat.run.executors import AutogradExecutor, Executor, PlannedExecutor
from autoremat.run.higher_order import differentiate
from autoremat.run.reforward import Reforward

if TYPE_CHECKING:
    from autoremat.run.passes import TracedPass


@dataclass
class Receipt:
    """The gradients that a delivery node returned, in case a pipeline runs that node again.

    It is stored on the token that the node got, and so lives only while the pipeline holds that.
    """

    backward: Backward
    gradients: Sequence[Tensor | None]


class Backward:
    """The state of one backward pass: the gradients given so far, and what computes the rest."""

    def __init__(self, state: TracedPass) -> None:
        self._state, self._outputs = state, state.graph.outputs
        self.retained = _autograd.retains_graph()
        self.arrived: set[int] = set()
        """The outputs whose nodes have run."""
        self._given: dict[int, Tensor] = {}
        self._reached: set[int] = set()
        """The outputs upstream of those that were given a gradient."""
        self._handed: set[int] = set()
        """The outputs whose gradients include the part from inside the step."""
        self._executor: Executor | None = None
        self._delivered: set[tuple[int, ...]] = set()

    @property
    def kept(self) -> dict[str, Any]:
        return self._executor.kept if self._executor else {}

    def arrive(self, position: int, gradient: Tensor | None) -> None:
        """Take the caller's gradient for an output."""
        self.arrived.add(position)
        if gradient is not None:
            self._given[position] = gradient
            if position not in self._reached:
                self._reached |= self._outputs.upstream[position]
        if self._executor and not self._executor.takes(position, gradient):
            self._executor = None

    def toward(self, position: int, seen: bool) -> Sequence[Tensor]:
        """The gradients that the step itself sends to an output that others are computed from.

        They are made only if they can be `seen`, by a hook or `torch.autograd.grad`.
        """
        if not (self._executor and self._executor.stops_at(position)):
            if not seen or position not in self._reached:
                return ()
            self._executor = None
            self._executor = self._start(self._reached - self.arrived)
        if parts := self._executor.toward(position):
            self._handed.add(position)
        return parts

    def deliver(self, indices: tuple[int, ...], token: Tensor) -> Sequence[Tensor | None]:
        """The gradients of these inputs, for the node that was called with `token`."""
        receipts = self._state.receipts
        if not self.arrived:
            if receipt := receipts.get(indices):
                earlier = receipt.backward
                self._executor, self._delivered = earlier._executor, earlier._delivered
                return receipt.gradients
            if self._executor is None or indices in self._delivered:
                raise RuntimeError(_FROM_INSIDE)
        gradients = self._gradients(indices)
        self._delivered.add(indices)
        if self.retained:
            receipts[indices] = token.receipt = Receipt(self, gradients)  # type: ignore[attr-defined]
        if len(self._delivered) == len(self._state.prepared.runnable.deliveries):
            self._state.delivered(self)
        return gradients

    def _gradients(self, indices: Sequence[int]) -> Sequence[Tensor | None]:
        if self._executor is None:
            if not self._given:
                return [None] * len(indices)
            self._executor = self._start(set())
        if self._given and not self._awaits_outputs():
            self._given = {}
        return self._executor.gradients(indices)

    def _start(self, stops: set[int]) -> Executor:
        state, given = self._state, self._given
        seeds = Seeds(frozenset(given.keys() - self._handed), frozenset(stops | self._handed))
        if any(map(_torch.is_batched, given.values())):
            state.take_ahead(None)
            return AutogradExecutor(state, seeds, given)
        if torch.is_grad_enabled():
            return differentiate(state, seeds, given)
        state.take_ahead(None)
        try:
            return PlannedExecutor(state, seeds, given)
        except Untraceable as refusal:
            state.graph.refusal = str(refusal)
        return AutogradExecutor(state, seeds, given, self._recording_forward)

    def _recording_forward(self, again: Reforward) -> Sequence[Tensor | None]:
        state = self._state
        record = functools.partial(state.terms.recorded, again.forward, state.outside_bytes())
        return again.backward(_autograd.in_full_backward(record))

    def _awaits_outputs(self) -> bool:
        nodes = (ref() for at, ref in self._state.nodes.items() if at not in self.arrived)
        return any(node is not None and _autograd.will_run(node) for node in nodes)


_FROM_INSIDE = (
    "This backward pass starts from a node inside a step that autoremat has planned. Start it from "
    "the model's outputs, or with the gradients that the node got in a pass with retain_graph=True."
)
