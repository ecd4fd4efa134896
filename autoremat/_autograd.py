"""The private names that traced steps use to trace and run a backward pass."""

from __future__ import annotations

from typing import Any

import torch


def is_partial_backward() -> bool:
    """Whether the running backward pass names its targets, as `torch.autograd.grad` does."""
    return not torch.autograd._is_checkpoint_valid()


def retains_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_run(node: Any) -> bool:
    """Whether the running backward pass includes this node."""
    return torch._C._will_engine_execute_node(node)


def late_guards(mode: Any) -> tuple[Any, ...]:
    """All of a fake mode's guards on sizes, if some were added after Dynamo had collected them."""
    shapes = mode.shape_env
    is_late = shapes is not None and shapes.counter["ignored_backward_guard"]
    return tuple(guard.expr for guard in shapes.guards) if is_late else ()
