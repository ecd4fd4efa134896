"""`verify`: runs real training steps with and without a plan, and compares them."""

from __future__ import annotations

import contextlib
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autoremat.api import BudgetLike, get_plan, optimize, restore
from autoremat.budget import format_bytes
from autoremat.capture.tape.rollback import rollback
from autoremat.cli.failure import InputError
from autoremat.cli.terminal import print_table, print_verdict
from autoremat.cli.workload import Workload
from autoremat.compat._torch import tree_leaves, tree_map_only
from autoremat.peak import measure_peak_bytes
from autoremat.plan.report.summary import format_seconds, share

_SINGLE_TOLERANCE = 1e-3
_HALF_TOLERANCE = 5e-2
_NEGLIGIBLE = 1e-2  # of the largest tensor: a gradient that should be zero is all rounding


@dataclass(frozen=True)
class Comparison:
    """Peaks and times are measured, unless their names say otherwise."""

    model: str
    budget_bytes: int
    predicted_peak_bytes: int
    predicted_baseline_peak_bytes: int
    predicted_extra_seconds: float
    predicted_baseline_seconds: float
    peak_bytes: int
    baseline_peak_bytes: int
    seconds: float
    baseline_seconds: float
    differences: dict[str, float]
    tolerance: float

    @property
    def faults(self) -> list[str]:
        differing = [kind for kind, x in self.differences.items() if not x <= self.tolerance]
        over = ["the peak is over the budget"] * (self.peak_bytes > self.budget_bytes)
        return over + [f"the {kind} differ from eager's" for kind in differing]


@dataclass(frozen=True)
class _Run:
    peak_bytes: int
    seconds: float
    results: dict[str, list[Tensor | None]]


def compare(workload: Workload, budget: BudgetLike, steps: int) -> Comparison:
    model, trainer = restore(workload.model), _Trainer(workload)
    with workload.running("run"):
        with contextlib.ExitStack() as undo:
            rollback(undo, model)  # so that eager starts from the same counters and caches
            optimized = optimize(model, budget, **workload.options)
            undo.callback(restore, optimized)
            planned, plan = trainer.run(optimized, steps), get_plan(optimized)
        eager = trainer.run(model, steps)
    halves = (torch.float16, torch.bfloat16)
    dtypes = {workload.autocast, *(x.dtype for x in workload.weights.parameters())}
    return Comparison(
        model=plan.model,
        budget_bytes=plan.budget_bytes,
        predicted_peak_bytes=plan.peak_bytes,
        predicted_baseline_peak_bytes=plan.baseline_peak_bytes,
        predicted_extra_seconds=plan.extra_seconds,
        predicted_baseline_seconds=plan.baseline_seconds,
        peak_bytes=planned.peak_bytes,
        baseline_peak_bytes=eager.peak_bytes,
        seconds=planned.seconds,
        baseline_seconds=eager.seconds,
        differences={k: _difference(planned.results[k], x) for k, x in eager.results.items()},
        tolerance=_SINGLE_TOLERANCE if dtypes.isdisjoint(halves) else _HALF_TOLERANCE,
    )


def print_comparison(found: Comparison) -> None:
    budget, peak = format_bytes(found.budget_bytes), format_bytes(found.peak_bytes)
    agreement = "match eager's to rounding" if any(found.differences.values()) else "equal eager's"
    print_verdict(
        f"{found.model} FAILS at {budget}: {'; '.join(found.faults)}."
        if found.faults
        else f"{found.model} trains in {budget}: it peaks at {peak} (measured), "
        f"and its results {agreement}."
    )
    added = share(found.seconds - found.baseline_seconds, found.baseline_seconds)
    times = format_seconds(found.baseline_seconds), format_seconds(found.seconds)
    predicted = found.predicted_baseline_peak_bytes, found.predicted_peak_bytes
    rows = [
        ("Peak, measured", format_bytes(found.baseline_peak_bytes), peak),
        ("Peak, predicted", *map(format_bytes, predicted)),
        ("Step time, measured", *times),
        ("Added time, measured", "", f"{added:+.1%}"),
        (
            "Added time, predicted",
            "",
            f"{share(found.predicted_extra_seconds, found.predicted_baseline_seconds):+.1%}",
        ),
        *(
            (f"Difference in {kind}, measured", "", f"{x:.2g}")
            for kind, x in found.differences.items()
        ),
    ]
    print_table(("", "Eager", "Planned"), rows, left=0)


