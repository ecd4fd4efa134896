"""Large graphs: CP-SAT decides again on a few runs around the peak at a time.

A neighbourhood is the schedule at hand with some steps made optional and some more runs on offer.
To move an op is to offer it elsewhere and free its old step. Memory a little under the budget has a
small, random price. That makes room, so that a later neighbourhood can leave a recomputation out.
"""

from __future__ import annotations

import random
from bisect import bisect_left, bisect_right
from collections import defaultdict
from typing import NamedTuple

from autoremat.solve.drops import Candidate
from autoremat.solve.model import Model, Pressure, Run
from autoremat.solve.refinement import Refinement

_STEP_WORK_SECONDS = 0.05
_LEAST_WORK_SECONDS = 0.02
_FIRST_OFFERS = 30.0
_MOST_OFFERS = 200.0
_SHUFFLE_SHARE = 0.3
_MOST_PULLED = 4
_DEPTHS = (0, 0, 1, 2, 4)


def search_neighbourhoods(
    search: Refinement, budget_bytes: int | None, seconds_per_byte: float
) -> None:
    """Look for a faster plan in the budget, or for `None` a lower floor, while there is work left.

    `seconds_per_byte` is roughly what a byte off the peak is worth.
    """
    graph, plan, rng = search.graph, search.plan, random.Random(0)
    size, idle = _FIRST_OFFERS, 0
    while idle < 2 * len(graph.ops) and not search.is_settled(budget_bytes):
        if search.work_seconds < _LEAST_WORK_SECONDS + search.seconds_to_read(plan):
            return
        target_bytes = plan.peak_bytes if budget_bytes is None else budget_bytes
        aim_bytes = int(min(target_bytes, plan.peak_bytes) * rng.uniform(0.9, 0.98))
        share = 0.5 if plan.peak_bytes > target_bytes else 0.05 * 10 ** rng.uniform(-1, 0.5)
        runs = _Neighbourhood(plan, rng).around_the_peak(aim_bytes, size, seconds_per_byte)
        pressure = Pressure(aim_bytes, share * seconds_per_byte)
        model = Model(graph, runs, max(target_bytes, plan.peak_bytes), pressure)
        answer = search.solve(model, _STEP_WORK_SECONDS)
        size = min(_MOST_OFFERS, size * 1.05) if answer.proved else max(4.0, size * 0.9)
        idle += 1
        if answer.schedule and answer.schedule != plan.schedule:
            plan = Candidate(graph, graph.settled(answer.schedule))
            idle = 0 if search.offer(plan, budget_bytes) else idle


class _Idea(NamedTuple):
    """A way to free memory at one step. Its figures are guesses, for ranking."""

    seconds: float
    freed_bytes: int
    offers: set[tuple[int, int]]
    """Each is a step, and an op that may run just before it."""
    optional: set[int]


