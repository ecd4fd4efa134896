"""The public functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from autoremat.budget import Budget, parse_budget
from autoremat.compat import accelerator
from autoremat.compat.stacks import (
    is_compiled,
    is_trainer,
    trained_module,
    unwrapped,
)
from autoremat.errors import BudgetError
from autoremat.plan.plan import Plan
from autoremat.planning import refusal
from autoremat.planning.job import Job
from autoremat.planning.options import Options
from autoremat.run.attachment import Attachment, Site
from autoremat.run.checkpoints import Checkpoints
from autoremat.run.estimate import described, planning_for
from autoremat.run.forward import Forward, site_of
from autoremat.run.session import Session
from autoremat.run.stats import Stats
from autoremat.run.weights import Weights, require_same_model
from autoremat.solve.manual import Manual, Patterns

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

    A module or a trainer is changed in place and returned. For a function, use the function that
    is returned.

    Args:
        model: An `nn.Module`, a function, or a trainer: anything with a `compute_loss` method, all
            of which is then one step.
        budget: A byte count, a size (`"8GiB"`), a share of the unplanned peak (`"50%"`, `0.5`),
            `"min"`, or a saved `Plan` or its path. These bound what the forward and backward passes
            hold above what was held at the call, so weights and optimizer state are outside. A
            total (`"24GiB total"`) bounds all that the process holds on the device, and `"auto"`
            is the total that the device has room for.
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
    new = _attachment(
        model, budget, Manual(keep, recompute), compile=compile, exact=exact, offload=offload
    )
    if (module := trained_module(new.owner)) is not None:
        accelerator.prepare(weight.device for weight in module.parameters())
    site = new.sites[0]
    with contextlib.ExitStack() as undo:
        if site.method is not None:
            if earlier := Attachment.of(new.owner):
                earlier.detach()
                undo.callback(earlier.attach)
            new.attach()
            undo.callback(new.detach)
        if example_inputs is not None or example_kwargs is not None:
            site.within_total(functools.partial(_plan, site), example_inputs, example_kwargs, True)
        undo.pop_all()
    return model if site.method else Forward(site)  # type: ignore[return-value]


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
    optimizer: str | Optimizer = "adamw",
    accumulation: int = 1,
    fsdp_ranks: int = 1,
) -> Plan:
    """The plan that `optimize` would make for these inputs. Nothing is changed.

    With `device`, a name such as `"H100"`, costs are estimated for that device and not measured.
    They are also estimated for a module on the meta device, which needs no memory for its weights.

    `optimizer`, a name or the optimizer itself, and `accumulation`, the batches for each of its
    steps, describe the training loop. They decide what a total or `"auto"` leaves for the step.
    With `fsdp_ranks`, the figures are estimates for one rank of a model that FSDP2 shards by block.
    """
    unattached = _attachment(
        model, budget, Manual(keep, recompute), compile=compile, exact=exact, offload=offload
    )
    examples, job = (example_inputs, example_kwargs), Job(optimizer, accumulation, fsdp_ranks)
    if (
        isinstance(owner := unattached.owner, nn.Module)
        and (manual := unattached.options.manual) is not None
    ):
        manual = dataclasses.replace(manual, sharded=tuple(job.sharded_blocks(owner)))
        unattached.options = dataclasses.replace(unattached.options, manual=manual)
    footprint, headroom = described(
        unattached.owner, unattached.options.budget, examples, device, job
    )
    plan = planning_for(device, unattached, examples, _plan, headroom)
    if footprint.total_bytes and footprint.updating_bytes > footprint.total_bytes:
        raise refusal.of_update(footprint, plan.budget_bytes)
    return dataclasses.replace(plan, footprint=footprint)


def get_plan(model: object) -> Plan:
    """The plan of the latest training call, or of the examples given to `optimize`."""
    site = _attached(model).latest
    plan = site.runner.session.described()
    if plan is None:
        raise ValueError(
            "There is no plan yet. Run a training step, or give optimize() example_inputs."
        )
    return dataclasses.replace(plan, footprint=site.footprint) if site.footprint else plan


def get_stats(model: object) -> Stats:
    """Steps run, plans made, bytes held now, and regions and ops recomputed."""
    sessions = _attached(model).sessions()
    each = (dataclasses.astuple(session.stats) for session in sessions)
    held_bytes = sum(checkpoints.held_bytes() for checkpoints in _in_flight(sessions))
    return dataclasses.replace(Stats(*map(sum, zip(*each, strict=True))), held_bytes=held_bytes)


def clear_checkpoints(model: object) -> None:
    """Drop what unfinished forward passes hold. Their backward passes then raise an error."""
    for checkpoints in _in_flight(_attached(model).sessions()):
        checkpoints.clear()


def restore(model: Model) -> Model:
    """Undo `optimize`, and return the module, the trainer or the original function."""
    if isinstance(model, Forward):
        return model.__wrapped__  # type: ignore[return-value]
    if attachment := Attachment.of(unwrapped(model)):
        attachment.detach()
    return model


def options_in_force(model: nn.Module) -> Options | None:
    """The options that `optimize` gave the model. A share that has become bytes stays so."""
    if (attachment := Attachment.of(model)) is None:
        return None
    if settled_bytes := attachment.latest.runner.session.planner.budget_bytes:
        return dataclasses.replace(attachment.options, budget=Budget("bytes", settled_bytes))
    return attachment.options


def budget_and_plan(budget: BudgetLike) -> tuple[Budget, Plan | None]:
    """Any form of budget, and the saved plan from which it comes if there is one."""
    if isinstance(budget, os.PathLike) or (isinstance(budget, str) and budget.endswith(".json")):
        budget = Plan.load(budget)
    if isinstance(budget, Plan):
        if budget.footprint and budget.footprint.total_bytes:
            return Budget("total", budget.footprint.total_bytes), budget
        return Budget("bytes", budget.budget_bytes), budget
    return parse_budget(budget), None


def as_args(example_inputs: Any) -> tuple[Any, ...]:
    """The positional arguments of a call, from a tuple, a list, one argument alone, or None."""
    if isinstance(example_inputs, tuple | list):
        return tuple(example_inputs)
    return () if example_inputs is None else (example_inputs,)


def _attachment(model: object, budget: BudgetLike, manual: Manual, **techniques: Any) -> Attachment:
    """Check the arguments, and prepare to attach them. The model is not changed yet."""
    techniques["compile"] |= is_compiled(model) and not techniques["exact"]
    model = model.__wrapped__ if isinstance(model, Forward) else unwrapped(model)
    if isinstance(model, type) or not (callable(model) or is_trainer(model)):
        given = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise TypeError(
            "The model must be an nn.Module or a function, or a trainer with a compute_loss "
            f"method, not {given}."
        )
    limit, saved = budget_and_plan(budget)
    options = Options(limit, saved=saved, manual=manual.applied_to(model), **techniques)
    if isinstance(model, nn.Module):
        require_same_model(saved, Weights.of(model))
    return Attachment(model, options)


def _plan(site: Site, inputs: Any, kwargs: Mapping[str, Any] | None) -> Plan:
    try:
        return site.plan(as_args(inputs), dict(kwargs or {}))
    except Exception as error:
        if not isinstance(error, BudgetError):
            error.add_note("Raised while autoremat planned for the example inputs.")
        raise


def _attached(model: object) -> Attachment:
    """The attachment whose budget holds for this model, which may be a part of another."""
    model = unwrapped(model)
    if attachment := Attachment.of(model):
        return attachment
    if isinstance(model, nn.Module) and (site := site_of(model)):
        return site.attachment
    raise ValueError("This model is not optimized. Call autoremat.optimize(model, budget) first.")


def _in_flight(sessions: list[Session]) -> list[Checkpoints]:
    return [checkpoints for session in sessions for checkpoints in list(session.in_flight)]
