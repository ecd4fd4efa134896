"""`Outline`: the structure of a recorded step, from which plans are made for any input sizes."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from autoremat.capture.tape.checkpoints import own_recomputations
from autoremat.capture.tape.entries import TapeSlot
from autoremat.capture.tape.inputs import Inputs
from autoremat.capture.tape.opaque import Allocations
from autoremat.capture.tape.sharding import groups_around
from autoremat.capture.tape.work import Work
from autoremat.cost.lower import Lowering
from autoremat.cost.rescale import rescale
from autoremat.cost.reserve import current_reserve
from autoremat.ir.calls import Value
from autoremat.ir.operators import traits_of
from autoremat.offload.transfers import Transfer, profile_with
from autoremat.run.recorded.ending import Ending
from autoremat.run.recorded.orders import Order, Orders, Stage, work_back
from autoremat.run.recorded.sources import Sources
from autoremat.run.recorded.survey import INCOMING
from autoremat.run.recorded.transcript import Transcript
from autoremat.run.recorded.workspace import LITTLE_BYTES, Workspaces
from autoremat.run.weights import Weights
from autoremat.solve.problem import Problem, Schedule
from autoremat.solve.simulate import simulate, unplanned_peak_bytes

_MOST_GROWTH = 4  # beyond this, kernels and their workspace are likely to be others
MOST_GROWTH_AT_THE_FLOOR = 1.08  # where gradients filled the lowest peak, activations may now


class Outline:
    """What was learnt from one surveyed pass. It holds no tensor and no part of the tape."""

    def __init__(
        self,
        transcript: Transcript,
        eager: Lowering,
        inputs: Inputs,
        weights: Weights,
        notes: Sequence[str],
    ) -> None:
        """`eager` is the transcript's step as plain autograd runs it, with its kernels measured."""
        tape = transcript.tape
        lowering = Lowering(transcript.step(), {}, eager.costs, kernels=eager.kernels)
        self.kind, self.tokens = inputs.kind, [entry.token for entry in tape.entries]
        self.ending, self.sources, self.costs = transcript.ending, transcript.sources, eager.costs
        self.weights, self.notes = weights, tuple(notes)
        self.labels = [(call.module, call.source) for call in tape.calls]
        self.freed_at = {s.index: at for s, at in tape.freed_at.items() if isinstance(s, TapeSlot)}
        self.sizes, self.inputs = sizes_of(tape.slots), inputs
        self.itemsizes = [None if s.parameter else s.layout.dtype.itemsize for s in tape.slots]
        """None for a weight."""
        self.eager, self.problem = eager.problem, lowering.problem
        self.entry_of = transcript.entry_of
        self.node_of = {
            op: work.node - transcript.survey.nodes.start
            for op, work in transcript.work_of.items()
            if work.calls or work.handles or work.kind
        }
        """For each op that an autograd node runs, that node, counted from the pass's first."""
        self.laddered = False
        self.opaque = {
            op: replace(work, node=work.node - transcript.survey.nodes.start, calls=[])
            for op, work in transcript.work_of.items()
            if work.kind
        }
        """The ops of the nodes that a survey cannot call. Nodes count from the pass's first."""
        self.has_guesses = bool(transcript.survey.guessed)
        self.outdated = False
        """Set when a guess has been measured."""
        self.workspaces = Workspaces(transcript, lowering, unplanned_peak_bytes(self.eager))
        self.unscalable = frozenset(
            entry
            for op, entry in self.workspaces.entries.items()
            if self.problem.ops[op].workspace_bytes > LITTLE_BYTES
            or self.costs[lowering.kernels[tape.calls[entry]]].surplus_bytes
        )
        """The entries that may allocate more at other sizes than their results' shapes tell."""
        self.fixed_shapes = _fixed_shapes(transcript, self.workspaces)
        self.owners = transcript.survey.owners
        """For each handle, the entry whose autograd node saved it."""
        met = (max([-1, *(slot.index for slot in e.reads + e.makes)]) + 1 for e in tape.entries)
        self.first_slots = list(accumulate(met, max, initial=0))
        """For each entry, and for the end, how many slots there were before it."""
        self._results = self.ending.results
        self._unholdable = self.ending.withheld.union(self.sources.pins)
        self._reserved_slots = transcript.reserved_slots
        self.slots = [value.index for value in lowering.values if isinstance(value, TapeSlot)]
        """The slot of each of the problem's first tensors. The others are the backward pass's."""
        stays = self._unholdable | self.ending.loose | self.ending.until_return | self.ending.upcast
        self.movable = frozenset(
            tensor
            for tensor, slot in enumerate(self.slots)
            if slot not in stays and tape.slots[slot].layout.device == self.costs.device
        )
        """The tensors that nothing but the plan holds, so that they can wait on the host."""
        self._openings = {
            index: (frozenset(work.handles), work.trusted)
            for index, work in transcript.work_of.items()
            if work.handles
        }
        self._likes = _likes(transcript, lowering.values)
        self._incoming = [t for op in self.problem.ops if op.name == INCOMING for t in op.outputs]
        self.standing_bytes = transcript.standing_bytes
        self._needs, self._offers = self._windows()
        self._programs: dict[Schedule, Orders] = {}
        self.listings: dict[Schedule, str] = {}
        """The code of each schedule that has been run without transfers, for `Plan.code`."""

    def ending_otherwise(self, ending: Ending, sources: Sources) -> Outline:
        """The same problem and orders, for a shorter pass that has been padded to this one."""
        other = copy.copy(self)
        other.ending, other.sources = ending, sources
        return other

    def unplanned_peak_bytes(self, problem: Problem) -> int:
        """The peak of the model's own schedule, with the work beside it as eager would run it."""
        return simulate(current_reserve().unplanned.added_to(problem), self.own_schedule).peak_bytes

    @cached_property
    def own_schedule(self) -> Schedule:
        """What the model does without a plan, which includes its own checkpoints."""
        ops = {e: op for op, e in self.entry_of.items() if e not in self.sources.barred}
        openings = {index: handles for index, (handles, _) in self._openings.items()}
        again = own_recomputations(self.ending.checkpoints, openings, ops)
        indices = range(len(self.problem.ops))
        return tuple(op for index in indices for op in (*again.get(index, ()), index))

    def covers(self, sizes: Sequence[int], at_the_floor: bool) -> bool:
        """Whether costs can be scaled from the surveyed sizes to these."""
        was_empty = any(new and not old for new, old in zip(sizes, self.sizes, strict=True))
        totals = [sum(each[index] for index in self.slots) for each in (sizes, self.sizes)]
        growth = MOST_GROWTH_AT_THE_FLOOR if at_the_floor else _MOST_GROWTH
        return not was_empty and totals[0] <= growth * totals[1]

    def at(self, sizes: Sequence[int]) -> Problem:
        """The problem for other sizes of the slots.

        A gradient grows like the slots that had as many elements, and where several had, like the
        one that grew most.
        """
        growth = [new / old if old else 0.0 for new, old in zip(sizes, self.sizes, strict=True)]
        factors = {like: max([growth[i] for i in like], default=1.0) for like in set(self._likes)}
        gradients = zip(self.problem.tensor_bytes[len(self.slots) :], self._likes, strict=True)
        tensor_bytes = [sizes[index] for index in self.slots]
        tensor_bytes += [round(nbytes * factors[like]) for nbytes, like in gradients]
        allocated = self.costs.allocated_bytes
        return replace(
            rescale(self.problem, list(map(allocated, tensor_bytes))),
            reserved_bytes=self.standing_bytes
            + self.sources.summed_bytes
            + sum(allocated(sizes[index]) for index in self._reserved_slots),
        )

    def copied_bytes(self, problem: Problem, op: int) -> int:
        """The copies that an opaque op gets of what it saved."""
        saved = (tensor for tensor in problem.ops[op].inputs if tensor < len(self.slots))
        return 0 if self.opaque[op].trusted else sum(problem.tensor_bytes[t] for t in saved)

    def measured_work(self, problem: Problem, op: int, usage: Allocations) -> Work:
        """An opaque op's work at the problem's sizes, without the gradients that it makes."""
        made_bytes = sum(problem.tensor_bytes[tensor] for tensor in problem.ops[op].outputs)
        return replace(
            self.opaque[op],
            makes=[],
            calls=[(call, level - made_bytes) for call, level in usage.levels],
            guessed_bytes=max(0, usage.unmet_bytes - made_bytes),
            copied_bytes=self.copied_bytes(problem, op),
        )

    def held_around_opaque(
        self, problem: Problem, schedule: Schedule, transfers: Sequence[Transfer] = ()
    ) -> dict[int, int]:
        """The bytes held while each opaque op runs, without its results and its workspace."""
        ops, sizes = problem.ops, problem.tensor_bytes
        held = dict(zip(schedule, profile_with(problem, schedule, transfers), strict=True))
        return {
            op: held[op] - ops[op].workspace_bytes - sum(sizes[t] for t in ops[op].outputs)
            for op in self.opaque
        }

    @cached_property
    def unplanned_around_opaque(self) -> dict[int, int]:
        return self.held_around_opaque(self.eager, self.own_schedule)

    def incoming_bytes(self, problem: Problem) -> int:
        """The gradients that the caller hands in, and may hold until the backward pass ends."""
        return sum(problem.tensor_bytes[tensor] for tensor in self._incoming)

    def feasible(self, schedule: Schedule) -> Schedule:
        """The schedule with each recomputation put off until autograd next opens a handle.

        Under FSDP that must also be a moment at which the weights that it may read are whole.
        """
        turn = self.problem.turn
        moved, waiting = list(schedule[:turn]), []
        for index in schedule[turn:]:
            if index < turn:
                waiting.append(index)
                continue
            if index in self._openings:
                whole = self._offers[index]
                moved += [op for op in waiting if self._needs[op] <= whole]
                waiting = [op for op in waiting if not self._needs[op] <= whole]
            moved.append(index)
        return tuple(moved)

    def program(self, schedule: Schedule, transfers: Sequence[Transfer] = ()) -> Orders:
        """The orders that carry a schedule out. A fetch waits for the next order or stage."""
        if schedule not in self._programs:
            self._programs[schedule] = self._compile(schedule)
        if not transfers:
            return self._programs[schedule]
        turn = self.problem.turn
        later = enumerate(schedule[turn:], turn)
        positions = [at for at, op in later if op < turn or op in self._openings]
        fetches = {self.slots[x.tensor]: bisect_left(positions, x.fetched) for x in transfers}
        return self._programs[schedule].fetching(fetches)

    def _windows(self) -> tuple[dict[int, frozenset[int]], dict[int, frozenset[int]]]:
        """The sharded groups that are whole at each forward op, and at each opening of handles."""
        entries = groups_around(self.ending.units, "entries", len(self.tokens))
        handles = groups_around(self.ending.units, "handles", len(self.ending.saved))
        return (
            {op: entries[entry] for op, entry in self.entry_of.items()},
            {op: handles[min(opened)] for op, (opened, _) in self._openings.items()},
        )

    def _compile(self, schedule: Schedule) -> Orders:
        ops = self.problem.ops
        needed: set[int] = set()
        stages: list[tuple[list[Order], int, Order]] = []
        for index in reversed(schedule[self.problem.turn :]):
            reads = self._holdable(ops[index].inputs)
            if ops[index].forward:
                makes = set(self._holdable(ops[index].outputs)) - self._results
                stages[-1][0].insert(0, work_back(self.entry_of[index], reads, makes, needed))
            elif index in self._openings:
                stages.append(([], index, work_back(index, reads, (), needed)))
        ordered = tuple(
            Stage(tuple(orders), self._openings[index][0], node.drops, self._openings[index][1])
            for orders, index, node in reversed(stages)
        )
        stage_of = {handle: i for i, stage in enumerate(ordered) for handle in stage.handles}
        return Orders(frozenset(needed), ordered, stage_of)

    def _holdable(self, tensors: Sequence[int]) -> list[int]:
        """The slots among a problem's tensors, except those that autograd's packed objects hold."""
        slots = (self.slots[tensor] for tensor in tensors if tensor < len(self.slots))
        return [slot for slot in slots if slot not in self._unholdable]