class _Neighbourhood:
    def __init__(self, plan: Candidate, rng: random.Random) -> None:
        self._plan, self._graph, self._rng = plan, plan.graph, rng
        self._reruns_from = plan.graph.problem.reruns_from
        self._first_steps = sorted(plan.firsts.values())
        self._offers: set[tuple[int, int]] = set()
        self._optional: set[int] = set()

    def around_the_peak(self, aim_bytes: int, size: float, seconds_per_byte: float) -> list[Run]:
        """About `size` offers, near two steps that are above the aim."""
        plan, rng = self._plan, self._rng
        weights = [float(max(0, held - aim_bytes)) ** 2 + 1e-9 for held in plan.profile_bytes]
        for step in rng.choices(range(len(weights)), weights, k=2):
            if rng.random() < _SHUFFLE_SHARE:
                self._shuffle(step, size / 2)
            else:
                self._relieve(step, size / 2, seconds_per_byte)
        again = [step for step, index in enumerate(plan.schedule) if step > plan.firsts[index]]
        self._optional.update(rng.sample(again, min(int(size / 2), len(again))))
        return self._runs()

    def _shuffle(self, step: int, size: float) -> None:
        """Offer the ops near `step` at a few random places among them."""
        schedule, rng = self._plan.schedule, self._rng
        reach = int(size * rng.uniform(0.15, 0.5)) + 1
        near = range(max(0, step - reach), min(len(schedule), step + reach))
        for spot in rng.sample(near, min(len(near), max(1, round(size / len(near))))):
            for at in near:
                if self._may_run(spot, schedule[at]):
                    self._offers.add((spot, schedule[at]))
                    self._optional.add(at)

    def _relieve(self, step: int, size: float, seconds_per_byte: float) -> None:
        """Offer the likeliest ways not to hold a tensor at `step`, with some noise."""
        plan, rng = self._plan, self._rng
        ideas = [
            idea
            for tensor, first, last in plan.simulation.lifetimes
            if first < step <= last and self._graph.sizes[tensor]
            for idea in (
                self._make_later(step, tensor, last),
                self._read_sooner(step, tensor, last),
            )
            if idea
        ]
        noise_bytes = sum(abs(idea.freed_bytes) for idea in ideas) / (2 * len(ideas) or 1)

        def promise(idea: _Idea) -> float:
            gain = (idea.freed_bytes * seconds_per_byte - idea.seconds) / len(idea.offers) ** 0.5
            return float(gain + rng.gauss(0, noise_bytes * seconds_per_byte))

        enough = len(self._offers) + size
        for idea in sorted(ideas, key=promise, reverse=True):
            if len(self._offers) >= enough:
                break
            self._offers |= idea.offers
            self._optional |= idea.optional

    def _make_later(self, step: int, tensor: int, last: int) -> _Idea | None:
        """Run the tensor's maker when it is next read, or just before one of its inputs dies."""
        plan, graph = self._plan, self._graph
        reads, index = plan.reads[tensor], graph.maker[tensor]
        at = bisect_right(reads, step)
        if at == len(reads) or last == step:
            return None
        before, op = reads[at], graph.ops[index]
        ends = (plan.copy_before(source, before)[1] for source in op.inputs)
        spots = {before, *(e + 1 for e in ends if step < e < before and self._rng.random() < 0.5)}
        offers = {(spot, index) for spot in spots if self._may_run(spot, index)}
        if not offers:
            return None
        made = plan.copy_before(tensor, before)[0]
        unread = not at or reads[at - 1] <= made
        moves = unread and (op.movable or made > plan.firsts[index])
        idea = _Idea(0.0 if moves else op.seconds, graph.sizes[tensor], offers, set())
        idea.optional.update([made] * unread)
        return self._with_ancestors(idea, index, step, before)

    def _with_ancestors(self, idea: _Idea, index: int, step: int, before: int) -> _Idea:
        """Also offer, to some depth, the makers of the op's inputs that are not held at `step`."""
        plan, graph = self._plan, self._graph
        seconds, freed_bytes, offers, optional = idea
        seen: set[int] = set()
        depth = self._rng.choice(_DEPTHS)
        pending = [(source, depth) for source in graph.ops[index].inputs]
        while pending:
            source, depth = pending.pop()
            made, last = plan.copy_before(source, before)
            if source in seen or last > step:
                continue
            seen.add(source)
            maker, reads = graph.maker[source], plan.reads[source]
            if not depth or not self._may_run(before, maker):
                freed_bytes -= graph.sizes[source]
                continue
            offers.add((before, maker))
            if optional and bisect_right(reads, last) - bisect_right(reads, made) == 1:
                optional.add(made)
            else:
                seconds += graph.ops[maker].seconds
            pending += [(earlier, depth - 1) for earlier in graph.ops[maker].inputs]
        return _Idea(seconds, freed_bytes, offers, optional)

    def _read_sooner(self, step: int, tensor: int, last: int) -> _Idea | None:
        """Run the tensor's remaining readers, and what they wait for, before `step`."""
        plan, graph = self._plan, self._graph
        steps = self._with_makers(set(self._reads_between(tensor, step, last)), step)
        if not steps or tensor in graph.results:
            return None
        ops = {plan.schedule[at] for at in steps}
        made = {output for index in ops for output in graph.ops[index].outputs}
        end = len(plan.schedule)
        kept = (t for t in made if not steps.issuperset(self._reads_between(t, step, end)))
        freed_bytes = -sum(graph.sizes[t] for t in {*kept, *(made & graph.results)})
        spot = max(self._window(index).start for index in ops)
        for source in {source for index in ops for source in graph.ops[index].inputs} - made:
            first, end = plan.copy_before(source, step)
            spot = max(spot, first + 1)
            if steps.issuperset(self._reads_between(source, step, end)):
                freed_bytes += graph.sizes[source]
                spot = max([spot, *(at + 1 for at in self._reads_between(source, first, step - 1))])
        if spot > step or not all(self._may_run(spot, index) for index in ops):
            return None
        return _Idea(0.0, freed_bytes, {(spot, index) for index in ops}, steps)

    def _with_makers(self, steps: set[int], start: int) -> set[int]:
        """These steps and those from `start` on that they depend on, or none if they are many."""
        plan, pending = self._plan, list(steps)
        while pending and len(steps) <= _MOST_PULLED:
            at = pending.pop()
            for source in self._graph.ops[plan.schedule[at]].inputs:
                if (made := plan.copy_before(source, at)[0]) >= start and made not in steps:
                    steps.add(made)
                    pending.append(made)
        return set() if pending else steps

    def _reads_between(self, tensor: int, first: int, last: int) -> list[int]:
        reads = self._plan.reads[tensor]
        return reads[bisect_left(reads, first) : bisect_right(reads, last)]

    def _window(self, index: int) -> range:
        """The steps just before which the op may first run, if it is movable."""
        places = self._graph.places[index]
        return range(self._first_steps[places.start], self._first_steps[places.stop - 1] + 2)

    def _may_run(self, step: int, index: int) -> bool:
        op = self._graph.ops[index]
        if op.movable and step in self._window(index):
            return True
        return op.recomputable and step > self._plan.firsts[index] and step >= self._reruns_from

    def _runs(self) -> list[Run]:
        plan, ops, schedule = self._plan, self._graph.ops, self._plan.schedule
        offered: dict[int, list[int]] = defaultdict(list)
        moving = {schedule[step] for step in self._optional if step == plan.firsts[schedule[step]]}
        for step, index in sorted(self._offers):
            if offered[step] or schedule[step : step + 1] != (index,):
                offered[step].append(index)
                if (
                    step <= max(plan.firsts[index], self._reruns_from)
                    or not ops[index].recomputable
                ):
                    moving.add(index)
        moving = {index for index in moving if ops[index].movable}

        def may_be_first(step: int, index: int) -> bool:
            return index in moving and step in self._window(index)

        runs = []
        for step in range(len(schedule) + 1):
            runs += [Run(i, True, may_be_first(step, i), hint=False) for i in offered.get(step, ())]
            for index in schedule[step : step + 1]:
                free = index in moving or (step in self._optional and step > plan.firsts[index])
                runs.append(Run(index, free, may_be_first(step + 1, index)))
        return runs
