"""Catching up: recomputing the values that a plan keeps, and that the forward pass has dropped.

A forward pass runs before its plan is known, so it may have kept other values than the plan does.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set

from autoremat.capture.tape.entries import TapeSlot
from autoremat.capture.tape.tape import Tape
from autoremat.cost.reserve import current_reserve
from autoremat.offload.transfers import Transfer
from autoremat.planning.planner import Planner
from autoremat.run.recorded.ending import Turn
from autoremat.run.recorded.fit import Fit
from autoremat.run.recorded.orders import Order, Orders, route
from autoremat.run.recorded.outline import Outline
from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import simulate


def catch_up_bytes(
    step: Outline,
    problem: Problem,
    schedule: Schedule,
    transfers: Sequence[Transfer],
    tape: Tape,
    turn: Turn,
) -> int:
    """The peak of catching up with this schedule."""
    if step.ending.units:
        return simulate(problem, belated(step, schedule, tape, turn)).peak_bytes
    program = step.program(schedule, transfers)
    return _peak_bytes(step, problem, tape, *_shortfall(step, program, tape, turn))


def to_keep(fit: Fit, wanted: Set[int], tape: Tape, turn: Turn, planner: Planner) -> list[TapeSlot]:
    """All the `wanted` slots that the pass has kept, if it can catch up beside them."""
    step, kept = fit.step, [slot for slot in tape.kept if slot.index in wanted]
    fewer = _before_the_first_missing(step, wanted, tape)
    if len(fewer) == len(kept) or fit.plain:
        return fewer
    shortfall = _shortfall(step, fit.program, tape, turn, kept)
    peak_bytes = _peak_bytes(step, fit.plan.problem, tape, *shortfall)
    needed_bytes = planner.needed_bytes(peak_bytes, fit.slack_bytes(planner))
    return kept if needed_bytes <= fit.plan.budget_bytes else fewer


def _peak_bytes(
    step: Outline, problem: Problem, tape: Tape, have: Set[int], orders: Sequence[Order]
) -> int:
    def size(slots: Iterable[int]) -> int:
        return sum(step.costs.allocated_bytes(tape.slots[index].nbytes) for index in slots)

    peak = held = problem.reserved_bytes + current_reserve().early_bytes + size(have)
    ops = list(step.entry_of)
    for order in orders:
        entry = tape.entries[order.entry]
        made = size(slot.index for slot in entry.makes if not slot.external)
        reused = size(i for i in order.drops if tape.slots[i].successor in entry.makes)
        peak = max(peak, held + made - reused + problem.ops[ops[order.entry]].workspace_bytes)
        held += size(order.keeps) - size(order.drops)
    return peak


def belated(step: Outline, schedule: Schedule, tape: Tape, turn: Turn) -> Schedule:
    """The schedule for catching up during the backward pass, when FSDP has the weights again."""
    ops, end = list(step.entry_of), step.problem.turn
    missed = [ops[order.entry] for order in _shortfall(step, step.program(schedule), tape, turn)[1]]
    return step.feasible((*schedule[:end], *missed, *schedule[end:])) if missed else schedule


def _before_the_first_missing(step: Outline, wanted: Set[int], tape: Tape) -> list[TapeSlot]:
    """The kept slots up to the first missing one. Later ones would add to the peak of making it."""
    kept = [slot for slot in tape.kept if slot.index in wanted]
    missing = missing_slots(step, wanted, tape)
    if not missing or step.ending.units:
        return kept
    first = min(slot.maker for slot in missing)
    return [slot for slot in kept if slot.maker < first]


def missing_slots(step: Outline, wanted: Set[int], tape: Tape) -> list[TapeSlot]:
    slots = (tape.slots[index] for index in wanted - step.ending.results)
    places = tape.kept, tape.fixed, tape.parked
    return [x for x in slots if not (x.external or any(x in place for place in places))]


def _shortfall(
    step: Outline, program: Orders, tape: Tape, turn: Turn, kept: Sequence[TapeSlot] = ()
) -> tuple[set[int], list[Order]]:
    """The slots at hand when the forward pass ends, and the orders that make the rest."""
    wanted = program.keep | set(step.sources.pins)
    have = {slot.index for slot in kept or _before_the_first_missing(step, wanted, tape)}
    have |= turn.at_hand | {slot.index for slot in tape.fixed if not slot.external}
    parked = wanted.intersection(slot.index for slot in tape.parked)
    have |= parked - program.away  # these are fetched first
    targets = [tape.slots[index] for index in wanted - parked]
    return have, route(tape.entries, targets, lambda slot: slot.index in have, program.away)
