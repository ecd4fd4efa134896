"""Runs a pass under the plan of a longer one, so that a new length needs no survey and no solver.

The pass must be the longer one with stretches left out, and with no tensor larger. It then holds a
part of what that held at each moment, forward and backward. The exception is a value that crosses a
gap, such as a loop's last state. That is kept until backward gets there, in the room of what the
longer pass kept from the gap.

The tape is padded to the longer pass's numbering, so that the plan's orders apply as they are.
"""

from __future__ import annotations

import operator
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from autoremat.capture.tape.entries import ABSENT_ENTRY, ABSENT_SLOT
from autoremat.capture.tape.handles import Handle, owning_entry
from autoremat.capture.tape.tape import Tape
from autoremat.run.recorded.alignment import Alignment, Omission
from autoremat.run.recorded.ending import Ending
from autoremat.run.recorded.fit import Fit
from autoremat.run.recorded.outline import sizes_of
from autoremat.run.recorded.passes import RecordedPass


class Borrowing:
    """Compares a finished forward pass with the longer one that it was aligned with."""

    def __init__(self, alignment: Alignment, run: RecordedPass, tape: Tape, ending: Ending) -> None:
        self._alignment, self._run, self._tape, self._ending = alignment, run, tape, ending
        self._fit, self._step = alignment.fit, alignment.fit.step
        self._gaps = alignment.gaps
        self._slots = _padded(tape.slots, [gap.slots for gap in self._gaps], ABSENT_SLOT)
        self._stand_ins = set(alignment.stand_ins)
        absent = {index for gap in self._gaps for index in gap.entries}
        self._handles = [i for i, entry in enumerate(self._step.owners) if entry not in absent]
        """The longer pass's number for each of this one's handles."""

    def excess_bytes(self) -> int | None:
        """What the pass may need beyond the plan's peak, or None if the plan does not cover it."""
        if not (self._is_no_larger() and self._saves_alike() and self._ends_alike()):
            return None
        wanted = (self._slots[index] for index in self._fit.keep - self._step.ending.results)
        for slot in (*wanted, *self._stand_ins):
            if not (slot.external or slot in self._tape.kept or slot in self._tape.fixed):
                return None
        return self._results_bytes() + sum(map(self._crossing_bytes, self._gaps))

    def apply(self) -> None:
        """Give the pass the longer one's numbering."""
        tape, alignment = self._tape, self._alignment
        gaps, first = [gap.entries for gap in self._gaps], self._gaps[0]
        self._run.unpacked = set(map(alignment.slot_index, self._run.unpacked))
        self._run.renumber(self._handles, len(self._step.owners), alignment.entry_index)
        for slot in tape.slots[first.slots.start :]:
            slot.index = alignment.slot_index(slot.index)
            slot.maker = alignment.entry_index(slot.maker)
        late = {slot: at for slot, at in tape.freed_at.items() if at > first.entries.start}
        tape.freed_at.update({slot: alignment.entry_index(at) for slot, at in late.items()})
        tape.entries[:], tape.slots[:] = _padded(tape.entries, gaps, ABSENT_ENTRY), self._slots
        tape.calls[:] = _padded(tape.calls, gaps, ABSENT_ENTRY.call)

    def fit(self, ending: Ending) -> Fit:
        """The plan for the pass, given its `ending` in the new numbering."""
        step, known = self._step, self._step.sources
        present = {i: first for i, first in known.pins.items() if not self._slots[i].external}
        crossing = {slot.index: self._gap_after(slot.index) for slot in self._stand_ins}
        sources = replace(
            known,
            pins=self._pinned(present),
            stand_ins=self._pinned({i: self._first_handle(gap) for i, gap in crossing.items()}),
            copied=frozenset(i for i in known.copied if self._slots[i] is not ABSENT_SLOT),
            watched=frozenset(i for i in known.watched if self._slots[i] is not ABSENT_SLOT),
        )
        return replace(
            self._fit,
            step=step.ending_otherwise(ending, sources),
            plan=self._fit.lent_plan,
            absent=frozenset(range(len(step.owners))).difference(self._handles),
            stand_in_bytes=self._bytes(crossing),
        )

    def _is_no_larger(self) -> bool:
        sizes, calls = self._fit.sizes, self._tape.calls
        if len(self._slots) != len(sizes) or self._step.sizes != sizes:
            return False
        if any(map(operator.gt, sizes_of(self._slots), sizes)):
            return False
        padded = _padded(calls, [gap.entries for gap in self._gaps], None)
        return all(
            padded[index] is None or [ref.layout.shape for ref in padded[index].refs] == shapes
            for index, shapes in self._step.fixed_shapes.items()
        )

    def _saves_alike(self) -> bool:
        """Whether autograd saved what it did in the longer pass. Notes any stand-ins for that."""
        handles, known = self._run.handles(), self._step.ending.saved
        if len(handles) != len(self._handles):
            return False
        for handle, index, number in zip(handles, self._ending.saved, self._handles, strict=True):
            if index is None:
                continue
            if (theirs := known[number]) is None or not self._has_owner(handle, number):
                return False
            if self._alignment.slot_index(index) != theirs:
                if not self._alignment.may_stand_in(self._tape.slots[index], theirs):
                    return False
                self._stand_ins.add(self._tape.slots[index])
        indices = self._renumbered(slot.index for slot in self._stand_ins)
        return all(index < self._gaps[-1].slots.start for index in indices)

    def _has_owner(self, handle: Handle | None, number: int) -> bool:
        owner = self._alignment.entry_index(owning_entry(handle, self._tape.entries))
        return owner == self._step.owners[number]

    def _ends_alike(self) -> bool:
        ours, known = self._ending, self._step.ending
        trains = self._renumbered(ours.trains)
        return (
            not (ours.units or ours.withheld or known.units or known.withheld or known.lean)
            and self._renumbered(ours.loose) <= known.loose
            and self._renumbered(ours.until_return) <= known.until_return
            and self._renumbered(ours.upcast) <= known.upcast
            and trains == {i for i in known.trains if self._slots[i] is not ABSENT_SLOT}
            and (ours.freed == known.freed or not any(known.freed))
            and len(ours.roots) <= len(known.roots)
            and ours.root_bytes <= known.root_bytes
        )

    def _results_bytes(self) -> int:
        """The outputs that the longer pass did not have, less those that this one lacks."""
        ours, known = self._renumbered(self._ending.results), self._step.ending.results
        lacking = (index for index in known if self._slots[index] is ABSENT_SLOT)
        return max(0, self._bytes(ours - known) - self._bytes(lacking))

    def _crossing_bytes(self, gap: Omission) -> int:
        """The bytes that cross a gap, less those of the gap that the plan holds as long."""
        indices = (self._alignment.slot_index(slot.index) for slot in self._stand_ins)
        crossing = {index for index in indices if self._gap_after(index) is gap}
        if not crossing:
            return 0
        first, program = self._first_handle(gap), self._fit.program
        stages = [at for handle, at in program.stage_of.items() if handle >= first]
        held = set(program.keep - self._step.ending.results)
        for stage in program.stages[: max(stages, default=-1) + 1]:
            held.difference_update(stage.drops, *(order.drops for order in stage.orders))
        return max(0, self._bytes(crossing - held) - self._bytes(i for i in held if i in gap.slots))

    def _gap_after(self, slot: int) -> Omission:
        return next(gap for gap in self._gaps if slot < gap.slots.start)

    def _first_handle(self, gap: Omission) -> int:
        owners = self._step.owners
        return next((i for i in self._handles if owners[i] >= gap.entries.stop), len(owners))

    def _pinned(self, firsts: dict[int, int]) -> dict[int, int]:
        """Move each slot on to the next handle that this pass has. With none, leave it out."""
        pairs = zip(self._handles, self._ending.saved, strict=True)
        live = [number for number, slot in pairs if slot is not None] if firsts else []
        found = {slot: bisect_left(live, first) for slot, first in firsts.items()}
        return {slot: live[at] for slot, at in found.items() if at < len(live)}

    def _renumbered(self, slots: Iterable[int]) -> set[int]:
        return set(map(self._alignment.slot_index, slots))

    def _bytes(self, slots: Iterable[int]) -> int:
        return sum(self._step.costs.allocated_bytes(self._fit.sizes[index]) for index in slots)


def _padded(items: Sequence[Any], gaps: Sequence[range], filler: Any) -> list[Any]:
    padded = list(items)
    for gap in gaps:
        padded[gap.start : gap.start] = [filler] * len(gap)
    return padded
