"""Lets a module without weights be traced, and be built without them.

Meta tensors would take other paths than real ones do, such as unfused attention. Fake tensors have
no data either, but claim a real device.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from autoremat._torch import FakeTensorMode, tree_leaves, tree_map_only


def has_no_weights(model: nn.Module, examples: Any = ()) -> bool:
    """Whether a parameter, or an example, is on the meta device."""
    given = (*model.parameters(), *tree_leaves(examples))
    return any(isinstance(tensor, Tensor) and tensor.is_meta for tensor in given)


def with_fake_weights(model: nn.Module, examples: Any) -> tuple[nn.Module, Any]:
    """Copies of the model and the examples, whose parameters and meta tensors are fake."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: Tensor) -> Tensor:
        if not tensor.is_meta and not isinstance(tensor, nn.Parameter):
            return tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)
        with mode:
            empty = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
            )
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(empty, tensor.requires_grad)
            return empty.requires_grad_(tensor.requires_grad)

    held = tree_leaves([vars(module) for module in model.modules()])
    memo = {id(x): fake(x) for x in held if isinstance(x, Tensor)}
    return copy.deepcopy(model, memo), tree_map_only(Tensor, fake, examples)


@contextlib.contextmanager
def weights_up_to(limit_bytes: float) -> Iterator[None]:
    """Put new parameters on the meta device, once those made so far exceed `limit_bytes`.

    Unlike `torch.device("meta")`, this leaves buffers, inputs and a constructor's own sums real.
    Layers register empty tensors before they fill them, so the memory is never touched.
    """
    placed = WeakIdKeyDictionary()  # a weight that is tied is registered twice
    total_bytes = 0

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        nonlocal total_bytes
        if type(parameter) is not nn.Parameter or parameter.is_meta:
            return None
        if parameter not in placed:
            total_bytes += parameter.nbytes
            hollow = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            placed[parameter] = hollow if total_bytes > limit_bytes else None
        return placed[parameter]

    with register_module_parameter_registration_hook(place):
        yield
