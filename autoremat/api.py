"""The public functions."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from autoremat.budget import Budget, parse_budget
from autoremat.capture.weightless import has_no_weights, with_fake_weights
from autoremat.cost.devices import roofline_named
from autoremat.errors import BudgetError
from autoremat.plan import Plan
from autoremat.run.forward import Forward, Options
from autoremat.run.session import Stats, Weights, require_same_model

Model = TypeVar("Model")
BudgetLike = int | float | str | Plan | os.PathLike[str]


def optimize(
    model: Model,
    budget: BudgetLike,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    exact: bool = False,
) -> Model:
    """Make each training step of `model` fit in `budget`, by recomputing activations.

    A module is changed in place and returned. For a function, use the function that is returned.

    Args:
        model: An `nn.Module`, or a function such as one that calls a model and returns its loss.
        budget: A byte count, a size (`"8GiB"`), a share of the unplanned peak (`"50%"`, `0.5`),
            `"min"`, `"auto"`, or a saved `Plan` or its path. It bounds what the forward and backward
            passes hold above what was held at the call, so weights and optimizer state are outside.
        example_inputs: Positional arguments to plan for now. Without examples, the first training
            call plans.
        example_kwargs: Keyword arguments to plan for now.
        exact: Leave out chunking, which changes rounding.

    Raises:
        BudgetError: No plan fits. Raised here if there are examples, else by the training call.
    """
    forward = _forward(model, budget, exact)
    if example_inputs is not None or example_kwargs is not None:
        _plan(forward, example_inputs, example_kwargs)
    if not isinstance(model, nn.Module):
        return forward  # type: ignore[return-value]
    model.forward = forward
    return model


def analyze(
    model: object,
    budget: BudgetLike,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    exact: bool = False,
    device: str | None = None,
) -> Plan:
    """The plan that `optimize` would make for these inputs. Nothing is changed.

    With `device`, a name such as `"H100"`, costs are estimated for that device and not measured.
    They are also estimated for a module on the meta device, which needs no memory for its weights.
    """
    if isinstance(model, nn.Module) and has_no_weights(model):
        examples = example_inputs, example_kwargs
        model, (example_inputs, example_kwargs) = with_fake_weights(model, examples)
        device = device or "CPU"
    forward = _forward(model, budget, exact)
    if device is not None:
        forward.options = dataclasses.replace(forward.options, stand_in=roofline_named(device))
    return _plan(forward, example_inputs, example_kwargs)


def get_plan(model: object) -> Plan:
    """The plan of the latest training call, or of the examples given to `optimize`."""
    plan = _installed(model).runner.session.latest
    if plan is None:
        raise ValueError(
            "There is no plan yet. Run a training step, or give optimize() example_inputs."
        )
    return plan


def get_stats(model: object) -> Stats:
    """Steps run, plans made, bytes held now, and regions and ops recomputed."""
    session = _installed(model).runner.session
    held_bytes = sum(checkpoints.held_bytes() for checkpoints in list(session.in_flight))
    return dataclasses.replace(session.stats, held_bytes=held_bytes)


def clear_checkpoints(model: object) -> None:
    """Drop what unfinished forward passes hold. Their backward passes then raise an error."""
    for checkpoints in list(_installed(model).runner.session.in_flight):
        checkpoints.clear()


def restore(model: Model) -> Model:
    """Undo `optimize`, and return the module or the original function."""
    if isinstance(model, Forward):
        return model.model
    if isinstance(model, nn.Module) and isinstance(forward := vars(model).get("forward"), Forward):
        del model.forward
        if forward.replaced is not None:
            model.forward = forward.replaced
    return model


def _forward(model: object, budget: BudgetLike, exact: bool) -> Forward:
    """A new forward for `model`, beneath any that an earlier `optimize` made."""
    if isinstance(model, Forward):
        model = model.model
    if isinstance(model, type) or not callable(model):
        given = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise TypeError(f"The model must be an nn.Module or a function, not {given}.")
    if isinstance(budget, os.PathLike) or (isinstance(budget, str) and budget.endswith(".json")):
        budget = Plan.load(budget)
    if isinstance(budget, Plan):
        options = Options(Budget("bytes", budget.budget_bytes), exact, saved=budget)
    else:
        options = Options(parse_budget(budget), exact)
    if not isinstance(model, nn.Module):
        return Forward(model, options)
    require_same_model(options.saved, Weights.of(model))
    own = vars(model).get("forward")
    return Forward(model, options, own.replaced if isinstance(own, Forward) else own)


def _plan(forward: Forward, inputs: Any, kwargs: Mapping[str, Any] | None) -> Plan:
    args = (
        () if inputs is None else tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    )
    try:
        return forward.runner.plan(args, dict(kwargs or {}))
    except Exception as error:
        if not isinstance(error, BudgetError):
            error.add_note("Raised while autoremat planned for the example inputs.")
        raise


def _installed(model: object) -> Forward:
    """Other libraries may since have wrapped `forward`, as accelerate does for autocast."""
    forward = vars(model).get("forward") if isinstance(model, nn.Module) else model
    while forward is not None and not isinstance(forward, Forward):
        forward = getattr(forward, "__wrapped__", None)
    if forward is None:
        raise ValueError(
            "This model is not optimized. Call autoremat.optimize(model, budget) first."
        )
    return forward
