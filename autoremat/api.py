"""The public functions."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from autoremat.budget import Budget, parse_budget
from autoremat.errors import BudgetError
from autoremat.estimate import planning_for
from autoremat.manual import Manual, Patterns
from autoremat.options import Options
from autoremat.plan import Plan
from autoremat.run.forward import Forward
from autoremat.run.session import Stats, Weights, require_same_model
from autoremat.stacks import is_compiled, require_automatic_optimization, step_methods, unwrapped

Model = TypeVar("Model")
BudgetLike = int | float | str | Plan | os.PathLike[str]


def optimize(
    model: Model,
    budget: BudgetLike,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    compile: bool = False,
    exact: bool = False,
    offload: bool = False,
    keep: Patterns = None,
    recompute: Patterns = None,
) -> Model:
    """Make each training step of `model` fit in `budget`, by recomputing activations.

    A module is changed in place and returned. For a function, use the function that is returned.

    Args:
        model: An `nn.Module`, or a function such as one that calls a model and returns its loss.
        budget: A byte count, a size (`"8GiB"`), a share of the unplanned peak (`"50%"`, `0.5`),
            `"min"`, `"auto"`, or a saved `Plan` or its path. It bounds what the forward and
            backward passes hold above what was held at the call, so weights and optimizer state
            are outside.
        example_inputs: Positional arguments to plan for now. Without examples, the first training
            call plans.
        example_kwargs: Keyword arguments to plan for now.
        compile: Fuse the memory-bound operators with Inductor, which changes rounding.
        exact: Leave out chunking, which changes rounding.
        offload: On CUDA, also let saved tensors wait in pinned host memory.
        keep: Modules that are never recomputed or chunked, as names or `fnmatch` patterns such as
            `"blocks.*.attention"`. A name covers the module's children.
        recompute: Modules whose activations are recomputed, however loose the budget.

    Raises:
        BudgetError: No plan fits. Raised here if there are examples, else by the training call.
    """
    forward = _forward(
        model, budget, Manual(keep, recompute), compile=compile, exact=exact, offload=offload
    )
    if example_inputs is not None or example_kwargs is not None:
        _plan(forward, example_inputs, example_kwargs)
    if not isinstance(model, nn.Module):
        return forward  # type: ignore[return-value]
    module = forward.model
    require_automatic_optimization(module)
    module.forward = forward
    for method in step_methods(module)[1:]:
        setattr(module, method, _in_place_of(module, method, forward.options))
    return model


def analyze(
    model: object,
    budget: BudgetLike,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    compile: bool = False,
    exact: bool = False,
    offload: bool = False,
    keep: Patterns = None,
    recompute: Patterns = None,
    device: str | None = None,
) -> Plan:
    """The plan that `optimize` would make for these inputs. Nothing is changed.

    With `device`, a name such as `"H100"`, costs are estimated for that device and not measured.
    They are also estimated for a module on the meta device, which needs no memory for its weights.
    """
    forward = _forward(
        model, budget, Manual(keep, recompute), compile=compile, exact=exact, offload=offload
    )
    return planning_for(device, forward, (example_inputs, example_kwargs), _plan)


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
    module = unwrapped(model)
    for method in step_methods(module) if isinstance(module, nn.Module) else ():
        if isinstance(forward := vars(module).get(method), Forward):
            delattr(module, method)
            if forward.replaced is not None:
                setattr(module, method, forward.replaced)
        elif buried := _beneath_wrappers(forward):
            buried.restored = True
    return model


def options_in_force(model: nn.Module) -> Options | None:
    """Those that `optimize` gave the model, with a share as the bytes that it has become."""
    if (own := _beneath_wrappers(vars(model).get("forward"))) is None:
        return None
    if settled_bytes := own.runner.session.planner.budget_bytes:
        return dataclasses.replace(own.options, budget=Budget("bytes", settled_bytes))
    return own.options


def budget_and_plan(budget: BudgetLike) -> tuple[Budget, Plan | None]:
    """Any form of budget, and the saved plan from which it comes if there is one."""
    if isinstance(budget, os.PathLike) or (isinstance(budget, str) and budget.endswith(".json")):
        budget = Plan.load(budget)
    if isinstance(budget, Plan):
        return Budget("bytes", budget.budget_bytes), budget
    return parse_budget(budget), None


def _forward(model: object, budget: BudgetLike, manual: Manual, **techniques: Any) -> Forward:
    """A new forward for `model`, beneath any that an earlier `optimize` made."""
    techniques["compile"] |= is_compiled(model) and not techniques["exact"]
    model = model.model if isinstance(model, Forward) else unwrapped(model)
    if isinstance(model, type) or not callable(model):
        given = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise TypeError(f"The model must be an nn.Module or a function, not {given}.")
    limit, saved = budget_and_plan(budget)
    options = Options(limit, saved=saved, manual=manual.applied_to(model), **techniques)
    if not isinstance(model, nn.Module):
        return Forward(model, options)
    require_same_model(options.saved, Weights.of(model))
    return _in_place_of(model, "forward", options)


def _in_place_of(module: nn.Module, method: str, options: Options) -> Forward:
    own = vars(module).get(method)
    return Forward(module, options, own.replaced if isinstance(own, Forward) else own, method)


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
    """The forward through which the model trains."""
    model, methods = unwrapped(model), [model]
    if isinstance(model, nn.Module):
        methods = [vars(model).get(method) for method in step_methods(model)]
    forwards = list(filter(None, map(_beneath_wrappers, methods)))
    if not forwards:
        raise ValueError(
            "This model is not optimized. Call autoremat.optimize(model, budget) first."
        )
    return max(forwards, key=lambda forward: forward.runner.session.stats.steps)


def _beneath_wrappers(forward: Any) -> Forward | None:
    """Other libraries may since have wrapped it, as accelerate does for autocast."""
    while forward is not None and not isinstance(forward, Forward):
        forward = getattr(forward, "__wrapped__", None)
    return None if forward is None or forward.restored else forward
