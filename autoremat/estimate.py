"""Planning for a device that is named and not at hand, with fake tensors in place of data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from autoremat._torch import DATA_DEPENDENCE
from autoremat.budget import Budget
from autoremat.capture.gpu_kernels import gpu_kernels
from autoremat.capture.weightless import has_no_weights, with_fake_weights
from autoremat.cost.devices import roofline_named
from autoremat.planner import auto_bytes
from autoremat.run.forward import Forward
from autoremat.run.session import Weights

Result = TypeVar("Result")


def planning_for(
    device: str | None, forward: Forward, examples: Any, plan: Callable[..., Result]
) -> Result:
    """`plan(forward, *examples)`, estimated if a device is named or the model has no weights."""
    model = forward.model
    if device is None and not (isinstance(model, nn.Module) and has_no_weights(model, examples)):
        return plan(forward, *examples)
    stand_in = roofline_named(device or "CPU")
    budget = forward.options.budget
    if budget.kind == "auto" and stand_in.memory_bytes:
        budget = _filling(stand_in.memory_bytes, model)
    forward.options = replace(forward.options, budget=budget, stand_in=stand_in)
    with gpu_kernels() if stand_in.memory_bytes else contextlib.nullcontext():
        if not isinstance(model, nn.Module):
            return plan(forward, *examples)
        (hollow, replaced), fakes = with_fake_weights(model, examples, forward.replaced)
        try:
            return plan(Forward(hollow, forward.options, replaced), *fakes)
        except DATA_DEPENDENCE as error:
            if has_no_weights(model, examples):
                raise ValueError(
                    f"What this model runs depends on its data ({error.func}), so it can only be "
                    "planned with real weights, on the device that will train it."
                ) from error
        return plan(forward, *examples)


def _filling(memory_bytes: int, model: object) -> Budget:
    if not isinstance(model, nn.Module):
        raise ValueError('On a named device, "auto" needs a module, whose weights can be counted.')
    weights = Weights.of(model)
    return Budget("bytes", auto_bytes(memory_bytes - weights.total_bytes, weights.trainable_bytes))
