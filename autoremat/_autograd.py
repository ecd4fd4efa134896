"""The private names that traced steps use to trace and run a backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd

from autoremat._torch import expected_gradient


def is_partial_backward() -> bool:
    """Whether the running backward pass names its targets, as `torch.autograd.grad` does."""
    return not torch.autograd._is_checkpoint_valid()


def retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_run(node: Any) -> bool:
    """Whether the running backward pass includes this node."""
    return torch._C._will_engine_execute_node(node)


def summable(node: Any, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Gradients for a node's first edges. Compiled autograd cannot add None, and so gets zeros."""
    if not compiled_autograd.in_compiled_autograd_region:
        return gradients
    pairs = itertools.zip_longest(gradients, node.next_functions, fillvalue=(None, 0))
    return [_zeros(*edge) if gradient is None and edge[0] else gradient for gradient, edge in pairs]


def _zeros(node: Any, position: int) -> Tensor:
    like = expected_gradient(node, position)
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)


def late_guards(mode: Any) -> tuple[Any, ...]:
    """All of a fake mode's guards on sizes, if some were added after Dynamo had collected them."""
    shapes = mode.shape_env
    is_late = shapes is not None and shapes.counter["ignored_backward_guard"]
    return tuple(guard.expr for guard in shapes.guards) if is_late else ()
