"""autoremat beside its peers: the time added at the same measured peak, and the lowest peak.

    python examples/benchmarks/compare.py [WORKLOAD ...] [--compile] [--plot FILE]

Each peer is measured first, and its peak becomes autoremat's budget. Times are the fastest of
interleaved rounds, so that a noisy machine disturbs all contenders alike.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import peers
import torch
from workloads import WORKLOADS, Workload, load

import autoremat

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EAGER_PEERS = {
    "checkpoint, half the blocks": functools.partial(peers.blocks, share=0.5),
    "checkpoint, every block": functools.partial(peers.blocks, share=1.0),
    "selective, every block": functools.partial(peers.blocks, share=1.0, selective=True),
}
COMPILED_PEERS = {
    "compiled, budget 0.5": functools.partial(peers.compiled, budget=0.5),
    "compiled, every block": functools.partial(peers.compiled_blocks, selective=False),
    "compiled, selective": functools.partial(peers.compiled_blocks, selective=True),
}


class Point(NamedTuple):
    """Both figures are shares of eager's."""

    peak: float
    added_time: float

    def __str__(self) -> str:
        return f"{self.peak:.1%}, {self.added_time:+.1%}"


@dataclass
class Result:
    theirs: dict[str, Point]
    ours: dict[str, Point]
    floor: Point
    loose: Point


class Contender:
    def __init__(self, workload: Workload, model: Callable[..., Any]) -> None:
        self.seconds = functools.partial(workload.seconds, model)
        self.seconds(), self.seconds()
        self.peak_bytes = workload.peak_bytes(model)


def against(eager: Contender, others: list[Contender], rounds: int) -> list[Point]:
    times = [[each.seconds() for each in (eager, *others)] for _ in range(rounds)]
    base, *fastest = map(min, zip(*times, strict=True))
    pairs = zip(others, fastest, strict=True)
    return [Point(each.peak_bytes / eager.peak_bytes, time / base - 1) for each, time in pairs]


def compare(name: str, compiled: bool, rounds: int) -> Result:
    def planned(budget: int | str) -> Contender:
        workload = load(WORKLOADS[name], DEVICE)
        return Contender(workload, autoremat.optimize(workload.model, budget, compile=compiled))

    plain = load(WORKLOADS[name], DEVICE)
    eager, theirs, ours = Contender(plain, plain.model), {}, {}
    for label, peer in (COMPILED_PEERS if compiled else EAGER_PEERS).items():
        workload = load(WORKLOADS[name], DEVICE)
        with peer(workload) as model:
            rival = Contender(workload, model)
            theirs[label], ours[label] = against(eager, [rival, planned(rival.peak_bytes)], rounds)
        print(f"| {name} | {label} | {theirs[label]} | {ours[label]} |", flush=True)
    floor, loose = against(eager, [planned("min"), planned(2 * eager.peak_bytes)], rounds)
    print(f'| {name} | `"min"`, of {eager.peak_bytes >> 20:,} MiB | | {floor} |')
    print(f"| {name} | twice eager's peak | | {loose} |", flush=True)
    return Result(theirs, ours, floor, loose)


def summarise(results: list[Result]) -> None:
    theirs = sum(point.added_time for result in results for point in result.theirs.values())
    ours = sum(point.added_time for result in results for point in result.ours.values())
    floors = [result.floor.peak / min(result.theirs.values()).peak for result in results]
    print(f"\nAdded time, summed: peers {theirs:+.0%}, autoremat {ours:+.0%}.")
    print(
        f"Lowest peak against the peers', geometric mean: {statistics.geometric_mean(floors):.2f}x."
    )


def plot(results: dict[str, Result], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure((10, 2.9 * -(-len(results) // 3)), layout="constrained")
    for number, (name, result) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(-(-len(results) // 3), 3, number, title=name, xlim=(0, 1.05))
        axes.axhline(0, color="0.8", linewidth=1)
        curve = sorted([result.floor, *result.ours.values(), result.loose])
        axes.plot(*zip(*curve, strict=True), "o-", label="autoremat")
        for (label, point), marker in zip(result.theirs.items(), "s^D", strict=True):
            axes.plot(*point, marker, label=label)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.supxlabel("peak, as a share of eager's")
    figure.supylabel("added time")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=[*WORKLOADS], help=", ".join(WORKLOADS))
    parser.add_argument("--compile", action="store_true", help="compare with torch.compile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path, help="draw the curves into this image")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    print("| Model | Peer | Peer's peak, time | autoremat's peak, time |\n|---|---|---|---|")
    results = {name: compare(name, options.compile, options.rounds) for name in options.workloads}
    summarise(list(results.values()))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
