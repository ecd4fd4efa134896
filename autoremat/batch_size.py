"""The largest batch that fits a budget.

The floor of a step, its lowest planned peak, is nearly a straight line in the batch size. A few
secant steps on it come close to the answer. The budget itself is then planned for on both sides of
that guess, so that the answer is exactly what `optimize` accepts, and one more is what it refuses.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoremat.api import analyze
from autoremat.budget import parse_budget
from autoremat.capture.weightless import has_no_weights
from autoremat.compat._torch import tree_leaves, tree_map_only
from autoremat.compat.gradient_hooks import accumulating
from autoremat.compat.stacks import unwrapped
from autoremat.errors import BudgetError
from autoremat.plan.plan import Plan
from autoremat.planning.job import Job
from autoremat.run.estimate import described

_OF_THE_JOB = "optimizer", "accumulation", "fsdp_ranks"
_MOST_SECANT_STEPS = 8
_NEAR = 0.1  # of a size: closer guesses differ by noise, and give no useful slope
_ROUGHNESS = 0.01  # how far the floor strays from its line, as chunks and rounding change
_MOST_OVERSHOOT = 4  # no size is tried that may need more budgets than this, as its kernels run


def max_batch_size(
    model: object,
    budget: float | str,
    example_inputs: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    batch_dim: int = 0,
    device: str | None = None,
    **options: Any,
) -> int:
    """The largest batch for which `optimize` finds a plan in `budget`. Nothing is changed.

    Args:
        model: As for `optimize`.
        budget: A size, a total or `"auto"`. A share is one of the example batch's unplanned peak.
        example_inputs: A batch of any size, whose samples are repeated to make other sizes. Tensors
            that differ from the first in their size along `batch_dim` are passed as they are.
        example_kwargs: Keyword arguments, which are resized likewise.
        batch_dim: The dimension that counts samples.
        device: As for `analyze`: a name such as `"H100"` to estimate for.
        options: Those of `analyze`, such as `exact`, `optimizer` and `accumulation`.

    Raises:
        BudgetError: Not even one sample fits.
    """
    examples = example_inputs, example_kwargs
    size, _ = largest_batch(model, budget, *examples, batch_dim, device, options)
    return size


def largest_batch(
    model: object,
    budget: float | str,
    example_inputs: Any,
    example_kwargs: Mapping[str, Any] | None,
    batch_dim: int,
    device: str | None,
    options: Mapping[str, Any],
    most: int = sys.maxsize,
) -> tuple[int, Plan]:
    """`max_batch_size`, with the plan for that size. No size above `most` is tried."""
    wanted = parse_budget(budget)
    if wanted.kind == "min":
        raise ValueError('Every batch fits the budget "min". Give a size, such as "8GiB".')
    examples = example_inputs, example_kwargs
    first = _first_batched(examples, batch_dim)
    first_size = first.shape[batch_dim]
    hollow = bool(device) or has_no_weights(model, examples)

    @functools.cache
    def attempt(size: int, limit: float | str) -> Plan | BudgetError:
        gc.collect()  # the last trace is full of cycles, and may hold a large batch
        inputs = _resized(examples, batch_dim, size, hollow)
        try:
            return analyze(model, limit, *inputs, device=device, **options)
        except BudgetError as refusal:
            return refusal.with_traceback(None)

    job = Job(**{key: options[key] for key in _OF_THE_JOB if key in options})
    footprint, _ = described(unwrapped(model), wanted, examples, device, job)

    def floor(size: int) -> Plan:
        """Under a total, the inputs are part of what grows with the batch."""
        if not wanted.is_total:
            return _accepted(attempt(size, "min"))
        with accumulating(lambda _: job.holds_gradients):
            plan = _accepted(attempt(size, "min"))
        assert plan.footprint is not None
        return replace(plan, budget_bytes=plan.budget_bytes + plan.footprint.other_bytes)

    if footprint.total_bytes:
        budget_bytes = max(1, footprint.total_bytes - footprint.held_bytes + footprint.other_bytes)
        limit = budget if footprint.updating_bytes <= footprint.total_bytes else None
    else:
        unit_bytes = floor(first_size).baseline_peak_bytes if wanted.kind == "share" else 1
        budget_bytes = int(wanted.amount * unit_bytes)
        limit = f"{budget_bytes}B"
    guess = _secant_guess(floor, budget_bytes, first_size, most) if limit else 1
    limit = limit or budget
    size = _last_accepted(lambda n: n <= most and isinstance(attempt(n, limit), Plan), guess)
    return size, _accepted(attempt(max(size, 1), limit))


def _accepted(outcome: Plan | BudgetError) -> Plan:
    if isinstance(outcome, BudgetError):
        raise outcome
    return outcome


def _secant_guess(floor: Callable[[int], Plan], budget_bytes: int, size: int, most: int) -> int:
    """About where the floor crosses the budget. The first line runs through the origin."""
    last_size = last_bytes = 0
    for _ in range(_MOST_SECANT_STEPS):
        plan = floor(size)
        if last_size and floor(last_size).problem.tensor_bytes == plan.problem.tensor_bytes:
            raise ValueError("This step's memory does not depend on the size of the batch.")
        spare_bytes = budget_bytes - plan.budget_bytes
        slope = (plan.budget_bytes - last_bytes) / (size - last_size)
        reach = size * _MOST_OVERSHOOT * budget_bytes / plan.budget_bytes
        if slope > 0:
            guess = max(1, int(min(size + spare_bytes / slope, reach)))
        else:  # weight gradients hold the peak at both sizes
            guess = int(reach) if spare_bytes >= 0 else 1
        guess = min(guess, most)
        if abs(guess - size) <= max(1, _NEAR * size):
            if last_size:
                return guess
            guess = size // 2 or 2  # one point gives no slope
        last_size, last_bytes, size = size, plan.budget_bytes, guess
    return size


def _last_accepted(accepts: Callable[[int], bool], guess: int) -> int:
    """Gallop away from `guess` until the answer is enclosed, then bisect. Zero if there is none."""
    low, high, stride = guess, guess + 1, max(1, int(_ROUGHNESS * guess))
    while low and not accepts(low):
        low, high, stride = max(low - stride, min(low - 1, 1)), low, 2 * stride
    while accepts(high):
        low, high, stride = high, high + stride, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if accepts(middle) else (low, middle)
    return low


def _first_batched(examples: Any, dim: int) -> Tensor:
    for leaf in tree_leaves(examples):
        if isinstance(leaf, Tensor) and -leaf.ndim <= dim < leaf.ndim and leaf.shape[dim]:
            return leaf
    raise ValueError(f"No example input is a tensor with samples along dimension {dim}.")


def _resized(examples: Any, dim: int, size: int, hollow: bool) -> Any:
    """The examples with `size` samples. If `hollow`, floating-point ones are meta tensors."""
    given_size = _first_batched(examples, dim).shape[dim]

    def resize(tensor: Tensor) -> Tensor:
        if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != given_size:
            return tensor
        source = tensor.detach().to("meta" if hollow and tensor.is_floating_point() else None)
        rows = torch.arange(size, device=source.device) % given_size
        return source[(slice(None),) * (dim % tensor.ndim) + (rows,)].requires_grad_(
            tensor.requires_grad
        )

    return tree_map_only(Tensor, resize, examples)
