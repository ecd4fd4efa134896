"""Graphs that compute gradients in their forward pass.

The model's own code may call `torch.autograd.grad`. And a caller's backward pass with
`create_graph=True` is the forward pass of a later one, so `with_gradients` makes it a graph too.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autoremat.capture.graphs._dynamo_patches import ignores_create_graph
from autoremat.compat import _torch
from autoremat.errors import Untraceable


class Derivative(NamedTuple):
    """One backward pass with `create_graph=True`. Outputs are named by position."""

    roots: tuple[int, ...]
    """The outputs that it starts from."""
    replaced: tuple[int, ...]
    """Outputs upstream of those, whose whole gradient is given too."""
    differentiable: tuple[bool, ...]
    """For each root and each replaced output, whether its gradient has a history of its own."""
    wanted: tuple[int, ...]
    """The inputs whose gradients it finds, by index."""
    stops: tuple[int, ...]
    """Outputs upstream of the roots, whose gradients it finds too."""
    inner: tuple[int, ...]
    """Outputs that the caller still holds and others are computed from. See `Fork`."""


def with_gradients(module: fx.GraphModule, derivative: Derivative) -> fx.GraphModule:
    """A graph that returns the gradients of the wanted inputs, and then those of the stops.

    After the original inputs it takes the given gradients, and then the caller's inner outputs.
    """
    graph, results = _copied(module)
    inputs = list(graph.find_nodes(op="placeholder"))
    pairs = zip((*derivative.roots, *derivative.replaced), derivative.differentiable, strict=True)
    given = {at: _add_input(graph, results[at], differentiable) for at, differentiable in pairs}
    originals = {at: _add_input(graph, results[at], True) for at in derivative.inner}
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        rejoined = graph.call_function(list)
    for position, original in originals.items():
        results[position] = twin = first_giving(graph, results[position])
        users = list(twin.users)
        with graph.inserting_after(twin):
            forked = graph.call_function(_fork, (rejoined, twin, original))
        for user in users:
            user.replace_input_with(twin, forked)
    roots = [(results[at], given[at]) for at in derivative.roots]
    replaced = [(results[at], given[at]) for at in derivative.replaced]
    wanted = [*(inputs[i] for i in derivative.wanted), *(results[at] for at in derivative.stops)]
    graph.output(_add_gradients(graph, roots, wanted, replaced, rejoined))
    return fx.GraphModule(module, graph)


def with_gradients_of_sum(module: fx.GraphModule, derivative: Derivative) -> fx.GraphModule:
    """The same graph, with the gradients of the roots' sum as further outputs."""
    graph, results = _copied(module)
    inputs = graph.find_nodes(op="placeholder")
    ones = {at: graph.call_function(torch.ones_like, (results[at],)) for at in derivative.roots}
    roots = [(results[at], gradient) for at, gradient in ones.items()]
    wanted = [inputs[index] for index in derivative.wanted]
    graph.output([*results, *_add_gradients(graph, roots, wanted, [], graph.call_function(list))])
    return fx.GraphModule(module, graph)


def first_giving(graph: fx.Graph, result: fx.Node) -> fx.Node:
    """The first node that gives this very tensor. A later one, such as `.to()`, may pass it on."""
    example = result.meta["example_value"]
    return next(node for node in graph.nodes if node.meta.get("example_value") is example)


class Fork(torch.autograd.Function):
    """Stands after the recomputed twin of an output that the caller holds.

    Gradients go to the twin until `rejoined` is filled, and then to the caller's output. A backward
    pass of a higher order thus reaches that output, and its hooks, as in eager.
    """

    @staticmethod
    def forward(ctx: Any, rejoined: list[bool], twin: Tensor, _original: Tensor) -> Tensor:
        ctx.rejoined = rejoined
        ctx.set_materialize_grads(False)
        return twin.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, None, gradient) if ctx.rejoined else (None, gradient, None)


class Replacement:
    """A hook for one backward pass. A later one, of a higher order, goes by untouched."""

    def __init__(self, gradient: Tensor) -> None:
        self._gradients = [gradient]

    def __call__(self, _: Tensor) -> Tensor | None:
        return self._gradients.pop() if self._gradients else None


def _fork(rejoined: list[bool], twin: Tensor, original: Tensor) -> Any:
    return Fork.apply(rejoined, twin, original)


def _copied(module: fx.GraphModule) -> tuple[fx.Graph, list[Any]]:
    """All but the output node, and what that returns."""
    graph = fx.Graph()
    results: Any = graph.graph_copy(module.graph, {})
    return graph, list(results)


def _example_like(node: fx.Node) -> Tensor:
    with (example := node.meta["example_value"]).fake_mode:
        return torch.empty_like(example, memory_format=torch.contiguous_format)


def _add_input(graph: fx.Graph, like: fx.Node, differentiable: bool) -> fx.Node:
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]):
        node = graph.placeholder(f"given_{len(inputs)}")
    node.meta["example_value"] = _example_like(like).requires_grad_(differentiable)
    return node


def _add_gradients(
    graph: fx.Graph, roots: Any, wanted: Sequence[fx.Node], replaced: Any, rejoined: Any
) -> list[fx.Node]:
    found = graph.call_function(_gradients, (roots, wanted, replaced, rejoined))
    gradients = [graph.call_function(operator.getitem, (found, n)) for n in range(len(wanted))]
    for gradient, node in zip(gradients, wanted, strict=True):
        gradient.meta["example_value"] = _example_like(node)
    return gradients


def _gradients(
    roots: Sequence[tuple[Tensor, Tensor]],
    wanted: Sequence[Tensor],
    replaced: Sequence[tuple[Tensor, Tensor]],
    rejoined: list[bool],
) -> list[Tensor | None]:
    """Each in a storage of its own, since autograd may hand one tensor to several inputs."""
    for output, given in replaced:
        output.register_hook(Replacement(given))
    outputs, incoming = zip(*roots, strict=True)
    with _torch.no_autocast():
        found = torch.autograd.grad(outputs, wanted, incoming, create_graph=True, allow_unused=True)
    rejoined.append(True)
    taken = {given.untyped_storage() for _, given in (*roots, *replaced)}
    distinct: list[Tensor | None] = []
    for gradient in found:
        is_shared = gradient is not None and gradient.untyped_storage() in taken
        distinct.append(gradient.clone() if is_shared else gradient)
        if gradient is not None:
            taken.add(gradient.untyped_storage())
    return distinct


def differentiated_inputs(module: fx.GraphModule) -> list[int]:
    """The inputs whose gradients the model's own calls of `torch.autograd.grad` ask for."""
    targets: list[fx.Node] = []
    for call in module.graph.find_nodes(op="call_function", target=torch.autograd.grad):
        fx.map_arg(call.args[1:2] or call.kwargs["inputs"], targets.append)
    if targets and ignores_create_graph(module):
        raise Untraceable("it differentiates a custom backward that depends on the grad mode")
    examples = {id(node.meta["example_value"]) for node in targets}
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return [index for index, node in inputs if id(node.meta["example_value"]) in examples]


def require_self_contained(inputs: Sequence[Any], differentiated: Sequence[int]) -> None:
    """Refuses inputs with which `torch.autograd.grad` would run code from outside the graph."""
    for index in differentiated:
        if _torch.has_tensor_hooks(inputs[index]):
            raise Untraceable("it asks for the gradient of an input that has a hook")
        others = (x for x in inputs if isinstance(x, Tensor) and x is not inputs[index])
        if not all(x.is_leaf for x in others):
            raise Untraceable("it asks for the gradient of an input that others may come from")