def sizes_of(slots: Sequence[TapeSlot]) -> tuple[int, ...]:
    return tuple([slot.nbytes for slot in slots])


def _fixed_shapes(transcript: Transcript, workspaces: Workspaces) -> dict[int, list[Any]]:
    """The operands' shapes, for the entries that might need more memory at smaller ones."""
    entries = transcript.tape.entries
    opaque = {work.node for work in transcript.survey.works if work.kind}
    found = [
        i for i in workspaces.entries.values() if traits_of(entries[i].call.func).picks_by_size
    ]
    found += [i for i, entry in enumerate(entries) if entry.sequence_number in opaque]
    return {index: [ref.layout.shape for ref in entries[index].call.refs] for index in found}


def _likes(transcript: Transcript, values: Sequence[Value]) -> list[frozenset[int]]:
    """For each tensor of the backward pass, the slots whose growth it follows."""
    by_numel: dict[int, set[int]] = defaultdict(set)
    for entry in transcript.tape.entries:
        for ref in entry.call.refs:
            by_numel[ref.layout.numel].add(ref.value.index)  # type: ignore[attr-defined]
    for slot in transcript.tape.slots:
        by_numel[slot.nbytes // slot.layout.dtype.itemsize].add(slot.index)
    everything = frozenset(range(len(transcript.tape.slots)))
    parameters = {slot.index for slot in transcript.tape.slots if slot.trains}
    groups = {numel: frozenset(slots) for numel, slots in by_numel.items()}
    trained = {numel: frozenset(slots & parameters) for numel, slots in by_numel.items()}
    results = set(transcript.survey.results)
    likes = []
    for value in values:
        if not isinstance(value, TapeSlot):
            numel = value.nbytes // value.layout.dtype.itemsize
            like = trained.get(numel) if value in results else None
            likes.append(like or groups.get(numel, everything))
    return likes
