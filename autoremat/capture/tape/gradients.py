"""Fake gradients, made and combined as autograd's engine would make the real ones."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.tape import packing, storages
from autoremat.capture.tape.roots import Node
from autoremat.compat import _torch
from autoremat.ir.calls import Layout, leaves

Gradients = list[Tensor | None]


def call_formula(formula: Any, node: Node, gradients: Gradients) -> Gradients:
    """Call a node's backward, and return one gradient for each of its `next_functions`."""
    if not _torch.is_pure_function(node):
        return list(leaves(formula(*gradients)))
    zeros = [expected(node, i) if x is None else x for i, x in enumerate(gradients)]
    pairs = zip(leaves(formula(*zeros)), node.needs_input_grad, strict=False)
    needed = iter([gradient for gradient, is_needed in pairs if is_needed])
    return [None if child is None else next(needed) for child, _ in node.next_functions]


def has_stand_in(node: Node, gradients: Gradients) -> bool:
    """Whether a flat tensor stands for a nested gradient, which no formula can work on."""
    dense = (at for at, x in enumerate(gradients) if x is not None and not x.is_nested)
    return any(_torch.expected_gradient(node, at).is_nested_tensor for at in dense)


def summed(old: Tensor, new: Tensor, in_place: bool) -> Tensor:
    """The sum of two gradients, or a fake of it where an estimate meets a tensor subclass."""
    if type(old) is not type(new) or old.shape != new.shape:
        return packing.fake(packing.template(new if _torch.is_wrapper(new) else old))
    return old.add_(new) if in_place else old + new


def strided_like(old: Layout, dense: Tensor) -> Tensor:
    """A tensor of the shape of `dense`, with the order of dimensions and broadcasts of `old`."""
    strides, step = [0] * dense.dim(), 1
    for dim in sorted(range(dense.dim()), key=lambda dim: (old.strides[dim], -dim)):
        if old.strides[dim]:
            strides[dim], step = step, step * dense.shape[dim]
    return storages.fake_like(Layout.of(dense)._replace(strides=tuple(strides)))


def expected(node: Node, position: int) -> Tensor:
    """A dense gradient for one input of a node."""
    wanted = _torch.expected_gradient(node, position)
    shape = (1,) if wanted.is_nested_tensor else wanted.shape
    return torch.empty(shape, dtype=wanted.dtype, device=wanted.device)


def conformed(gradient: Tensor | None, edge: tuple[Node, int]) -> Tensor | None:
    """A gradient as the engine passes it on: summed over broadcast dimensions, and cast."""
    if gradient is None or edge[0] is None:
        return None
    wanted = _torch.expected_gradient(*edge)
    if gradient.layout is not torch.strided and not _torch.is_wrapper(gradient):
        return expected(*edge)
    if not wanted.is_nested_tensor and list(gradient.shape) != list(wanted.shape):
        gradient = gradient.sum_to_size(wanted.shape)
    return gradient if gradient.dtype == wanted.dtype else gradient.to(wanted.dtype)


def is_packed(tensor: Tensor) -> bool:
    return Layout.of(tensor).span_bytes == math.prod(tensor.shape) * tensor.element_size()
