"""Lets a module on the meta device be traced.

Meta tensors would take other paths than real ones do, such as unfused attention. Fake tensors have
no data either, but claim a real device.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from autoremat._torch import FakeTensorMode, tree_map_only


def has_no_weights(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


def with_fake_weights(model: nn.Module, examples: Any) -> tuple[nn.Module, Any]:
    """A copy of the model, and of the examples, with a fake CPU tensor for each meta tensor."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        with mode:
            empty = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
            )
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(empty, tensor.requires_grad)
            return empty.requires_grad_(tensor.requires_grad)

    memo = {id(tensor): fake(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, memo), tree_map_only(Tensor, fake, examples)
