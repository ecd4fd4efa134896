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

from autoremat.compat import _torch
from autoremat.errors import Untraceable


class Derivative(NamedTuple):
    """One backward pass with `create_graph=True`."""

    roots: tuple[int, ...]
    """The outputs that are given gradients, by position."""
    differentiable: tuple[bool, ...]
    """For each root, whether the gradient that it is given has a history of its own."""
    wanted: tuple[int, ...]
    """The inputs whose gradients are asked for, by index."""


def with_gradients(module: fx.GraphModule, derivative: Derivative) -> fx.GraphModule:
    """A graph that also takes a gradient for each root, and returns those of the wanted inputs."""
    graph = fx.Graph()
    results: Any = graph.graph_copy(module.graph, {})
    inputs = list(graph.find_nodes(op="placeholder"))
    roots = [results[position] for position in derivative.roots]
    given: list[fx.Node] = []
    for root, differentiable in zip(roots, derivative.differentiable, strict=True):
        with graph.inserting_after([*inputs, *given][-1]):
            given.append(graph.placeholder(f"gradient_{len(inputs) + len(given)}"))
        with (example := root.meta["example_value"]).fake_mode:
            like = torch.empty_like(example, memory_format=torch.contiguous_format)
        given[-1].meta["example_value"] = like.requires_grad_(differentiable)
    wanted = [inputs[index] for index in derivative.wanted]
    found = graph.call_function(gradients_of, (roots, wanted, given))
    gradients = [graph.call_function(operator.getitem, (found, n)) for n in range(len(wanted))]
    for gradient, node in zip(gradients, wanted, strict=True):
        gradient.meta["example_value"] = node.meta["example_value"]  # for its shape and type
    graph.output(gradients)
    return fx.GraphModule(module, graph)


def gradients_of(
    roots: Sequence[Tensor], wanted: Sequence[Tensor], given: Sequence[Tensor]
) -> list[Tensor | None]:
    """Each in a storage of its own, since autograd may hand one tensor to several inputs."""
    with _torch.no_autocast():
        found = torch.autograd.grad(roots, wanted, given, create_graph=True, allow_unused=True)
    taken = {gradient.untyped_storage() for gradient in given}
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
