"""Plans one traced graph: picks among its variants, and adapts the choice to new input sizes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autoremat.capture.joint import Joint
from autoremat.capture.step import Loop, Step, evaluator
from autoremat.cost.costs import Costs
from autoremat.cost.lower import Lowering, Sizes, unplanned_peak_bytes
from autoremat.cost.rescale import rescaling_slack_bytes
from autoremat.errors import Untraceable
from autoremat.offload.host import link_to_host
from autoremat.offload.transfers import Transfer, peak_with, plan_transfers
from autoremat.options import Options
from autoremat.planner import Planner
from autoremat.reserve import current_reserve
from autoremat.rewrite.variants import variants
from autoremat.solve import Problem, Schedule, Solution, lower_bound_bytes
from autoremat.timeline import Timeline, highest_bytes

_NEGLIGIBLE = 1.015  # a ratio of times for which no further variant is solved
_CREDITS = (1, 0.7, 0.5, 0.25, 0)  # shares of what offload could hide, to count on in turn
_WORTH_SHRINKING = 0.98  # a costlier variant must lower the smallest peak at least to this


@dataclass(frozen=True)
class Choice:
    lowering: Lowering
    problem: Problem
    solution: Solution
    slack_bytes: int
    overhead: float
    """The variant's time without recomputation, as a multiple of the plainest variant's."""
    transfers: tuple[Transfer, ...] = ()
    """The solution's peak is that with these."""

    @property
    def fits(self) -> bool:
        return self.solution.status != "over budget"

    @property
    def slowdown(self) -> float:
        """The time with recomputation, as a multiple of the plainest variant's without."""
        return self.overhead * (1 + self.solution.extra_seconds / (self.lowering.seconds or 1))


