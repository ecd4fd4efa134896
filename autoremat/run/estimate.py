"""For `analyze`: plans a training job without running it, perhaps for a device that is absent."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from autoremat.budget import Budget
from autoremat.capture.graphs.gpu_kernels import gpu_kernels
from autoremat.capture.weightless import has_no_weights, with_fake_weights
from autoremat.compat import accelerator
from autoremat.compat._optimizers import state_bytes
from autoremat.compat._torch import DATA_DEPENDENCE, tree_leaves
from autoremat.compat.free_memory import free_bytes
from autoremat.compat.gradient_hooks import accumulating
from autoremat.compat.held import stored_bytes
from autoremat.compat.reachable import weights_of
from autoremat.compat.stacks import trained_module
from autoremat.cost.devices import roofline_named
from autoremat.plan.footprint import Footprint
from autoremat.planning.headroom import Headroom, total_bytes
from autoremat.planning.job import Job
from autoremat.run.attachment import Attachment

Result = TypeVar("Result")

_LIBRARY_BYTES = 64 << 20  # cuBLAS's workspace, on the forward and the backward thread
_WORKSPACE_SHARE = 0.01  # of a total, for the workspace that only measuring would show


def described(
    model: object, budget: Budget, examples: Any, device: str | None, job: Job
) -> tuple[Footprint, Headroom | None]:
    """What the device will hold beside a step of the job, and what a total leaves for the step."""
    holder = trained_module(model) or weights_of(model, examples)
    inputs = [x for x in tree_leaves(examples) if isinstance(x, Tensor)]
    place = next((x.device for x in (*holder.parameters(), *inputs)), torch.device("cpu"))
    memory_bytes = roofline_named(device).memory_bytes if device else None
    is_at_hand = not device and place.type not in ("cpu", "meta")
    footprint = job.footprint(holder, gpu=is_at_hand or bool(memory_bytes))
    if is_at_hand and job.fsdp_ranks > 1:
        raise ValueError("A sharded job is only estimated. Name its device, such as H100.")
    if is_at_hand:
        accelerator.prepare([place])
        held_bytes = torch.accelerator.memory_allocated(place)
        other_bytes = max(0, held_bytes - footprint.weight_bytes - _made_bytes(holder, job, place))
    else:
        input_bytes = sum(stored_bytes(x) for x in inputs if not isinstance(x, nn.Parameter))
        other_bytes = footprint.other_bytes + input_bytes + (_LIBRARY_BYTES if memory_bytes else 0)
        held_bytes, place = 0, torch.device("cpu")
    footprint = replace(footprint, other_bytes=other_bytes)
    if not budget.is_total:
        return footprint, None
    is_unlimited = not is_at_hand and budget.amount > 1  # a size stands, whatever the host has
    capacity_bytes = memory_bytes or (
        sys.maxsize if is_unlimited else held_bytes + free_bytes(place)
    )
    limit_bytes = total_bytes(budget, capacity_bytes, footprint.weight_bytes)
    other_bytes += int(_WORKSPACE_SHARE * limit_bytes) if memory_bytes else 0
    footprint = replace(footprint, total_bytes=limit_bytes, other_bytes=other_bytes)
    return footprint, Headroom.of(footprint, capacity_bytes)


def _made_bytes(holder: nn.Module, job: Job, device: torch.device) -> int:
    """The size of the gradients and the optimizer state that exist already."""
    gradient_bytes = sum(stored_bytes(x) for x in holder.parameters() if x.grad is not None)
    is_named = isinstance(job.optimizer, str)
    return gradient_bytes + (0 if is_named else state_bytes(job.optimizer, device))  # type: ignore[arg-type]


def planning_for(
    device: str | None,
    attachment: Attachment,
    examples: Any,
    plan: Callable[..., Result],
    headroom: Headroom | None = None,
) -> Result:
    """`plan(site, *examples)`, estimated if a device is named or the model has no weights."""
    model = attachment.owner

    def plan_with(chosen: Attachment, given: Any) -> Result:
        if headroom is None:
            return plan(chosen.sites[0], *given)
        chosen.sites[0].runner.session.planner.allow(headroom)
        with accumulating(lambda _: headroom.footprint.held_gradient_bytes > 0):
            return plan(chosen.sites[0], *given)

    if device is None and not has_no_weights(model, examples):
        return plan_with(attachment, examples)
    stand_in = roofline_named(device or "CPU")
    attachment.options = replace(attachment.options, stand_in=stand_in)

    def plan_hollow(hollow: object, fakes: Any) -> Result:
        return plan_with(Attachment(hollow, attachment.options), fakes)

    with gpu_kernels() if stand_in.memory_bytes else contextlib.nullcontext():
        try:
            return with_fake_weights(model, examples, plan_hollow)
        except DATA_DEPENDENCE as error:
            raise ValueError(
                f"What this model runs depends on data that cannot be made up ({error.func}), so "
                "it can only be planned with real weights, on the device that will train it."
            ) from error
