"""Writes a tape and its survey as a `Step`, which is then costed and solved as a traced one is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from autoremat.capture.tape import sharding
from autoremat.capture.tape.entries import Entry
from autoremat.capture.tape.tape import Tape
from autoremat.capture.tape.work import Work
from autoremat.ir.calls import Call, Ref, Value
from autoremat.ir.step import Marker, Observed, Step, Stretch
from autoremat.run.recorded.ending import Ending
from autoremat.run.recorded.sources import Sources
from autoremat.run.recorded.survey import Survey

_HOLD = Marker("del")
"""Reads values that something other than a call holds until this point."""


class Transcript:
    """A call of its steps stands for an entry, a `Work`, or the moment when a value is let go."""

    def __init__(
        self,
        tape: Tape,
        ending: Ending,
        survey: Survey,
        sources: Sources,
        allocated_bytes: Callable[[int], int],
    ) -> None:
        self.tape, self.ending, self.survey, self.sources = tape, ending, survey, sources
        self._allocated_bytes = allocated_bytes
        self.standing_bytes = sharding.reserved_bytes(ending.units) + survey.foreign.state_bytes
        """Held throughout the step by other libraries."""
        self.entry_of: dict[int, int] = {}
        """For the position of each call that stands for an entry, that entry."""
        self._forward: list[Call] = []
        dying = self._held_by_python()
        for index, entry in enumerate(tape.entries):
            self.entry_of[len(self._forward)] = index
            self._forward.append(_call_of(entry))
            if index in dying:
                self._forward.append(self._hold(True, dying[index], entry.call.module))
        self.work_of = dict(enumerate(survey.works, start=len(self._forward) + 1))
        """Likewise for the works, which follow the forward pass and one call that ends it."""

    def step(self, eager: bool = False) -> Step:
        """The step as a pass runs it, or with `eager` as plain autograd does."""
        ending, survey, slots = self.ending, self.survey, self.tape.slots
        to_the_turn = ending.casts | ending.dropped if eager else ending.until_return
        turn = self._hold(True, to_the_turn | ending.upcast)
        held = self._saved_to_the_end() if eager else self._pins_by_work()
        backward = [self._backward(work, held.get(work, ())) for work in survey.works]
        read = {value for work in survey.works for value in work.reads}
        unread = [index for index in ending.withheld if slots[index] not in read]
        end = self._hold(False, [*held.get(None, ()), *unread])

        beside_bytes = self._gathering_bytes() | {turn: self._bytes(ending.upcast)}
        standing_bytes = self.standing_bytes
        if not eager:
            beside_bytes |= {call: call.func.copied_bytes for call in backward}
            standing_bytes += self._bytes(self.reserved_slots) + self.sources.summed_bytes
        made = {value for work in survey.works for value in work.makes}
        gradients = (Ref.whole(value) for value in survey.results if value in made)
        return Step(
            inputs=(),
            input_names=(),
            calls=(*self._forward, turn, *backward, end),
            outputs=self._refs(ending.results | ending.loose if eager else ending.results),
            gradients=dict(enumerate(gradients)),
            observed=Observed(self._pinned() | {turn}, beside_bytes, standing_bytes),
        )

    @property
    def reserved_slots(self) -> list[int]:
        """The slots of which one more copy is held than the calls account for."""
        overwritten = (slot.index for slot in self.tape.copies)
        return [*self.sources.copied, *overwritten, *self.ending.loose, *self.ending.upcast]

    def _held_by_python(self) -> dict[int, list[int]]:
        """The slots that outlive their last use, by the last entry that they live through."""
        entries = enumerate(self.tape.entries)
        last_use = {slot: i for i, entry in entries for slot in entry.reads + entry.makes}
        dying = defaultdict(list)
        for slot, used in last_use.items():
            end = self.tape.freed_at.get(slot, 0) - 1
            if end > used and not slot.external and slot.successor is None:
                dying[end].append(slot.index)
        return dying

    def _pinned(self) -> frozenset[Call]:
        free = {at for at, entry in self.entry_of.items() if entry not in self.sources.barred}
        return frozenset(call for at, call in enumerate(self._forward) if at not in free)

    def _gathering_bytes(self) -> dict[Call, int]:
        """FSDP's buffers for the outermost unit, at each of the calls that they live through."""
        nbytes, last = sharding.opening_bytes(self.ending.units)
        return {self._forward[at]: nbytes for at, entry in self.entry_of.items() if entry <= last}

    def _backward(self, work: Work, held: Iterable[int]) -> Call:
        saved = (self.ending.saved[handle] for handle in work.handles)
        operands = *self._refs([*saved, *held]), *map(Ref.whole, work.reads)
        return Call(work, operands, {}, tuple(work.makes), (), False, work.module)

    def _hold(self, forward: bool, slots: Iterable[int], module: str = "") -> Call:
        return Call(_HOLD, self._refs(slots), {}, (), (), forward, module)

    def _pins_by_work(self) -> dict[Work | None, list[int]]:
        """The values that cannot be recomputed, by the last work that may need them.

        Each is held until autograd has opened the first handle that depends on it, and all that
        were saved after that one. None stands for the end of the step.
        """
        works: list[Work | None] = [*self.survey.works, None]
        opened = {h: i for i, work in enumerate(self.survey.works) for h in work.handles}
        last, end = {}, 0
        for handle, slot in reversed(list(enumerate(self.ending.saved))):
            if slot is not None:
                end = last[handle] = max(end, opened.get(handle, len(works) - 1))
        held = defaultdict(list)
        for index, first in self.sources.pins.items():
            held[works[last[first]]].append(index)
        return held

    def _saved_to_the_end(self) -> dict[Work | None, list[int]]:
        opened = {handle for work in self.survey.works for handle in work.handles}
        saved = enumerate(self.ending.saved)
        return {None: [slot for h, slot in saved if slot is not None and h not in opened]}

    def _refs(self, slots: Iterable[int | None]) -> tuple[Ref, ...]:
        return tuple(Ref.whole(self.tape.slots[index]) for index in slots if index is not None)

    def _bytes(self, slots: Iterable[int]) -> int:
        return sum(self._allocated_bytes(self.tape.slots[index].nbytes) for index in slots)


def _call_of(entry: Entry) -> Call:
    """The entry's own call, if that can be measured and names all that it reads and makes."""
    call = entry.call
    if entry.measurable and len(call.makes) == len(entry.makes):
        return call
    inside = [(call, sum(slot.nbytes for slot in entry.makes))] if entry.measurable else []
    read: list[Value] = [*entry.reads, *(old for old, _ in call.writes)]
    func, made = Stretch(call.name, calls=inside), tuple(entry.makes[len(call.writes) :])
    return Call(
        func, tuple(map(Ref.whole, read)), {}, made, call.writes, True, call.module, call.source
    )