class Chooser:
    """The variants of one step, costed at one set of sizes."""

    def __init__(
        self, joint: Joint, sizes: Sizes, costs: Costs, planner: Planner, options: Options
    ) -> None:
        self.eager = Lowering(joint.step, sizes, costs)
        self.sizes, self.costs, self.planner = sizes, costs, planner
        self._lifetimes, self._reserve = joint.lifetimes, current_reserve()
        self._steps = variants(joint, evaluator(sizes), options)
        self._lowerings: list[Lowering] = []
        self._link = link_to_host(costs.device) if options.offload and costs.measures else None
        self._chosen: Choice | None = None
        self._solve_seconds = 0.0

    def baseline(self, sizes: Sizes) -> Timeline:
        return self.eager.eager_timeline(self._lifetimes, sizes)

    def baseline_peak_bytes(self, sizes: Sizes) -> int:
        return highest_bytes(self.baseline(sizes))

    def choose(self, trainable_bytes: int) -> Choice:
        """The fastest choice that fits, or else the smallest."""
        planner, device = self.planner, self.costs.device
        planner.check_names(self.eager.problem)
        foreseen = planner.foresee(self.baseline_peak_bytes(self.sizes), device, trainable_bytes)
        if foreseen is not None:
            self.eager.measure(foreseen)
        planner.settle(self.baseline_peak_bytes(self.sizes), device, trainable_bytes)
        choice = self._best()
        self.eager.measure(planner.budget_bytes or choice.solution.peak_bytes)
        self._chosen = choice
        return replace(choice, solution=replace(choice.solution, solve_seconds=self._solve_seconds))

    def refit(self, sizes: Sizes) -> Choice | None:
        """A choice for other sizes from the schedules found so far, if one of them fits."""
        if (chosen := self._chosen) is None:
            return None
        lowering = chosen.lowering
        problem = lowering.at(sizes, current_reserve())
        slack_bytes = self._slack_bytes(sizes) + rescaling_slack_bytes(problem)
        if chosen.transfers and (
            moved := self._with_transfers(replace(chosen, problem=problem, slack_bytes=slack_bytes))
        ):
            return moved
        solution = self.planner.refit(problem, slack_bytes)
        return (
            Choice(lowering, problem, solution, slack_bytes, chosen.overhead) if solution else None
        )

    def ladder(self) -> list[Schedule]:
        """Schedules for `refit` to pick from, whether the sizes grow or shrink."""
        assert self._chosen is not None
        return self.planner.ladder(self._chosen.problem)

    def _slack_bytes(self, sizes: Sizes) -> int:
        """Taking over a model's own checkpoints must not make its step larger than it was."""
        incoming_bytes, budget_bytes = self.eager.incoming_bytes(sizes), self.planner.budget_bytes
        if budget_bytes is None or not self._lifetimes.dropped:
            return incoming_bytes
        eager_bytes = self.planner.needed_bytes(self.baseline_peak_bytes(sizes))
        return max(incoming_bytes, budget_bytes - eager_bytes)

    def _best(self) -> Choice:
        """Fused kernels are slow to compile, so they compete on estimates until they are chosen."""
        while True:
            fixed = self.planner.budget_bytes is not None
            choice = self._saved() or (fixed and self._fastest()) or self._smallest()
            if not choice.lowering.compile():
                return choice
            if self._measure(choice.lowering, math.inf):
                choice = self._solve(choice.lowering)
                if choice.fits:
                    return choice

    def _variants(self) -> Iterator[Lowering]:
        yield from self._lowerings
        for step in self._steps:
            if any(map(self.planner.manual.keeps, _chunked_modules(step))):
                continue  # loops run their ops a second time in backward
            self._lowerings.append(Lowering(step, self.sizes, self.costs, self._reserve))
            yield self._lowerings[-1]

    def _saved(self) -> Choice | None:
        for lowering in self._variants() if self.planner.saved else ():
            if self.planner.recall(lowering.problem) and self._measure(lowering):
                choice = self._solve(lowering)
                return choice if choice.fits else None
        return None

    def _fastest(self) -> Choice | None:
        room_bytes = self.planner.room_bytes(self._slack_bytes(self.sizes))
        assert room_bytes is not None
        best: Choice | None = None
        for lowering in self._promising(room_bytes):
            if best and self._overhead(lowering) >= best.slowdown:
                break
            bound_bytes = lower_bound_bytes(lowering.problem) - self._capacity_bytes(lowering)
            if bound_bytes > room_bytes or not self._measure(lowering):
                continue
            choice = self._solve(lowering)
            if choice.fits and (best is None or choice.slowdown < best.slowdown):
                best = choice
                if choice.slowdown <= choice.overhead * _NEGLIGIBLE:
                    break
        return best

    def _promising(self, room_bytes: int) -> Iterator[Lowering]:
        """A variant that must recompute is skipped if the next, which needs less, is as fast."""
        lowerings, limit = self._variants(), _NEGLIGIBLE
        current: Lowering | None = next(lowerings)
        while current:
            fits = unplanned_peak_bytes(current.problem) <= room_bytes
            if fits:
                yield current
            following = next(lowerings, None)
            if not following or self._overhead(following) > limit:
                if not fits:
                    yield current
                limit = self._overhead(following or current) * _NEGLIGIBLE
            current = following

    def _overhead(self, lowering: Lowering) -> float:
        """By estimates, since variants are timed one after another and the load may change."""
        plain_seconds = self._lowerings[0].estimated_seconds
        return lowering.estimated_seconds / plain_seconds if plain_seconds else 1.0

    def _smallest(self) -> Choice:
        best: Choice | None = None
        bounds = {each: lower_bound_bytes(each.problem) for each in self._variants()}
        for lowering in sorted(bounds, key=bounds.__getitem__):
            target_bytes = best.solution.peak_bytes * _WORTH_SHRINKING if best else math.inf
            if bounds[lowering] < target_bytes and self._measure(lowering, math.inf):
                choice = self._solve(lowering)
                if (
                    best is None
                    or (choice.fits and not best.fits)
                    or choice.solution.peak_bytes < target_bytes
                ):
                    best = choice
        if best is None:
            raise Untraceable("a kernel lays out its result otherwise than PyTorch predicts")
        return best

    def _measure(self, lowering: Lowering, limit_bytes: float | None = None) -> bool:
        """Whether the variant's kernels then prove to lay out their results as traced."""
        lowering.measure(limit_bytes or self.planner.budget_bytes or math.inf)
        return lowering.layouts_hold()

    def _solve(self, lowering: Lowering) -> Choice:
        """With offload, ask for a looser plan first, and see whether transfers make it fit."""
        credit_bytes = self._capacity_bytes(lowering)
        for share in _CREDITS if credit_bytes else ():
            if choice := self._with_transfers(
                self._recomputing(lowering, int(share * credit_bytes))
            ):
                return choice
        return self._recomputing(lowering)

    def _recomputing(self, lowering: Lowering, credit_bytes: int = 0) -> Choice:
        slack_bytes = self._slack_bytes(self.sizes)
        solution = self.planner.solve(lowering.problem, slack_bytes - credit_bytes)
        self._solve_seconds += solution.solve_seconds
        return Choice(lowering, lowering.problem, solution, slack_bytes, self._overhead(lowering))

    def _capacity_bytes(self, lowering: Lowering) -> int:
        return self._link.capacity_bytes(lowering.problem) if self._link else 0

    def _with_transfers(self, choice: Choice) -> Choice | None:
        assert self._link is not None
        problem, schedule = choice.problem, choice.solution.schedule
        room_bytes = self.planner.room_bytes(choice.slack_bytes)
        transfers = plan_transfers(problem, schedule, self._link, room_bytes)
        peak_bytes = peak_with(problem, schedule, transfers)
        if room_bytes is not None and peak_bytes > room_bytes:
            return None
        solution = replace(choice.solution, peak_bytes=peak_bytes, status="feasible")
        return replace(choice, solution=solution, transfers=transfers)


def _chunked_modules(step: Step) -> set[str]:
    loops = (call.func for call in step.calls if isinstance(call.func, Loop))
    return {call.module for loop in loops for call in loop.body.calls}
