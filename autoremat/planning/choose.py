"""Plans one traced graph: picks the variant, and the schedule, that suit the budget."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autoremat.capture.graphs.joint import Joint
from autoremat.cost.costs import Costs
from autoremat.cost.lower import Lowering, Sizes
from autoremat.cost.reserve import current_reserve
from autoremat.errors import Untraceable
from autoremat.ir.step import Loop, Step, evaluator
from autoremat.passes.chunk import in_fewer_chunks
from autoremat.planning.baseline import Baseline
from autoremat.planning.options import Options
from autoremat.planning.planner import Planner
from autoremat.planning.scheduler import Runtime, Scheduled, Scheduler
from autoremat.planning.variants import variants
from autoremat.solve import Problem, Solution, lower_bound_bytes
from autoremat.solve.simulate import simulate, unplanned, unplanned_peak_bytes
from autoremat.solve.timeline import Timeline, highest_bytes

_NEGLIGIBLE = 1.015  # a ratio of times for which no further variant is solved
_CHEAP = 1.04  # a ratio of times that the costly variants are not expected to beat
_WORTH_HALVING = 1.005  # a ratio of times for which fewer chunks are tried
_NOISE = 1.1  # a ratio of measured times that may come from the machine's load alone
_WORTH_SHRINKING = 0.98  # a costlier variant must lower the smallest peak at least to this


@dataclass(frozen=True, kw_only=True)
class Chosen(Scheduled):
    """A variant of a step, with a schedule for it."""

    lowering: Lowering
    problem: Problem
    overhead: float = 1.0
    """The variant's time without recomputation, as a multiple of the plainest variant's."""
    holdable_bytes: float = math.inf
    """How much of the outputs the caller may hold through backward, within the plan's peak."""

    @property
    def slowdown(self) -> float:
        """The time with recomputation, as a multiple of the plainest variant's without."""
        seconds = sum(op.seconds for op in self.problem.ops)
        return self.overhead * (1 + self.solution.extra_seconds / (seconds or 1))


