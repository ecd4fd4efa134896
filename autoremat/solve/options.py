"""Options: the Pareto-optimal schedules of a few blocks, by time, bytes kept and peaks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from autoremat.solve.drops import Candidate
from autoremat.solve.front import pareto_front
from autoremat.solve.graph import Graph, insert
from autoremat.solve.mincut import convex_hull
from autoremat.solve.polish import Allowance, descend
from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import unplanned

HULL_POINTS = 12
FRONT_POINTS = 48
TRIES_PER_START = 40


@dataclass(frozen=True, slots=True)
class Option:
    """A schedule of a piece. Its peaks leave out the background held as each pass starts."""

    schedule: Schedule
    seconds: float
    kept_bytes: int
    """Held from the end of the piece's forward pass to the start of its backward pass."""
    forward_peak_bytes: int
    backward_peak_bytes: int
    cold: bool
    """Whether it keeps only the piece's inputs, and so can start from them in backward."""

    def beats(self, other: Option) -> bool:
        return (
            self.seconds <= other.seconds
            and self.kept_bytes <= other.kept_bytes
            and self.backward_peak_bytes <= other.backward_peak_bytes
            and self.forward_peak_bytes <= other.forward_peak_bytes
            and self.cold >= other.cold
        )


def make_options(piece: Problem, thorough: bool) -> list[Option]:
    """Min-cuts between keeping and recomputing.

    If `thorough`, also their lower-peaked variants, and the exact front where the piece has one.
    """
    graph = Graph(piece)
    everything = [index for index in range(graph.turn) if graph.ops[index].recomputable]
    cold = _just_in_time(graph, everything)
    cuts = [_just_in_time(graph, ops) for ops in convex_hull(graph, HULL_POINTS)]
    candidates = [cold, *cuts]
    if thorough:
        seen: set[Schedule] = set()
        candidates += [variant for start in candidates for variant in _lower_peaks(start, seen)]
        grain_bytes = cuts[0].profile_bytes[graph.turn] // FRONT_POINTS + 1
        candidates += [_just_in_time(graph, ops) for ops in pareto_front(graph, grain_bytes)]
    return _unbeaten(map(_describe, candidates))


def _just_in_time(graph: Graph, ops: Collection[int]) -> Candidate:
    """Recompute each of `ops` once, right before backward first needs it."""
    due: dict[int, int] = {}
    for index in sorted(ops, reverse=True):
        outputs = graph.ops[index].outputs
        needs = [step for tensor in outputs for step in graph.backward_readers[tensor]]
        needs += [due[i] for tensor in outputs for i in graph.forward_readers[tensor] if i in due]
        if needs:
            due[index] = min(needs)
    insertions = defaultdict(list)
    for index in reversed(due):
        insertions[due[index]].append(index)
    return Candidate(graph, insert(unplanned(graph.problem), insertions))


def _lower_peaks(candidate: Candidate, seen: set[Schedule]) -> Iterator[Candidate]:
    """Variants with ever lower backward peaks, up to one that was `seen` already."""
    turn = candidate.graph.turn
    allowance = Allowance(TRIES_PER_START * len(candidate.schedule))
    min_bytes = max(candidate.profile_bytes[turn:]) // 64 + 1
    lower = descend(candidate, 0, allowance, start=turn, min_bytes=min_bytes)
    for variant in chain([candidate], lower):
        if variant.schedule in seen:
            return
        seen.add(variant.schedule)
        yield variant


def _describe(candidate: Candidate) -> Option:
    turn, profile = candidate.graph.turn, candidate.profile_bytes
    cold = not any(0 < first < turn < last for _, first, last in candidate.simulation.lifetimes)
    peaks = max(profile[:turn]), max(profile[turn:])
    return Option(candidate.schedule, candidate.extra_seconds, profile[turn], *peaks, cold)


def _unbeaten(options: Iterable[Option]) -> list[Option]:
    front: list[Option] = []
    for option in sorted(options, key=lambda o: (o.seconds, o.kept_bytes, len(o.schedule))):
        if not any(other.beats(option) for other in front):
            front = [*(other for other in front if not option.beats(other)), option]
    return front
