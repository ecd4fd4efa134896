"""Shares a budget among the graphs of a step, and plans each within its part.

Every graph keeps the same share of what it would save unplanned, so each gives up its cheapest
tensors first. Equal calls of one graph, as the layers of a stack are, get one plan.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from autoremat.capture.checksums import CHECKSUM_BYTES
from autoremat.cost.reserve import Reserve, reserving
from autoremat.errors import BudgetError, Untraceable
from autoremat.ir.step import evaluator
from autoremat.plan.plan import Plan
from autoremat.run.programs import Prepared
from autoremat.run.recorded.fit import Fit
from autoremat.run.segments.outer import Outer
from autoremat.run.segments.survey import Visit
from autoremat.run.session import Session
from autoremat.solve.simulate import simulate

_RETREATS = (0.97, 0.85, 0.6, 0.3, 0)  # of the share that the estimates allow, to try in turn
_ROOMY = 0.6  # of the largest share: at least so much is worth keeping for room to work in
_SMALL_BYTES = 128 << 10  # so little is kept whatever the share


class Allotment(NamedTuple):
    """The plan of one call of a graph, and the memory that it is given."""

    prepared: Prepared
    reserve: Reserve
    output_bytes: int
    """The part of `reserve` that is for the graph's outputs, which a rerun makes a second time."""
    sheds: bool
    """Whether it keeps only its inputs, and runs its forward pass again in the backward pass."""
    held_bytes: int
    """What the graph holds between its forward pass and its backward pass."""
    needed_bytes: int
    """The peak while the graph runs, margins included."""


@dataclass(frozen=True)
class Division:
    """A budget as divided among the graphs of one step."""

    plan: Plan
    budget_bytes: int
    """The budget that was divided. Under "min", `plan` may name a larger one, since it also has to
    cover the recorded steps that come first."""
    visits: list[Visit]
    allotments: dict[Visit, Allotment]
    saved_bytes: dict[Visit, int]
    """What each graph would save unplanned."""
    counted_bytes: int
    """`GraphCalls.counted_bytes` at the end of the survey."""
    spare_bytes: int
    """By how much a later pass's `counted_bytes` may exceed the survey's at the same point."""
    reserve: Reserve
    """The memory that the survey left free for the caller's work on deferred logits."""


