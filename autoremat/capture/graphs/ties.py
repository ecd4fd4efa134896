"""Sends the higher-order gradients of a recomputed output to the tensor that the caller has.

A backward pass with `create_graph=True` recomputes the forward pass, so the graph that it builds
leads to twins of the model's outputs. In eager it leads to the outputs themselves, where hooks and
`torch.autograd.grad(penalty, hidden)` see the second-order gradient.

A node placed after the twin would miss a part of that: `tanh` saves its own result, and the graph
of its backward leads straight to its node. So a hook takes the whole gradient away as it enters the
twin's node. A node further upstream, which the engine must run later, hands it to the output.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LINKS = "autoremat.links"


def tied(source: Tensor, original: Tensor) -> Tensor:
    """An alias of `source`, from which the twin of `original` is to be computed."""
    alias: Tensor = _Tie.apply(source, original)
    node: Any = alias.grad_fn
    node.metadata[_LINKS] = node.next_functions[:1]
    return alias


def divert(twin: Tensor, alias: Tensor) -> None:
    """From now on, the gradients of `twin` go to the original that `alias` was tied to."""
    node: Any = twin.grad_fn
    tie: Any = alias.grad_fn
    node.register_prehook(functools.partial(_take, tie.taken, twin.output_nr))
    node.metadata[_LINKS] = (*links(node), tie.next_functions[1])


def links(node: Any) -> Sequence[tuple[Any, int]]:
    """`node.next_functions`, with each diverted gradient shown at the node where it is taken."""
    found: Sequence[tuple[Any, int]] = node.metadata.get(_LINKS, node.next_functions)
    return found


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, _original: Tensor) -> Tensor:
        ctx.taken = []
        ctx.set_materialize_grads(False)
        return source.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return gradient, ctx.taken.pop() if ctx.taken else None


def _take(
    taken: list[Tensor | None], number: int, gradients: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    taken[:] = [gradients[number]]
    return (*gradients[:number], None, *gradients[number + 1 :])
