"""Local search on whole schedules. It can also drop the tensors that no block's options cover."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from autoremat.solve.drops import Drop, Timeline

TRIES_PER_DROP = 5
FREE_TRIMS = 2
"""Rounds of trimming that even the longest schedule gets."""


@dataclass(slots=True)
class Allowance:
    """Work left, in steps simulated. Unlike the clock, it runs out at the same point every time."""

    steps: float

    def spend(self, timeline: Timeline) -> bool:
        self.steps -= len(timeline.schedule)
        return self.steps >= 0


def descend(
    timeline: Timeline,
    target_bytes: int,
    allowance: Allowance,
    *,
    start: int = 0,
    min_bytes: int = 1,
    batch_bytes: int = 0,
) -> Iterator[Timeline]:
    """Ever lower schedules, by the drops that are cheapest for what they take off the peak.

    Only steps from `start` on count. Drops that free `batch_bytes` in all may be made at once.
    """
    height = _height(timeline, start, target_bytes)
    while height and allowance.steps > 0:
        excess = height[0] - target_bytes
        drops = sorted(
            timeline.drops(timeline.profile_bytes.index(height[0], start), min(min_bytes, excess)),
            key=lambda drop: drop.seconds / min(drop.freed_bytes, excess),
        )
        for batch in _batches(drops, min(batch_bytes, excess)):
            if not allowance.spend(timeline):
                return
            lower = timeline.with_drops(batch)
            if (lower_height := _height(lower, start, target_bytes)) < height:
                timeline, height = lower, lower_height
                yield lower
                break
        else:
            return


def _height(timeline: Timeline, start: int, target_bytes: int) -> list[int]:
    return sorted((b for b in timeline.profile_bytes[start:] if b > target_bytes), reverse=True)


def _batches(drops: list[Drop], batch_bytes: int) -> Iterator[list[Drop]]:
    """The best drops that leave each other's sources alone, together; then the best one by one."""
    batch: list[Drop] = []
    dropped: set[int] = set()
    sources: set[int] = set()
    for drop in drops:
        if drop.tensor in dropped or drop.tensor in sources or drop.sources & dropped:
            continue
        batch_bytes -= drop.freed_bytes
        if batch_bytes < 0:
            break
        batch.append(drop)
        dropped.add(drop.tensor)
        sources |= drop.sources
    if len(batch) > 1:
        yield batch
    for drop in drops[:TRIES_PER_DROP]:
        yield [drop]


def trim(timeline: Timeline, budget_bytes: int, allowance: Allowance) -> Timeline:
    """Leave out recomputations that the budget can do without, the slowest first."""
    for done in count():
        if done >= FREE_TRIMS and not allowance.spend(timeline):
            break
        spare, doubtful = _spare_steps(timeline, budget_bytes)
        for steps in [spare] if spare else ({step} for step in doubtful):
            if not spare and not allowance.spend(timeline):
                return timeline
            trimmed = timeline.without(steps)
            if trimmed.peak_bytes <= budget_bytes:
                timeline = trimmed
                break
        else:
            break
    return timeline


def _spare_steps(timeline: Timeline, budget_bytes: int) -> tuple[set[int], list[int]]:
    """Recomputations whose outputs all fit if kept instead, and those that might.

    Leaving an op out also lets its inputs die sooner, which only a simulation settles.
    """
    graph, schedule = timeline.graph, timeline.schedule
    again = (step for step, index in enumerate(schedule) if step > timeline.firsts[index])
    ops = {step: graph.ops[schedule[step]] for step in again if not timeline.is_owed(step)}
    steps = sorted(ops, key=lambda step: -ops[step].seconds)
    profile = np.array(timeline.profile_bytes)
    spare, doubtful = set(), []
    for step in steps:
        gaps = list(timeline.gaps_closed_by_skipping(step))
        for gap, size in gaps:
            profile[gap] += size
        if all(profile[gap].max(initial=0) <= budget_bytes for gap, _ in gaps):
            spare.add(step)
            continue
        for gap, size in gaps:
            profile[gap] -= size
        frees = any(timeline.copy_before(tensor, step)[1] == step for tensor in ops[step].inputs)
        if frees or any(profile[gap].max(initial=0) + size <= budget_bytes for gap, size in gaps):
            doubtful.append(step)
    return spare, doubtful
