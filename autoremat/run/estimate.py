"""Planning for a device that is named and not at hand, with fake tensors in place of data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from autoremat.budget import Budget
from autoremat.capture.graphs.gpu_kernels import gpu_kernels
from autoremat.capture.weightless import has_no_weights, with_fake_weights
from autoremat.compat._torch import DATA_DEPENDENCE
from autoremat.compat.reachable import weights_of
from autoremat.cost.devices import roofline_named
from autoremat.planning.auto import auto_bytes
from autoremat.run.attachment import Attachment
from autoremat.run.weights import Weights

Result = TypeVar("Result")


def planning_for(
    device: str | None, attachment: Attachment, examples: Any, plan: Callable[..., Result]
) -> Result:
    """`plan(site, *examples)`, estimated if a device is named or the model has no weights."""
    model, site = attachment.owner, attachment.sites[0]
    if device is None and not has_no_weights(model, examples):
        return plan(site, *examples)
    stand_in = roofline_named(device or "CPU")
    budget = attachment.options.budget
    if budget.kind == "auto" and stand_in.memory_bytes:
        budget = _filling(stand_in.memory_bytes, Weights.of(weights_of(model, examples)))
    attachment.options = replace(attachment.options, budget=budget, stand_in=stand_in)

    def plan_hollow(hollow: object, fakes: Any) -> Result:
        return plan(Attachment(hollow, attachment.options).sites[0], *fakes)

    with gpu_kernels() if stand_in.memory_bytes else contextlib.nullcontext():
        try:
            return with_fake_weights(model, examples, plan_hollow)
        except DATA_DEPENDENCE as error:
            if has_no_weights(model, examples):
                raise ValueError(
                    f"What this model runs depends on its data ({error.func}), so it can only be "
                    "planned with real weights, on the device that will train it."
                ) from error
        return plan(site, *examples)


def _filling(memory_bytes: int, weights: Weights) -> Budget:
    return Budget("bytes", auto_bytes(memory_bytes - weights.total_bytes, weights.trainable_bytes))
