"""Local search on whole schedules. It can also drop the tensors that no block's options cover."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from autoremat.solve.drops import Candidate, Drop

TRIES_PER_DROP = 5
FREE_TRIMS = 2
"""Rounds of trimming that even the longest schedule gets."""


@dataclass(slots=True)
class Allowance:
    """Work left, in steps simulated. Unlike the clock, it runs out at the same point every time."""

    steps: float

    def spend(self, candidate: Candidate) -> bool:
        self.steps -= len(candidate.schedule)
        return self.steps >= 0


def descend(
    candidate: Candidate,
    target_bytes: int,
    allowance: Allowance,
    *,
    start: int = 0,
    min_bytes: int = 1,
    batch_bytes: int = 0,
) -> Iterator[Candidate]:
    """Ever lower schedules, by the drops that are cheapest for what they take off the peak.

    Only steps from `start` on count. Drops that free `batch_bytes` in all may be made at once.
    """
    height = _height(candidate, start, target_bytes)
    while height and allowance.steps > 0:
        excess = height[0] - target_bytes
        drops = sorted(
            candidate.drops(
                candidate.profile_bytes.index(height[0], start), min(min_bytes, excess)
            ),
            key=lambda drop: drop.seconds / min(drop.freed_bytes, excess),
        )
        for batch in _batches(drops, min(batch_bytes, excess)):
            if not allowance.spend(candidate):
                return
            lower = candidate.with_drops(batch)
            if (lower_height := _height(lower, start, target_bytes)) < height:
                candidate, height = lower, lower_height
                yield lower
                break
        else:
            return


def _height(candidate: Candidate, start: int, target_bytes: int) -> list[int]:
    return sorted((b for b in candidate.profile_bytes[start:] if b > target_bytes), reverse=True)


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


def trim(candidate: Candidate, budget_bytes: int, allowance: Allowance) -> Candidate:
    """Leave out recomputations that the budget can do without, the slowest first."""
    for done in count():
        if done >= FREE_TRIMS and not allowance.spend(candidate):
            break
        spare, doubtful = _spare_steps(candidate, budget_bytes)
        for steps in [spare] if spare else ({step} for step in doubtful):
            if not spare and not allowance.spend(candidate):
                return candidate
            trimmed = candidate.without(steps)
            if trimmed.peak_bytes <= budget_bytes:
                candidate = trimmed
                break
        else:
            break
    return candidate


def _spare_steps(candidate: Candidate, budget_bytes: int) -> tuple[set[int], list[int]]:
    """Recomputations whose outputs all fit if kept instead, and those that might.

    Leaving an op out also lets its inputs die sooner, which only a simulation settles.
    """
    graph, schedule = candidate.graph, candidate.schedule
    again = (step for step, index in enumerate(schedule) if step > candidate.firsts[index])
    ops = {step: graph.ops[schedule[step]] for step in again if not candidate.is_owed(step)}
    steps = sorted(ops, key=lambda step: -ops[step].seconds)
    profile = np.array(candidate.profile_bytes)
    spare, doubtful = set(), []
    for step in steps:
        gaps = list(candidate.gaps_closed_by_skipping(step))
        for gap, size in gaps:
            profile[gap] += size
        if all(profile[gap].max(initial=0) <= budget_bytes for gap, _ in gaps):
            spare.add(step)
            continue
        for gap, size in gaps:
            profile[gap] -= size
        frees = any(candidate.copy_before(tensor, step)[1] == step for tensor in ops[step].inputs)
        if frees or any(profile[gap].max(initial=0) + size <= budget_bytes for gap, size in gaps):
            doubtful.append(step)
    return spare, doubtful
