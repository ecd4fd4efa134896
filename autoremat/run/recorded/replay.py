"""Makes dropped values again by running entries of the tape."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from autoremat.capture.checksums import Checksums
from autoremat.capture.tape import storages
from autoremat.capture.tape.entries import ABSENT_ENTRY, Entry, TapeSlot
from autoremat.capture.tape.storages import Witness
from autoremat.compat._torch import no_autocast, no_function_modes, no_vmap
from autoremat.ir.calls import Call, Layout, Ref, leaves
from autoremat.ir.draws import redraw
from autoremat.run.recorded.program import Order, ancestry, route
from autoremat.run.stats import Stats


class Replayer:
    """The values of one pass that are in memory, and the means to make the others."""

    def __init__(self, entries: Sequence[Entry], slots: Sequence[TapeSlot], stats: Stats) -> None:
        self.entries, self.slots, self._stats = entries, slots, stats
        self.held: dict[int, UntypedStorage] = {}
        self.externals: dict[int, UntypedStorage] = {}
        self.borrowed: weakref.WeakValueDictionary[int, UntypedStorage]
        self.borrowed = weakref.WeakValueDictionary()
        """Values that someone else holds, for as long as they do."""
        self.witnesses: dict[int, list[Witness]] = {}
        """For the values that the caller could edit."""
        self._checksums: Checksums | None = None

    def take_checksums(self, externals: Collection[int]) -> None:
        """Let `verify` notice the edits of these that no version counter shows."""
        self._checksums = Checksums({i: storages.as_bytes(self.externals[i]) for i in externals})

    def verify(self) -> None:
        """Forget the externals that have changed, so that it is an error to need one."""
        for index in self._checksums.changed() if self._checksums else ():
            self.externals.pop(index, None)

    def find(self, slot: TapeSlot) -> UntypedStorage | None:
        """The slot's storage, if it is in memory and as the forward pass left it."""
        index = slot.index
        if index in self.witnesses and any(each.changed for each in self.witnesses[index]):
            del self.witnesses[index]
            for place in (self.held, self.externals, self.borrowed):
                place.pop(index, None)
        found = (self.externals if slot.external else self.held).get(index)
        return self.borrowed.get(index) if found is None else found

    def storages(self) -> list[UntypedStorage]:
        return [*self.held.values(), *self.borrowed.values()]

    def has(self, slot: TapeSlot) -> bool:
        return self.find(slot) is not None

    def get(self, slot: TapeSlot) -> UntypedStorage:
        """The slot's storage. If it has to be made again, only the caller holds it."""
        if (storage := self.find(slot)) is None:
            self.hold([slot])
            storage = self.held.pop(slot.index)
        return storage

    def hold(self, targets: Collection[TapeSlot]) -> None:
        """Hold `targets`, making those that are missing."""
        for slot in targets:
            if (storage := self.find(slot)) is not None:
                self.held[slot.index] = storage
        self.carry_out(route(self.entries, targets, self.has))

    def drop(self, slots: Sequence[int]) -> None:
        for index in slots:
            self.held.pop(index, None)

    def within_reach(self, targets: Collection[TapeSlot]) -> list[TapeSlot]:
        """The targets that can be had without a weight that FSDP has freed for now."""
        lost = {i for i, held in self.externals.items() if held.nbytes() < self.slots[i].nbytes}
        for index in sorted(ancestry(self.entries, targets, self.has)) if lost else ():
            entry = self.entries[index]
            if any(slot.index in lost for slot in entry.reads):
                lost.update(slot.index for slot in entry.makes if not self.has(slot))
        return [slot for slot in targets if slot.index not in lost]

    def carry_out(self, orders: Sequence[Order]) -> None:
        if not orders:
            return
        self._stats.regions_recomputed += 1
        # Nothing here requires a gradient. The mode is on for kernels that keep less without it.
        with no_autocast(), no_function_modes(), no_vmap(), torch.enable_grad():
            for order in orders:
                try:
                    self._run(order)
                except Exception as error:
                    error.add_note(_whereabouts(self.entries[order.entry].call))
                    raise

    def _run(self, order: Order) -> None:
        if (entry := self.entries[order.entry]) is ABSENT_ENTRY:
            return self.drop(order.drops)
        self._stats.ops_recomputed += 1
        if (call := entry.again) is None:
            raise RuntimeError(_CHANGED.format(what="A result that cannot be computed again"))
        operands: dict[Any, UntypedStorage] = {slot: self._operand(slot) for slot in entry.reads}
        for old, _ in call.writes:
            if self._may_destroy(old, order):
                self.held.pop(old.index, None)  # type: ignore[attr-defined]
            else:
                operands[old] = storages.copy(operands[old])
        result = _call(entry, call, operands)

        made: dict[Any, UntypedStorage] = {new: operands[old] for old, new in call.writes}
        for slot, leaf in zip(call.outputs, leaves(result), strict=True):
            if slot is not None:
                made[slot] = leaf.untyped_storage()
        self.drop(order.drops)
        for slot, storage in made.items():
            if storage.nbytes() < slot.nbytes:
                raise RuntimeError("An operator gave a smaller result when it ran a second time.")
            if slot.index in order.keeps:
                self.held[slot.index] = storage
        return None

    def _operand(self, slot: TapeSlot) -> UntypedStorage:
        if not slot.external:
            return self.get(slot)
        storage = self.find(slot)
        if storage is None or storage.nbytes() < slot.nbytes:
            what = f"A weight or input of shape {list(slot.layout.shape)}"
            raise RuntimeError(_CHANGED.format(what=what))
        return storage

    def _may_destroy(self, slot: Any, order: Order) -> bool:
        return slot.index in order.drops and slot.index not in self.borrowed


_CHANGED = (
    "{what} has been modified by an inplace operation, or freed, since the forward pass. An edit "
    "through `.data` or NumPy counts too. Recomputation reads it, so change it only after the "
    "backward pass."
)


def _call(entry: Entry, call: Call, operands: dict[Any, UntypedStorage]) -> Any:
    args = [_argument(operand, operands) for operand in call.args]
    kwargs = {name: _argument(operand, operands) for name, operand in call.kwargs.items()}
    return redraw(entry.draw, call.func, *args, **kwargs)


def _argument(operand: Any, operands: dict[Any, UntypedStorage]) -> Any:
    kind = type(operand)
    if kind is Ref:
        return storages.window(operands[operand.value], operand.layout)
    if kind is tuple:
        return [_argument(item, operands) for item in operand]
    return storages.stand_in(operand) if kind is Layout else operand


def _whereabouts(call: Call) -> str:
    module = f"`{call.module}`" if call.module else "the top module"
    return f"autoremat was recomputing {call.func.__name__} in {module}, from {call.source}"
