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
from autoremat.capture.graphs.ties import divert, tied
from autoremat.compat import _torch
from autoremat.errors import Untraceable


class Derivative(NamedTuple):
    """One backward pass with `create_graph=True`. Outputs are named by position."""

    roots: tuple[int, ...]
    """The outputs that it starts from."""
    replaced: tuple[int, ...]
    """Outputs upstream of the roots whose total gradient autograd has handed back already."""
    differentiable: tuple[bool, ...]
    """For each root and each replaced output, whether its gradient has a history of its own."""
    wanted: tuple[int, ...]
    """The inputs whose gradients it finds, by index."""
    stops: tuple[int, ...]
    """Outputs upstream of the roots, whose gradients it finds too."""
    ties: tuple[tuple[int, int], ...] = ()
    """The outputs whose higher-order gradients go to the caller's tensors, each with an input that
    it is computed from. See `ties`."""


def with_gradients(module: fx.GraphModule, derivative: Derivative) -> fx.GraphModule:
    """A graph that returns the gradients of the wanted inputs, and then those of the stops.

    After the original inputs it takes the given gradients, and then the caller's tied outputs.
    """
    graph, results = _copied(module)
    inputs = list(graph.find_nodes(op="placeholder"))
    pairs = zip((*derivative.roots, *derivative.replaced), derivative.differentiable, strict=True)
    given = {at: _add_input(graph, results[at], differentiable) for at, differentiable in pairs}
    originals = [_add_input(graph, results[at], True) for at, _ in derivative.ties]
    ties = [
        (results[at], _add_tie(graph, inputs[index], original))
        for (at, index), original in zip(derivative.ties, originals, strict=True)
    ]
    roots = [(results[at], given[at]) for at in derivative.roots]
    replaced = [(results[at], given[at]) for at in derivative.replaced]
    wanted = [*(inputs[i] for i in derivative.wanted), *(results[at] for at in derivative.stops)]
    gradients = _add_gradients(graph, roots, wanted, replaced)
    for pair in ties:
        graph.call_function(divert, pair)
    graph.output(gradients)
    return fx.GraphModule(module, graph)


def with_gradients_of_sum(module: fx.GraphModule, derivative: Derivative) -> fx.GraphModule:
    """The same graph, with the gradients of the roots' sum as further outputs."""
    graph, results = _copied(module)
    inputs = graph.find_nodes(op="placeholder")
    ones = {at: graph.call_function(torch.ones_like, (results[at],)) for at in derivative.roots}
    roots = [(results[at], gradient) for at, gradient in ones.items()]
    wanted = [inputs[index] for index in derivative.wanted]
    graph.output([*results, *_add_gradients(graph, roots, wanted, [])])
    return fx.GraphModule(module, graph)


class Replacement:
    """A hook that replaces a tensor's gradient in the next backward pass, and in no later one."""

    def __init__(self, gradient: Tensor) -> None:
        self._gradients = [gradient]

    def __call__(self, _: Tensor) -> Tensor | None:
        return self._gradients.pop() if self._gradients else None


def _copied(module: fx.GraphModule) -> tuple[fx.Graph, list[Any]]:
    """A copy of the graph without its output node, and the nodes that it returned."""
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


def _add_tie(graph: fx.Graph, source: fx.Node, original: fx.Node) -> fx.Node:
    users = list(source.users)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        node = graph.call_function(tied, (source, original))
    node.meta["example_value"] = source.meta["example_value"]
    for user in users:
        user.replace_input_with(source, node)
    return node


def _add_gradients(
    graph: fx.Graph, roots: Any, wanted: Sequence[fx.Node], replaced: Any
) -> list[fx.Node]:
    found = graph.call_function(_gradients, (roots, wanted, replaced))
    gradients = [graph.call_function(operator.getitem, (found, n)) for n in range(len(wanted))]
    for gradient, node in zip(gradients, wanted, strict=True):
        gradient.meta["example_value"] = _example_like(node)
    return gradients


def _gradients(
    roots: Sequence[tuple[Tensor, Tensor]],
    wanted: Sequence[Tensor],
    replaced: Sequence[tuple[Tensor, Tensor]],
) -> list[Tensor | None]:
    """The differentiable gradients of `wanted`. One that shares its storage is copied, since the
    outputs of a traced step must not overlap."""
    for output, given in replaced:
        output.register_hook(Replacement(given))
    outputs, incoming = zip(*roots, strict=True)
    with _torch.no_autocast():
        found = torch.autograd.grad(outputs, wanted, incoming, create_graph=True, allow_unused=True)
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
