"""The private names of PyTorch's autograd engine that traced steps use."""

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