class _Trainer:
    """Runs the same step again and again: from the same buffers, inputs and random state."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._weights, self._model = workload, workload.weights, workload.model
        self._buffers = [buffer.clone() for buffer in self._weights.buffers()]
        self._directions: list[Tensor] = []
        self._inputs: Any = None

    def run(self, model: Any, steps: int) -> _Run:
        """The first step warms up, or plans. The second gives the peak, the third the results."""
        self._model = model
        self._reset()
        self._step()
        self._reset()
        peak_bytes = measure_peak_bytes(self._step, self._workload.device)
        self._reset()
        outputs: list[Tensor] = []
        self._step(outputs)
        leaves = [x for x in tree_leaves(self._inputs) if isinstance(x, Tensor) and x.is_leaf]
        results = {
            "outputs": _copies(outputs),
            "gradients": _copies([x.grad for x in (*self._weights.parameters(), *leaves)]),
            "buffers": _copies(list(self._weights.buffers())),
        }
        return _Run(peak_bytes, statistics.median(self._timed() for _ in range(steps)), results)

    def _timed(self) -> float:
        device = self._workload.device
        wait = torch.get_device_module(device).synchronize
        self._reset()
        wait(device)
        start = time.perf_counter()
        self._step()
        wait(device)
        return time.perf_counter() - start

    def _reset(self) -> None:
        self._weights.zero_grad()
        given = self._workload.args, self._workload.kwargs
        self._inputs = tree_map_only(
            Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), given
        )
        for buffer, start in zip(self._weights.buffers(), self._buffers, strict=False):
            buffer.detach().copy_(start)
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)

    def _step(self, kept: list[Tensor] | None = None) -> None:
        """As in a trainer, the outputs are dropped before backward, unless `kept`."""
        args, kwargs = self._inputs
        with self._workload.casting():
            outputs = [
                x for x in tree_leaves(self._model(*args, **kwargs)) if isinstance(x, Tensor)
            ]
        loss = self._loss([x for x in outputs if x.requires_grad])
        if kept is not None:
            kept += outputs
        del outputs
        loss.backward()

    def _loss(self, outputs: Sequence[Tensor]) -> Tensor:
        """The model's own losses, or else a fixed random projection of its outputs."""
        if not outputs:
            raise InputError("Nothing that the model returns requires a gradient.")
        terms = [x for x in outputs if x.ndim == 0]
        if not terms:
            self._directions = self._directions or [torch.randn_like(x) for x in outputs]
            terms = [(x * y).sum() for x, y in zip(outputs, self._directions, strict=True)]
        return sum(terms[1:], terms[0])


def _copies(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if x is None else x.detach().to_dense().to("cpu", copy=True) for x in tensors]


def _difference(found: Sequence[Tensor | None], wanted: Sequence[Tensor | None]) -> float:
    """The largest error in any tensor, as a share of that tensor's largest value."""
    if [getattr(x, "shape", None) for x in found] != [getattr(x, "shape", None) for x in wanted]:
        return 1.0
    pairs = zip(found, wanted, strict=True)
    sizes = [
        _error_and_scale(x, y) for x, y in pairs if x is not None and y is not None and y.numel()
    ]
    floor = _NEGLIGIBLE * max((scale for _, scale in sizes), default=0)
    return max((error / (max(scale, floor) or 1) for error, scale in sizes), default=0.0)


def _error_and_scale(found: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The largest difference and the largest value. An inf or a NaN matches only its like."""
    same = torch.isclose(found, wanted, rtol=0, atol=0, equal_nan=True)
    error = (found * 1.0 - wanted * 1.0).abs().nan_to_num(nan=torch.finfo(torch.float16).max)
    scale = (wanted * 1.0).abs().nan_to_num(nan=0, posinf=0)
    return error.masked_fill(same, 0).max().item(), scale.max().item()