class Chooser:
    """Chooses among the variants of one step, which it costs at one set of input sizes."""

    def __init__(
        self, joint: Joint, sizes: Sizes, costs: Costs, planner: Planner, options: Options
    ) -> None:
        self.sizes, self.costs, self.planner = sizes, costs, planner
        self._eager, self._reserve = Baseline(joint, sizes, costs), current_reserve()
        self._steps = variants(joint, evaluator(sizes), options)
        self._lowerings: list[Lowering] = []
        self._cheap_count: int | None = None
        """How many of them come before the costly ones, once that is known."""
        self._halved: dict[Lowering, Lowering | None] = {}
        self._scheduler = Scheduler(planner, costs, options.offload, Runtime())
        self._baseline_bytes = 0
        self._taken_bytes = 0
        """The most that measuring a kernel has taken, during this choice."""
        self._compiles = options.compile
        planner.exact = options.exact

    def baseline(self, sizes: Sizes) -> Timeline:
        return self._eager.timeline(sizes)

    def choose(self) -> Chosen:
        """The fastest choice that fits the planner's budget as it is now, or else the smallest."""
        self._settle()
        self._scheduler.solve_seconds, self._taken_bytes = 0.0, 0
        choice = self._best()
        if not choice.fits:
            choice = self._without_margins(choice)
        solution = self.planner.stretched(choice.solution, choice.slack_bytes)
        taken_bytes = self._eager.measure(self.planner.measuring_bytes(solution.peak_bytes))
        if self.planner.budget_bytes is None:  # "min" is what the step takes, measuring included
            taken_bytes = max(taken_bytes, self._taken_bytes) + self._reserve.lasting_bytes
            excess_bytes = max(0, taken_bytes - solution.peak_bytes)
            choice = replace(choice, slack_bytes=choice.slack_bytes + excess_bytes)
        solution = replace(solution, solve_seconds=self._scheduler.solve_seconds)
        return replace(choice, solution=solution)

    def unplanned(self, sizes: Sizes, baseline_bytes: int) -> Chosen | None:
        """The choice without recomputation, if that is sure to meet the budget."""
        planner = self.planner
        if self._eager.has_checkpoints or not planner.admits(0, baseline_bytes):
            return None
        plain = next(self._variants())
        if sizes != self.sizes and (self._compiles or not plain.serves(sizes)):
            return None  # compiling one more variant would take longer than it could save
        problem, slack_bytes = plain.at(sizes, current_reserve()), self._eager.slack_bytes(sizes)
        for solution in planner.fitting(problem, [unplanned(problem)], slack_bytes):
            found = self._scheduler.plain(problem, replace(solution, status="optimal"), slack_bytes)
            return self._choice(plain, problem, found)
        eager_bytes = baseline_bytes + self._eager.doubt_bytes(sizes)
        bare = self._bare_choice(sizes) if planner.admits(0, eager_bytes) else None
        return bare if bare and planner.admits(bare.solution.peak_bytes, eager_bytes) else None

    def refit(self, lowering: Lowering, sizes: Sizes, baseline_bytes: int) -> Chosen | None:
        """A variant at other sizes, with a known schedule that fits there, if any does."""
        problem = lowering.at(sizes, current_reserve())
        found = self._scheduler.refit(problem, self._slack_bytes(sizes, baseline_bytes))
        return self._choice(lowering, problem, found) if found else None

    @functools.cached_property
    def leanest(self) -> tuple[Lowering, int]:
        """The variant with the lowest bound on its peak, and that bound."""
        bounds = ((each, lower_bound_bytes(each.problem)) for each in self._variants())
        return min(bounds, key=lambda pair: pair[1])

    def _settle(self) -> None:
        planner, sizes = self.planner, self.sizes
        planner.check_names(self._eager.problem)
        foreseen = planner.foresee(highest_bytes(self.baseline(sizes)))
        if foreseen is not None:
            whole = planner.budget.kind == "share" and planner.budget.amount >= 1
            self._eager.measure(math.inf if whole else planner.measuring_bytes(foreseen))
        self._baseline_bytes = highest_bytes(self.baseline(sizes))
        rounding, doubt_bytes = self.costs.rounding, self._eager.doubt_bytes(sizes)
        planner.settle(self._baseline_bytes, rounding, doubt_bytes)

    def _slack_bytes(self, sizes: Sizes, baseline_bytes: int) -> int:
        """The memory to leave free beside the plan."""
        slack_bytes = self._eager.slack_bytes(sizes)
        if not self._eager.has_checkpoints:
            return slack_bytes
        own_bytes = baseline_bytes + self._eager.rounding_bytes(sizes)
        return max(slack_bytes, self._scheduler.slack_above(own_bytes))

    @functools.cached_property
    def _bare(self) -> Lowering:
        """The plainest variant, without the copies that recomputation would need."""
        step = next(self._variants()).step
        bare = Lowering(step, self.sizes, self.costs, self._reserve, recomputes=False)
        bare.compile()
        self._measure(bare)
        return bare

    def _bare_choice(self, sizes: Sizes) -> Chosen | None:
        """The plainest variant without recomputation, whether or not that fits."""
        if self.planner.manual.recompute or not self._bare.layouts_hold(self.sizes):
            return None
        problem = self._bare.at(sizes, current_reserve())
        schedule, peak_bytes = unplanned(problem), unplanned_peak_bytes(problem)
        solution = Solution(schedule, peak_bytes, 0.0, "optimal", 0.0, 0.0)
        return Chosen(solution, 0, lowering=self._bare, problem=problem)

    def _without_margins(self, smallest: Chosen) -> Chosen:
        """Try the smallest choice again without precautions, before the budget is refused."""
        problem, slack_bytes = smallest.problem, self._eager.slack_bytes(self.sizes)
        solution = self._scheduler.reconsidered(problem, smallest.solution, slack_bytes)
        found = self._scheduler.plain(problem, solution, slack_bytes)
        choice = self._choice(smallest.lowering, problem, found)
        unguarded = replace(smallest, solution=replace(solution, status="feasible"), slack_bytes=0)
        return choice if choice.fits else self._as_eager(unguarded) or choice

    def _as_eager(self, smallest: Chosen) -> Chosen | None:
        """A choice with no safety margin, if eager itself could meet the budget.

        Eager is given the benefit of a caller who holds neither the outputs nor their gradients.
        """
        planner, eager_bytes = self.planner, self._baseline_bytes
        if planner.budget.kind != "share":  # which is of the baseline as it is reported
            eager_bytes -= self._eager.callers_bytes(self.sizes)
        if not planner.admits(0, eager_bytes):
            return None
        choices = list(filter(None, (self._bare_choice(self.sizes), smallest)))
        fitting = (x for x in choices if planner.admits(x.solution.peak_bytes, eager_bytes))
        return next(fitting, None) or next(filter(None, map(self._letting_go, choices)), None)

    def _letting_go(self, choice: Chosen) -> Chosen | None:
        """The choice, if it fits once the caller drops the outputs that backward does not read."""
        problem, budget_bytes = choice.problem, self.planner.budget_bytes or 0
        run = simulate(problem, choice.solution.schedule)
        turn = run.turn
        read = {t for index in choice.solution.schedule[turn:] for t in problem.ops[index].inputs}
        unread_bytes = sum(problem.tensor_bytes[tensor] for tensor in problem.outputs - read)
        backward_bytes = max(run.profile_bytes[turn:], default=0) - unread_bytes
        peak_bytes = max([backward_bytes, *run.profile_bytes[:turn]])
        if peak_bytes > budget_bytes or choice.transfers:
            return None
        read_bytes = sum(problem.tensor_bytes[tensor] for tensor in problem.outputs & read)
        solution = replace(choice.solution, peak_bytes=peak_bytes)
        holdable_bytes = read_bytes + budget_bytes - backward_bytes
        return replace(choice, solution=solution, holdable_bytes=holdable_bytes)

    def _best(self) -> Chosen:
        """A saved plan, or else the fastest choice that fits, or else the smallest.

        Fused kernels are slow to compile, so variants compete on estimates. The winner is then
        compiled, measured and solved again.
        """
        while True:
            fixed = self.planner.budget_bytes is not None
            choice = (
                self._saved()
                or (fixed and (self._measured_unplanned() or self._fastest()))
                or self._smallest()
            )
            if not choice.lowering.compile():
                return choice
            if self._measure(choice.lowering, math.inf):
                choice = self._solve(choice.lowering)
                if choice.fits:
                    return choice

    def _measured_unplanned(self) -> Chosen | None:
        if self.planner.admits(0, self._baseline_bytes) and self._measure(next(self._variants())):
            return self.unplanned(self.sizes, self._baseline_bytes)
        return None

    def _variants(self, only_cheap: bool = False) -> Iterator[Lowering]:
        yield from self._lowerings[: self._cheap_count if only_cheap else None]
        for step in () if only_cheap and self._cheap_count else self._steps:
            if step is None:
                self._cheap_count = len(self._lowerings)
                if only_cheap:
                    return
            # A loop runs its ops a second time in backward, which `keep=` may forbid.
            elif not any(map(self.planner.manual.keeps, _chunked_modules(step))):
                self._lowerings.append(Lowering(step, self.sizes, self.costs, self._reserve))
                yield self._lowerings[-1]

    def _saved(self) -> Chosen | None:
        for lowering in self._variants() if self.planner.saved else ():
            if self.planner.recall(lowering.problem) and self._measure(lowering):
                choice = self._coarsened(self._solve(lowering), saved=True)
                return choice if choice.fits else None
        return None

    def _fastest(self) -> Chosen | None:
        room_bytes = self.planner.room_bytes(self._slack_bytes(self.sizes, self._baseline_bytes))
        assert room_bytes is not None
        best: Chosen | None = None

        def candidates() -> Iterator[Lowering]:
            yield from self._promising(self._variants(only_cheap=True), room_bytes)
            if self._cheap_count and not (best and best.slowdown <= _CHEAP):
                costly = itertools.islice(self._variants(), self._cheap_count, None)
                yield from self._promising(costly, room_bytes)

        for lowering in candidates():
            if best and self._least_overhead(lowering) >= best.slowdown:
                break
            if self._least_bytes(lowering) > room_bytes or not self._measure(lowering):
                continue
            choice = self._coarsened(self._solve(lowering))
            if choice.fits and (best is None or choice.slowdown < best.slowdown):
                best = choice
                if choice.slowdown <= self._overhead(choice.lowering) * _NEGLIGIBLE:
                    break
        return best

    def _coarsened(self, choice: Chosen, saved: bool = False) -> Chosen:
        """Halves the number of chunks for as long as that fits and is faster.

        A `saved` plan's schedule is kept as it is.
        """
        slack_bytes = self._slack_bytes(self.sizes, self._baseline_bytes)
        room_bytes = self.planner.room_bytes(slack_bytes)
        while room_bytes and choice.fits and (coarser := self._coarser(choice.lowering)):
            if self._least_bytes(coarser) > room_bytes or not self._measure(coarser):
                break
            if saved and not self.planner.recall(coarser.problem, slack_bytes):
                break
            if not (other := self._solve(coarser)).fits or other.slowdown >= choice.slowdown:
                break
            choice = other
        return choice

    def _coarser(self, lowering: Lowering) -> Lowering | None:
        """The variant with half as many chunks, unless that would gain next to nothing."""
        if self._compiles or self._overhead(lowering) <= _NEGLIGIBLE:
            return None  # a fused kernel is compiled for one size of chunk
        if lowering not in self._halved:
            step = in_fewer_chunks(lowering.step, evaluator(self.sizes))
            self._halved[lowering] = (
                None if step is None else Lowering(step, self.sizes, self.costs, self._reserve)
            )
        coarser = self._halved[lowering]
        gains = coarser and self._overhead(coarser) * _WORTH_HALVING < self._overhead(lowering)
        return coarser if gains else None

    def _least_overhead(self, lowering: Lowering) -> float:
        while coarser := self._coarser(lowering):
            lowering = coarser
        return self._overhead(lowering)

    def _promising(self, lowerings: Iterator[Lowering], room_bytes: int) -> Iterator[Lowering]:
        """The variants worth solving, in order.

        One that needs recomputation to fit is skipped if the next, which is smaller, is as fast.
        """
        current = next(lowerings, None)
        limit = _NEGLIGIBLE * (self._overhead(current) if current else 1)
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
        """The variant's time as a multiple of the plainest one's.

        It comes from estimates, since the machine's load may change between two timings.
        """
        plain_seconds = self._lowerings[0].estimated_seconds
        return lowering.estimated_seconds / plain_seconds if plain_seconds else 1.0

    def _timed_overhead(self, lowering: Lowering) -> float:
        """`_overhead`, unless the measured times are clearly worse.

        A convolution of one sample, for example, can fall back on a much slower algorithm.
        """
        plain, estimate = self._lowerings[0], self._overhead(lowering)
        if lowering is plain or not (plain.is_timed and lowering.is_timed and plain.seconds):
            return estimate
        return max(estimate, lowering.seconds / plain.seconds / _NOISE)

    def _smallest(self) -> Chosen:
        best: Chosen | None = None
        bounds = {each: lower_bound_bytes(each.problem) for each in self._variants()}
        for lowering in sorted(bounds, key=bounds.__getitem__):
            target_bytes = best.solution.peak_bytes * _WORTH_SHRINKING if best else math.inf
            if bounds[lowering] >= target_bytes or not self._measure(lowering, math.inf):
                continue
            if best and best.fits and lower_bound_bytes(lowering.problem) >= target_bytes:
                continue  # now that its workspace is known
            choice = self._solve(lowering)
            is_first_to_fit = best is None or (choice.fits and not best.fits)
            if is_first_to_fit or choice.solution.peak_bytes < target_bytes:
                best = choice
        if best is None:
            raise Untraceable("a kernel lays out its result otherwise than PyTorch predicts")
        return best

    def _measure(self, lowering: Lowering, limit_bytes: float | None = None) -> bool:
        """Measure the variant's kernels. False if one lays out a result otherwise than traced."""
        taken_bytes = lowering.measure(limit_bytes or self.planner.measuring_bytes())
        self._taken_bytes = max(self._taken_bytes, taken_bytes)
        return lowering.layouts_hold(self.sizes)

    def _solve(self, lowering: Lowering) -> Chosen:
        slack_bytes = self._slack_bytes(self.sizes, self._baseline_bytes)
        found = self._scheduler.solve(lowering.problem, slack_bytes)
        return self._choice(lowering, lowering.problem, found)

    def _choice(self, lowering: Lowering, problem: Problem, found: Scheduled) -> Chosen:
        overhead = self._timed_overhead(lowering)
        return Chosen(**vars(found), lowering=lowering, problem=problem, overhead=overhead)

    def _least_bytes(self, lowering: Lowering) -> int:
        """No schedule of the variant has a lower peak, even with offload."""
        problem = lowering.problem
        return lower_bound_bytes(problem) - self._scheduler.capacity_bytes(problem)


def _chunked_modules(step: Step) -> set[str]:
    loops = (call.func for call in step.calls if isinstance(call.func, Loop))
    return {call.module for loop in loops for call in loop.body.calls}
