"""The one line beside an expert, over whole steps: the loss code and every forward pass included.

    python examples/benchmarks/whole_steps.py [JOB ...] [--rounds N]

The expert is measured first. `optimize(model, budget)` then gets the expert's peak, and "min".
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from jobs import GPU, JOBS, Job
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import autoremat
from autoremat.peak import measure_peak_bytes

DEVICE = torch.device("cuda" if GPU else "cpu")
Loss = Callable[[], Tensor]


class Point(NamedTuple):
    """Both figures are shares of eager's."""

    peak: float
    time: float

    def __str__(self) -> str:
        return f"{self.peak:.1%} {self.time - 1:+.0%}"


class Contender:
    def __init__(self, build: Callable[[], Job], prepare: Callable[[Job], Loss]) -> None:
        torch.manual_seed(0)
        self._job = build()
        self._loss = prepare(self._job)
        self.seconds(), self.seconds()
        self.peak_bytes = measure_peak_bytes(lambda: self._loss().backward(), DEVICE)
        self._job.model.zero_grad()

    def seconds(self) -> float:
        clock = time.perf_counter if GPU else time.process_time
        wait = torch.get_device_module(DEVICE).synchronize
        wait()
        start = clock()
        self._loss().backward()
        wait()
        seconds = clock() - start
        self._job.model.zero_grad()
        return seconds


def by_hand(job: Job) -> Loss:
    for block in job.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return job.expert_loss or job.loss


def one_line(budget: int | str, job: Job) -> Loss:
    for model in (job.model, *job.frozen):
        autoremat.optimize(model, budget)
    return job.loss


def compare(name: str, rounds: int) -> dict[str, Point]:
    """A budget for which there is no plan is left out."""
    build = JOBS[name]
    field = {"eager": Contender(build, lambda job: job.loss), "expert": Contender(build, by_hand)}
    for label, budget in ("there", field["expert"].peak_bytes), ("min", "min"):
        try:
            field[label] = Contender(build, functools.partial(one_line, budget))
        except autoremat.BudgetError:
            continue
    times = [[each.seconds() for each in field.values()] for _ in range(rounds)]
    fastest = dict(zip(field, map(min, zip(*times, strict=True)), strict=True))
    eager_bytes = field["eager"].peak_bytes
    points = {
        label: Point(each.peak_bytes / eager_bytes, fastest[label] / fastest["eager"])
        for label, each in field.items()
    }
    cells = (str(points.get(label, "no plan")) for label in ("expert", "there", "min"))
    print(f"| {name} | {eager_bytes >> 20:,} MiB | {' | '.join(cells)} |", flush=True)
    return points


def summarise(results: list[dict[str, Point]]) -> None:
    print()
    for label, figure, words in ("there", "time", "Step time"), ("min", "peak", "Lowest peak"):
        found = [each for each in results if label in each]
        ratios = [getattr(x[label], figure) / getattr(x["expert"], figure) for x in found]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"{words} against the expert's, geometric mean of {len(ratios)}: {mean:.2f}x.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", default=[*JOBS], help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    if GPU:
        torch.set_default_device(DEVICE)
    print('| Job | Eager | Expert | One line, there | One line, `"min"` |\n|---|---|---|---|---|')
    summarise([compare(name, options.rounds) for name in options.jobs])


if __name__ == "__main__":
    main()
