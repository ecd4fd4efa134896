"""Gives a graph plain tensors in place of frozen weights of a tensor subclass, as QLoRA has them.

Dynamo has already followed a dense one's `__torch_function__`, so the graph needs only its data.
A wrapper with a `__torch_dispatch__` is passed as its inner tensors, and the graph puts it together
again. The trace then sees the calls that the wrapper makes on those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor, fx, nn

from autoremat.capture.tape import storages
from autoremat.compat import _torch

Result = TypeVar("Result")


class FrozenWeights:
    """Finds those among a graph's inputs. `module` is the graph that takes plain tensors."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._positions = [at for at, x in enumerate(inputs) if _is_frozen_subclass(x)]
        wrappers = {at for at in self._positions if _torch.is_wrapper(inputs[at])}
        self.module = _taking_parts(module, wrappers) if wrappers else module

    def plain(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs of `module` that stand for those of Dynamo's graph."""
        plain = list(inputs)
        for at in reversed(self._positions):
            plain[at : at + 1] = map(_torch.as_frozen_parameter, storages.unwrapped(inputs[at]))
        return plain

    def call(self, function: Callable[[Sequence[Any]], Result], inputs: Sequence[Any]) -> Result:
        """Calls `function` with the plain inputs, and with `__torch_function__` on again.

        Dynamo turns it off around a graph with such weights, and deferred outputs need it.
        """
        if not self._positions:
            return function(inputs)
        with _torch.with_torch_function():
            return function(self.plain(inputs))


def _is_frozen_subclass(x: object) -> bool:
    if not isinstance(x, nn.Parameter) or type(x) in (nn.Parameter, _torch.FakeTensor):
        return False
    return not x.requires_grad and _has_only_dense_parts(x)


def _has_only_dense_parts(x: Any) -> bool:
    """Not so for a `DTensor`, which lists its mesh among its inner tensors."""
    if _torch.is_wrapper(x):
        return all(_has_only_dense_parts(getattr(x, name)) for name in x.__tensor_flatten__()[0])
    return isinstance(x, Tensor) and storages.is_dense(x, fake=False)


def _taking_parts(module: fx.GraphModule, wrappers: set[int]) -> fx.GraphModule:
    """A copy of the graph that takes the inner tensors of the inputs at these positions."""
    graph, copies = fx.Graph(), {}
    after_inputs = graph.output(None)  # only marks the place
    for at, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if at in wrappers:
            copies[node] = _from_parts(after_inputs, node.name, node.meta["example_value"])
        else:
            with graph.inserting_before(after_inputs):
                copies[node] = graph.node_copy(node)
    graph.erase_node(after_inputs)
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(module, graph)


def _from_parts(after_inputs: fx.Node, name: str, example: Any) -> fx.Node:
    """The node for a tensor like `example`, which comes from a new input for each dense part."""
    graph = after_inputs.graph
    if _torch.is_wrapper(example):
        names, context = example.__tensor_flatten__()
        parts = {x: _from_parts(after_inputs, f"{name}_{x}", getattr(example, x)) for x in names}
        kind, size, strides = type(example), example.size(), example.stride()

        def put_together(inner: dict[str, Tensor]) -> Any:
            return kind.__tensor_unflatten__(dict(inner), context, size, strides)

        node = graph.call_function(put_together, (parts,))
    else:
        with graph.inserting_before(after_inputs):
            node = graph.placeholder(name)
    node.meta["example_value"] = example
    return node
