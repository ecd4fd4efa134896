"""The private names of FSDP2 and DDP: where they communicate, and what FSDP2 has gathered."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch.distributed._composable_state import _module_state_mapping


def distributed_steps(enter: Any, leave: Any, other: Any) -> list[tuple[type, str, Any]]:
    """The methods in which DDP and FSDP2 communicate during a forward pass.

    Each comes as its class, its name and its handler: `enter` before a sharded unit's forward,
    `leave` after it, and `other` for the rest.
    """
    steps = [(torch.nn.parallel.DistributedDataParallel, "_pre_forward", other)]
    if module := sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group"):
        handlers = {"pre_forward": enter, "post_forward": leave}
        handlers |= {"unshard": other, "wait_for_unshard": other}
        steps += [(module.FSDPParamGroup, *pair) for pair in handlers.items()]
    return steps  # type: ignore[return-value]


def fsdp_groups(model: Any) -> list[Any]:
    """The groups of parameters that `fully_shard` gave to this very module."""
    if not hasattr(type(model), "_get_fsdp_state"):
        return []
    state = model._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # before 2.12


class FsdpFacts(NamedTuple):
    """The sizes of one FSDP2 group: whole, in its reduce-scatter, and as lasting gradients."""

    parameters: list[torch.Tensor]
    gathered_bytes: int
    reduced_bytes: int
    gradient_bytes: int
    resident: bool
    """Whether some of the gathered weights stay from one use to the next."""


def fsdp_facts(group: Any) -> FsdpFacts:
    """What planning needs to know of an FSDP2 group whose weights are gathered now."""
    ranks = getattr(group.mesh_info, "shard_mesh_size", 1)
    parameters, gathered, reduced, kept = [], 0, 0, 0
    for each in group.fsdp_params:
        whole, count = each.unsharded_param, each.padded_sharded_param_size.numel()
        parameters.append(whole)
        gathered += ranks * count * whole.element_size()
        if whole.requires_grad:
            reduced += ranks * count * (each.reduce_dtype or whole.dtype).itemsize
            kept += count * each.orig_dtype.itemsize
    freed = group._reshard_after_forward and group.reshard_after_backward
    resident = not freed or group._use_post_forward_mesh
    return FsdpFacts(
        parameters, gathered, reduced, kept if group.reduce_grads else reduced, resident
    )


def is_fsdp_gathered(weight: torch.Tensor) -> bool:
    """Whether FSDP2 made this parameter, whose storage it frees and refills by resizing it."""
    return any(
        getattr(each, "_unsharded_param", None) is weight
        for module in list(_module_state_mapping)
        for group in fsdp_groups(module)
        for each in group.fsdp_params
    )


def is_fsdp_signal(hook: Any) -> bool:
    """Whether a gradient hook is FSDP2's, which only learns from it that backward has begun."""
    return getattr(hook, "__qualname__", "") == "FSDPState._pre_backward"
