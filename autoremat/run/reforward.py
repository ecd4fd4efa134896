"""Runs a traced step's original graph again, under ordinary autograd."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from autoremat.capture.graphs.derivatives import Fork, first_giving
from autoremat.compat import _torch

if TYPE_CHECKING:
    from autoremat.run.passes import TracedPass


class Reforward:
    """It starts from aliases of the inputs, so that no hook fires and no input leads to another.

    Its outputs are twins of those that the caller has. Once `rejoin` is called, a gradient that the
    graph sends to a twin goes to the caller's output instead.
    """

    def __init__(self, state: TracedPass, positions: Collection[int], recorded: bool) -> None:
        graph, saved = state.graph, state.inputs
        reads = state.prepared.runnable.program.forward.reads
        saved.require_same_contents(reads)
        inputs, swapped = saved.for_rerun(reads), saved.swapped()
        inner = inner_outputs(state) if torch.is_grad_enabled() else {}
        results: Any = graph.module.graph.output_node().args[0]
        originals = {first_giving(graph.module.graph, results[at]): x for at, x in inner.items()}
        self._rejoined = rejoined = list[bool]()

        def forward() -> dict[int, Tensor]:
            interpreter = _Rerun(graph.module, originals, rejoined)
            with state.draws.repeated():
                outputs = interpreter.run(*inputs)
            return {at: interpreter.twins.get(id(outputs[at]), outputs[at]) for at in positions}

        with graph.ambient.restored(), _torch.no_vmap():
            for index in swapped:
                inputs[index] = inputs[index].detach()
            for index in graph.outputs.trainers:
                alias = saved.live[index].view_as(saved.live[index])
                alias.data, inputs[index] = inputs[index], alias
            run = state.terms.recorded
            self.outputs = run(forward, state.outside_bytes()) if recorded else forward()
        for index in swapped:
            inputs[index].data = saved.present(index)
        self.inputs = {index: inputs[index] for index in graph.outputs.trainers}

    def rejoin(self) -> None:
        self._rejoined.append(True)


def inner_outputs(state: TracedPass) -> dict[int, Tensor]:
    """The outputs that others are computed from and the caller still holds, by position.

    One that the step writes in place is left out: its node gives it before it is finished.
    """
    step, found = state.graph.step, {}
    written = {after for call in step.calls for _, after in call.writes} if state.results else ()
    for position, reference in state.results.items():
        output, is_final = reference(), step.outputs[position].value not in written
        if output is not None and output.grad_fn is state.nodes[position]() and is_final:
            found[position] = output
    return found


class _Rerun(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, originals: Mapping[fx.Node, Tensor], rejoined: list[bool]
    ) -> None:
        super().__init__(module)
        self._originals, self._rejoined = originals, rejoined
        self.twins: dict[int, Tensor] = {}
        """By the identity of the tensor that stands in for each."""

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        if node not in self._originals:
            return result
        forked = Fork.apply(self._rejoined, result, self._originals[node])
        self.twins[id(forked)] = result
        return forked

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The model's own checkpoints are left out, as they would draw random numbers anew."""
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return _Rerun(args[0], {}, self._rejoined).run(*args[1:])
        return target(*args, **kwargs)
