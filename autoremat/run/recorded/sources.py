"""What recomputation starts from: externals, and the values that cannot be made again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from autoremat.capture.tape import storages
from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.capture.tape.handles import Handle
from autoremat.capture.tape.storages import Witness
from autoremat.capture.tape.tape import Tape
from autoremat.compat._torch import view_base
from autoremat.ir.externals import protect
from autoremat.run.recorded.ending import Ending, Remains
from autoremat.run.recorded.orders import ancestry
from autoremat.run.recorded.replay import Replayer

_CHECKSUM_BYTES = 192  # a weight's sums from both passes, and their comparison


@dataclass(frozen=True)
class Sources:
    """The values that a replay starts from, and how each is kept safe. Slots are named by index."""

    barred: frozenset[int]
    """The entries that must not run again once the forward pass has returned."""
    pins: dict[int, int]
    """Those entries' results that recomputation needs, each with the first handle that does."""
    copied: frozenset[int]
    """Externals that are copied, since the caller may change them."""
    watched: frozenset[int]
    """Externals whose change is an error."""
    stand_ins: dict[int, int] = field(default_factory=dict)
    """Under a longer pass's plan, the values that cross a gap. They are held as pins are."""

    @classmethod
    def of(cls, tape: Tape, handles: Sequence[Handle | None], ending: Ending) -> Sources:
        entries, slots = tape.entries, tape.slots
        barred = {i for i, entry in enumerate(entries) if _is_fixed(entry)}
        barred.update(slots[index].maker for index in ending.withheld)
        replayed, _ = _trace_back(entries, slots, ending.saved, barred)
        saved = {handle.ref.value for handle in handles if handle and handle.ref}
        for span in ending.checkpoints:  # PyTorch would read these again, and copy none
            saved.update(slot for index in span.entries for slot in entries[index].reads)
        calls = {entries[index].again: index for index in sorted(replayed)}
        parameters = {slot for slot in slots if slot.parameter}
        saved |= parameters if ending.units else set()  # FSDP has freed them, so none is copied
        protection = protect(filter(None, calls), saved | set(tape.copies), parameters)

        barred.update(calls[call] for call in protection.pinned)
        replayed, pins = _trace_back(entries, slots, ending.saved, barred)
        read = {slot for index in replayed for slot in entries[index].reads if slot.external}
        copied = frozenset(slot.index for slot in read if slot in protection.copied)
        return cls(frozenset(barred), pins, copied, frozenset(s.index for s in read) - copied)

    @property
    def summed_bytes(self) -> int:
        return _CHECKSUM_BYTES * len(self.watched)

    def secure(
        self, tape: Tape, handles: Sequence[Handle | None], replayer: Replayer, sharded: bool
    ) -> None:
        """Leave `replayer`, which holds the pins, only with sources that it can trust."""
        externals = {index: replayer.externals[index] for index in self.watched}
        watched = {id(storage): index for index, storage in externals.items()}
        # The views of one tensor, such as the steps of a sequence, share its version counter.
        distinct = {(key, id(view_base(x))): x for (key, _), x in tape.externals.items()}
        for (key, _), tensor in distinct.items():
            if key in watched:
                replayer.witnesses.setdefault(watched[key], []).append(Witness(tensor))
        copies = {index: storages.copy(replayer.externals[index]) for index in self.copied}
        replayer.externals = externals | copies
        if not sharded:  # FSDP frees its weights, and gathers them anew
            replayer.take_checksums([i for i in self.watched if externals[i].nbytes()])
        self._hand_pins_over(handles, replayer)

    def _hand_pins_over(self, handles: Sequence[Handle | None], replayer: Replayer) -> None:
        """Give each pin to the first handle that needs it and all later ones, which keep it."""
        if not (self.pins or self.stand_ins):
            return
        firsts: dict[int, list[int]] = {}
        for index, first in (self.stand_ins | self.pins).items():
            firsts.setdefault(first, []).append(index)
        chain: Any = None
        for handle in filter(None, handles):
            if indices := firsts.get(handle.index):
                pins = {index: replayer.held.pop(index) for index in indices}
                replayer.borrowed.update(pins)
                chain = list(pins.values()), chain
            if handle.tensor is None:
                handle.pins = chain


def watch_results(remains: Remains, replayer: Replayer) -> None:
    """Let a replay read what the caller holds only where an edit would be noticed."""
    for index, tensors in remains.tensors.items():
        replayer.witnesses[index] = [Witness(tensor) for tensor in tensors]
        replayer.borrowed[index] = remains.storages[index]


def _is_fixed(entry: Entry) -> bool:
    return entry.again is None or any(slot.exposed for slot in entry.makes)


def _trace_back(
    entries: Sequence[Entry],
    slots: Sequence[TapeSlot],
    saved: Sequence[int | None],
    barred: Collection[int],
) -> tuple[set[int], dict[int, int]]:
    """The entries that lead to a handle, and the pins at which the search stops."""
    replayed: set[int] = set()
    pins: dict[int, int] = {}

    def stops(slot: TapeSlot) -> bool:
        return slot.maker in replayed or slot.maker in barred

    for handle, index in enumerate(saved):
        if index is not None:
            makers = ancestry(entries, [slots[index]], stops)
            replayed |= makers
            for slot in (slots[index], *(x for maker in makers for x in entries[maker].reads)):
                if slot.maker in barred and not slot.external:
                    pins.setdefault(slot.index, handle)
    return replayed, pins