class Divider:
    """Divides any budget among the graphs that one survey found. They plan in `session`."""

    def __init__(self, session: Session, fit: Fit, visits: list[Visit], counted_bytes: int) -> None:
        self._session, self._fit = session, fit
        self._visits, self._counted_bytes = visits, counted_bytes
        step, problem = fit.step, fit.step.eager
        gradients = set(problem.results) - problem.outputs
        idle_bytes = step.weights.trainable_bytes - sum(problem.tensor_bytes[t] for t in gradients)
        # Layers that this pass skipped may run in another, with their activations and gradients.
        self._spare_bytes = (
            counted_bytes * max(0, idle_bytes) // max(1, step.weights.trainable_bytes)
        )
        self._spare_bytes *= 2
        reserved_bytes = problem.reserved_bytes + self._spare_bytes + max(0, idle_bytes)
        reserved_bytes += sum(fit.sizes[slot] for slot in step.ending.dropped)
        reserved_bytes += step.incoming_bytes(problem)
        problem = fit.reserve.added_to(replace(problem, reserved_bytes=reserved_bytes))
        traced = [visit for visit in visits if visit.graph is not None]
        self._outer = Outer(fit, traced, step.costs.rounding.at_largest(problem))
        self._places = self._outer.places

    def divide(self, budget_bytes: int | None) -> Division | None:
        """A plan for each graph, or None if they do not fit. With no budget, the lowest peak."""
        if not self._places:
            return None
        is_floor = budget_bytes is None
        with self._session.planning(), contextlib.suppress(Untraceable):
            budget_bytes = budget_bytes or self._floor_bytes()
            self._session.planner.budget_bytes = budget_bytes
            for share in self._shares():
                with contextlib.suppress(BudgetError):
                    allotments = self._allotments(share)
                    if (peak_bytes := self._peak_bytes(allotments)) <= budget_bytes:
                        return self._division(allotments, peak_bytes, budget_bytes, is_floor)
        return None

    def _floor_bytes(self) -> int:
        planner = self._session.planner
        planner.budget_bytes = None
        allotments = {visit: self._allotment(visit, 0, None) for visit in self._places}
        return planner.needed_bytes(self._peak_bytes(allotments))

    def _shares(self) -> Iterator[float]:
        """The shares of their saved tensors that the graphs may keep, in the order to try them.

        The first is the largest that should fit, going by the sizes on the tape. The last is 0.
        """
        share, roomy = self._estimated_share(False), self._estimated_share(True)
        share = roomy if roomy >= _ROOMY * share else share
        yield from dict.fromkeys(min(1.0, max(0.0, share * x)) for x in _RETREATS)

    def _estimated_share(self, is_roomy: bool) -> float:
        """The largest share of its saved tensors that every graph can keep.

        With `is_roomy`, there is also room for a graph to recompute at once all that it dropped.
        """
        room_bytes = self._session.planner.room_bytes() or 0
        held = self._held_at({visit: place.saved_bytes for visit, place in self._places.items()})
        moments = [(level, held[op]) for op, level in self._outer.gaps.items()]
        for visit, place in self._places.items():
            level = place.outside_bytes + place.working_bytes + _boundary_bytes(visit)
            whole, scaled = (place.saved_bytes, 0) if is_roomy else (0, place.saved_bytes)
            if held[place.first_op] + scaled:
                moments.append((level + whole, held[place.first_op] + scaled))
        return min((room_bytes - level) / max(1, nbytes) for level, nbytes in moments)

    def _held_at(self, kept: dict[Visit, int]) -> list[int]:
        """For each op, what is kept by the graphs that started earlier and are not yet done."""
        change = [0] * (len(self._fit.step.eager.ops) + 1)
        for visit, place in self._places.items():
            change[place.first_op + 1] += kept[visit]
            change[place.last_op + 1] -= kept[visit]
        return list(accumulate(change))

    def _allotments(self, share: float) -> dict[Visit, Allotment]:
        kept = {
            visit: max(int(share * place.saved_bytes), min(place.saved_bytes, _SMALL_BYTES))
            for visit, place in self._places.items()
        }
        if not share:  # what is left is their copies of inputs, which only a plan tells
            kept = {visit: self._allotment(visit, 0, None).held_bytes for visit in kept}
        groups: dict[Hashable, list[Visit]] = {}
        for visit in self._places:
            groups.setdefault((visit.graph, visit.usage, *visit.sizes.values()), []).append(visit)
        allotments: dict[Visit, Allotment] = {}
        for group in groups.values():
            held = self._held_at(kept)
            places = map(self._places.__getitem__, group)
            beside_bytes = max(place.outside_bytes + held[place.first_op] for place in places)
            allotment = self._allotment(group[0], beside_bytes, kept[group[0]] if share else None)
            allotments |= dict.fromkeys(group, allotment)
            kept |= dict.fromkeys(group, allotment.held_bytes)
        return allotments

    def _allotment(self, visit: Visit, beside_bytes: int, kept_bytes: int | None) -> Allotment:
        """Plans a graph to keep `kept_bytes`, while the rest of the step holds `beside_bytes`.

        It keeps only its inputs if `kept_bytes` is None, or is too little for any plan.
        """
        beside_bytes += sum(visit.output_bytes.values())
        if kept_bytes is not None:
            is_whole = kept_bytes >= self._places[visit].saved_bytes
            free_bytes = (self._session.planner.room_bytes() or 0) - beside_bytes
            turn_bytes = 0 if is_whole else free_bytes - kept_bytes - _boundary_bytes(visit)
            with contextlib.suppress(BudgetError):
                return self._planned(visit, Reserve(max(0, turn_bytes), beside_bytes), False)
        return self._planned(visit, Reserve(0, beside_bytes), True)

    def _planned(self, visit: Visit, reserve: Reserve, sheds: bool) -> Allotment:
        assert visit.graph is not None
        with reserving(reserve):
            prepared = visit.graph.programs(visit.usage, visit.inputs).at(visit.sizes, True)
        plan, beside_bytes = prepared.plan, reserve.lasting_bytes
        problem = Reserve(-reserve.turn_bytes).added_to(plan.problem)
        run = simulate(problem, plan.schedule)
        crossing = {t for t, first, last in run.lifetimes if first < run.turn <= last}
        sizes = self._fit.step.costs.rounding.at_largest(problem).tensor_bytes
        kept_bytes = sum(sizes[t] for t in crossing.difference(problem.results))
        margin_bytes = plan.budget_bytes - prepared.spare_bytes - plan.peak_bytes
        # The simulator does not know of transfers to the host, and the plan's peak does.
        turn_bytes = plan.peak_bytes + margin_bytes - reserve.turn_bytes
        kept_bytes = min(kept_bytes, turn_bytes - problem.reserved_bytes)
        inputs_bytes = CHECKSUM_BYTES * len(visit.graph.step.inputs)
        held_bytes = problem.reserved_bytes - beside_bytes + inputs_bytes
        held_bytes += 0 if sheds else kept_bytes
        needed_bytes = min(run.peak_bytes, plan.peak_bytes) - beside_bytes + margin_bytes
        output_bytes = sum(visit.output_bytes.values())
        needed_bytes += output_bytes
        return Allotment(prepared, reserve, output_bytes, sheds, held_bytes, needed_bytes)

    def _peak_bytes(self, allotments: dict[Visit, Allotment]) -> int:
        """The smallest budget in which the step runs with these allotments."""
        held = self._held_at({visit: each.held_bytes for visit, each in allotments.items()})
        in_gaps = max(level + held[op] for op, level in self._outer.gaps.items())
        in_graphs = (
            place.outside_bytes + held[place.first_op] + allotments[visit].needed_bytes
            for visit, place in self._places.items()
        )
        return max(self._session.planner.needed_bytes(in_gaps), *in_graphs)

    def _division(
        self, allotments: dict[Visit, Allotment], peak_bytes: int, budget_bytes: int, is_floor: bool
    ) -> Division:
        fit, plans = self._fit, [each.prepared.plan for each in allotments.values()]
        shed = (each.prepared.plan.problem for each in allotments.values() if each.sheds)
        rerun_seconds = sum(op.seconds for problem in shed for op in problem.ops if op.forward)
        codes = enumerate(dict.fromkeys(plan.code for plan in plans), start=1)
        note = f"{len(plans)} calls of traced graphs run without the tape, between eager gaps."
        own_notes = (note for plan in plans for note in plan.notes)
        plan = replace(
            fit.plan,
            budget_bytes=max(budget_bytes, self._fit.plan.budget_bytes * is_floor),
            peak_bytes=peak_bytes,
            extra_seconds=rerun_seconds + sum(plan.extra_seconds for plan in plans),
            bound_seconds=0.0,
            solve_seconds=sum({id(plan): plan.solve_seconds for plan in plans}.values()),
            status="feasible",
            notes=tuple(dict.fromkeys((*fit.step.notes, *fit.reserve.notes, note, *own_notes))),
            code="\n\n".join(f"# Graph {number}\n{code}" for number, code in codes),
        )
        saved = {visit: place.saved_bytes for visit, place in self._places.items()}
        counts = self._counted_bytes, self._spare_bytes
        return Division(plan, budget_bytes, self._visits, allotments, saved, *counts, fit.reserve)


def _boundary_bytes(visit: Visit) -> int:
    """The bytes, beside saved tensors, that a graph holds when its backward pass starts.

    They are its outputs, their gradients and the checksums of its inputs.
    """
    assert visit.graph is not None
    outputs, evaluate = visit.graph.step.outputs, evaluator(visit.sizes)
    incoming = [evaluate(outputs[at].value.nbytes) for at in visit.usage.seeds.roots]
    checksum_bytes = CHECKSUM_BYTES * len(visit.inputs)
    return sum(visit.output_bytes.values()) + sum(incoming) + min(incoming) + checksum_bytes
