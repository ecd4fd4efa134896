"""Trains stock models with and without a plan, and prints a table of docs/benchmarks.md.

PYTHONPATH=examples python examples/benchmarks/models.py [NAME ...]
"""

from __future__ import annotations

import random
import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import autoremat
from autoremat.peak import measure_peak_bytes
from benchmarks import zoo

STEPS = 2


@dataclass
class Run:
    """For each step: what was measured, and the plan if there is one."""

    peaks_bytes: list[int]
    plans: list[autoremat.Plan]
    observed: list[Tensor]


def train(name: str, budget: int | str | None = None) -> Run:
    workload = zoo.load(name)
    model, run = workload.model, Run([], [], [])
    if budget is not None:
        autoremat.optimize(model, budget, exact=True)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1)
    for _ in range(STEPS):
        model.zero_grad()
        states = np.random.get_state(), torch.get_rng_state()
        run.peaks_bytes.append(measure_peak_bytes(lambda: run.observed.append(workload.step())))
        run.observed += [p.grad for p in model.parameters() if p.grad is not None]
        run.observed += [*(buffer.clone() for buffer in model.buffers()), torch.get_rng_state()]
        if budget is not None:
            run.plans.append(autoremat.get_plan(model))
    if run.plans and run.plans[-1].capture == "recorded":  # a new path has no plan until it ends
        np.random.set_state(states[0])
        torch.set_rng_state(states[1])
        model.zero_grad()
        run.peaks_bytes.append(measure_peak_bytes(workload.step))
        run.plans.append(autoremat.get_plan(model))
    return run


@dataclass
class Row:
    name: str
    eager: Run
    planned: Run
    at_half: bool
    """Whether the budget was half of eager's measured peak, or else "min"."""

    @classmethod
    def of(cls, name: str) -> Row:
        eager = train(name)
        try:
            return cls(name, eager, train(name, max(eager.peaks_bytes) // 2), True)
        except autoremat.BudgetError:
            return cls(name, eager, train(name, "min"), False)

    @property
    def equal(self) -> bool:
        ours, theirs = self.planned.observed, self.eager.observed
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))

    @property
    def in_budget(self) -> bool:
        steps = zip(self.planned.peaks_bytes, self.planned.plans, strict=True)
        return all(peak_bytes <= plan.budget_bytes for peak_bytes, plan in steps)

    @property
    def prediction_error(self) -> float:
        return self.planned.plans[-1].peak_bytes / self.planned.peaks_bytes[-1] - 1

    def __str__(self) -> str:
        eager_bytes, plan = max(self.eager.peaks_bytes), self.planned.plans[-1]
        cells = [
            self.name,
            plan.capture,
            f"{eager_bytes / 2**20:.1f}",
            "50%" if self.at_half else '`"min"`',
            f"{max(self.planned.peaks_bytes) / eager_bytes:.1%}",
            f"{self.prediction_error:z.1%}",
            f"{plan.extra_seconds / plan.baseline_seconds:+.0%}",
            "yes" if self.in_budget else "NO",
            "yes" if self.equal else "NO",
        ]
        return f"| {' | '.join(cells)} |"


HEADER = [
    "Model", "Capture", "Eager, MiB", "Budget", "Highest step", "Prediction",
    "Recomputation", "In budget", "Bit-equal",
]  # fmt: skip

if __name__ == "__main__":
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    for name in sys.argv[1:] or zoo.NAMES:
        print(Row.of(name), flush=True)
