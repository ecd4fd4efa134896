"""Runs a traced step's original graph again, under ordinary autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from autoremat.capture.graphs.ties import divert, tied
from autoremat.compat import _torch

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
    """It starts from aliases of the inputs, so that no hook fires and no input leads to another.

    Its outputs are twins of those that the caller has.
    """

    def __init__(
        self,
        state: TracedPass,
        positions: Collection[int],
        ties: Mapping[int, TiedOutput],
        recorded: bool,
    ) -> None:
        graph, saved = state.graph, state.inputs
        reads = state.prepared.runnable.program.forward.reads
        saved.require_same_contents(reads)
        inputs, swapped = saved.for_rerun(reads), saved.swapped()
        self._aliases: dict[int, Tensor] = {}

        def forward() -> dict[int, Tensor]:
            with state.draws.repeated():
                outputs = _Rerun(graph.module).run(*inputs)
            return {position: outputs[position] for position in positions}

        with graph.ambient.restored(), _torch.no_vmap():
            for index in swapped:
                inputs[index] = inputs[index].detach()
            for index in graph.outputs.trainers:
                alias = saved.live[index].view_as(saved.live[index])
                alias.data, inputs[index] = inputs[index], alias
            for position, (original, index) in ties.items():
                inputs[index] = self._aliases[position] = tied(inputs[index], original)
            run = state.terms.recorded
            self.outputs = run(forward, state.outside_bytes()) if recorded else forward()
        for index in swapped:
            inputs[index].data = saved.present(index)
        self.inputs = {index: inputs[index] for index in graph.outputs.trainers}

    def divert(self) -> None:
        """From now on, the gradients of the tied twins go to the caller's outputs."""
        for position, alias in self._aliases.items():
            divert(self.outputs[position], alias)


class _Rerun(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The model's own checkpoints are left out, as they would draw random numbers anew."""
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return _Rerun(args[0]).run(*args[1:])
        return target(*args, **kwargs)
