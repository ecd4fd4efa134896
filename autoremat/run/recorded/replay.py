"""Makes dropped values again by running entries of the tape."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence, Set
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from autoremat.capture.checksums import Checksums
from autoremat.capture.tape import storages
from autoremat.capture.tape.entries import ABSENT_ENTRY, Entry, TapeSlot
from autoremat.capture.tape.storages import Witness
from autoremat.compat._torch import below_autograd, no_function_modes
from autoremat.errors import module_phrase
from autoremat.ir.calls import Call, Layout, Ref, leaves
from autoremat.ir.draws import redraw
from autoremat.offload.host import Parcel
from autoremat.run.recorded.orders import Order, ancestry, route
from autoremat.run.stats import Stats

_Tensors = dict[int, tuple[Layout, Tensor] | None]
"""The latest tensor on each held slot. Using it again is quicker than making another."""


class Replayer:
    """The values of one pass that are in memory, and the means to make the others."""

    def __init__(self, entries: Sequence[Entry], slots: Sequence[TapeSlot], stats: Stats) -> None:
        self.entries, self.slots, self._stats = entries, slots, stats
        self.held: dict[int, UntypedStorage] = {}
        self.externals: dict[int, UntypedStorage] = {}
        self.borrowed: weakref.WeakValueDictionary[int, UntypedStorage]
        self.borrowed = weakref.WeakValueDictionary()
        """Values that someone else holds, for as long as they do."""
        self.parked: dict[int, Parcel] = {}
        """Values on the host. They stay there once fetched, for a second backward pass."""
        self._arriving: set[int] = set()
        """The held values whose copies from the host have not been waited for."""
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
        if index in self._arriving:
            self._land(index)
        if index in self.witnesses and any(each.changed for each in self.witnesses[index]):
            del self.witnesses[index]
            for place in (self.held, self.externals, self.borrowed):
                place.pop(index, None)
        found = (self.externals if slot.external else self.held).get(index)
        return self.borrowed.get(index) if found is None else found

    def storages(self) -> list[UntypedStorage]:
        return [*self.held.values(), *self.borrowed.values()]

    def has(self, slot: TapeSlot) -> bool:
        return slot.index in self.parked or self.find(slot) is not None

    def get(self, slot: TapeSlot) -> UntypedStorage:
        """The slot's storage. If it has to be made again, only the caller holds it."""
        if (storage := self.find(slot)) is None:
            self.hold([slot])
            self._land(slot.index)
            storage = self.held.pop(slot.index)
        return storage

    def hold(self, targets: Collection[TapeSlot], away: Set[int] = frozenset()) -> None:
        """Hold `targets`, making those that are missing. Those `away` end up on the host."""
        for slot in targets:
            if (storage := self.find(slot)) is not None:
                self.held[slot.index] = storage
        self.park(away)
        self.fetch([slot.index for slot in targets if slot.index not in away])
        self.carry_out(route(self.entries, targets, self.has, away))

    def drop(self, slots: Iterable[int]) -> None:
        for index in slots:
            if index in self._arriving:
                self._land(index)
            self.held.pop(index, None)

    def park(self, slots: Set[int]) -> None:
        """Move those of the slots that are held to the host."""
        for index in slots & self.held.keys():
            self._send(index, self.held[index])
            self.drop([index])

    def fetch(self, slots: Iterable[int]) -> None:
        """Hold those of the slots that are on the host. Their copies run beside later kernels."""
        for index in slots:
            if index in self.parked and index not in self.held:
                self._arriving.add(index)
                self.held[index] = self.parked[index].fetch().untyped_storage()

    def _send(self, index: int, storage: UntypedStorage) -> None:
        if index not in self.parked:
            (parcel := Parcel(storages.as_bytes(storage))).wait()
            self.parked[index] = parcel

    def _land(self, index: int) -> None:
        if index in self._arriving:
            self.parked[index].wait()
            self._arriving.remove(index)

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
        tensors: _Tensors = {}
        # Nothing here requires a gradient. The mode is on for kernels that keep less without it.
        with below_autograd(), no_function_modes(), torch.enable_grad():
            for order in orders:
                if (entry := self.entries[order.entry]) is not ABSENT_ENTRY:
                    try:
                        self._run(entry, order, tensors)
                    except Exception as error:
                        error.add_note(_whereabouts(entry.call))
                        raise
                for index in order.drops:
                    self.held.pop(index, None)
                    tensors.pop(index, None)

    def _run(self, entry: Entry, order: Order, tensors: _Tensors) -> None:
        self._stats.ops_recomputed += 1
        if (call := entry.again) is None:
            raise RuntimeError(_CHANGED.format(what="A result that cannot be computed again"))
        if order.fetches:
            self.fetch(order.fetches)
        writes: Sequence[tuple[Any, Any]] = call.writes
        targets = {}
        for old, _ in writes:
            targets[old] = self._target(old, order, tensors)
        args, kwargs = self._arguments(call.args, tensors, targets), {}
        for name, operand in call.kwargs.items():
            (kwargs[name],) = self._arguments([operand], tensors, targets)
        if entry.draw is None:
            result = call.func(*args, **kwargs)
        else:
            result = redraw(entry.draw, call.func, *args, **kwargs)

        for old, new in writes:
            if new.index in order.sends:
                self._send(new.index, targets[old])
            if new.index in order.keeps:
                self._keep(new, targets[old])
                tensors[new.index] = tensors.pop(old.index, None)
            tensors.pop(old.index, None)
        results = (result,) if type(result) is Tensor else leaves(result)
        slot: Any
        for slot, leaf in zip(call.outputs, results, strict=True):
            if slot is not None and slot.index in order.sends:
                self._send(slot.index, leaf.untyped_storage())
            if slot is not None and slot.index in order.keeps:
                self._keep(slot, leaf.untyped_storage())
                tensors[slot.index] = slot.layout, leaf

    def _target(self, slot: TapeSlot, order: Order, tensors: _Tensors) -> UntypedStorage:
        """The storage for a call to write to. It is a copy if the old version is still wanted."""
        if slot.index in order.drops and slot.index not in self.borrowed:
            storage = self._operand(slot)
            self.held.pop(slot.index, None)  # before the write, in case an interrupt follows it
            return storage
        tensors.pop(slot.index, None)
        return storages.copy(self._operand(slot))

    def _keep(self, slot: TapeSlot, storage: UntypedStorage) -> None:
        if storage.nbytes() < slot.nbytes:
            raise RuntimeError("An operator gave a smaller result when it ran a second time.")
        self.held[slot.index] = storage

    def _arguments(
        self, operands: Sequence[Any], tensors: _Tensors, targets: dict[Any, UntypedStorage]
    ) -> list[Any]:
        arguments = []
        for operand in operands:
            if (kind := type(operand)) is Ref:
                slot, layout = operand.value, operand.layout
                known = tensors.get(slot.index)
                if known is None or known[0] is not layout:
                    storage = targets[slot] if slot in targets else self._operand(slot)
                    known = layout, storages.window(storage, layout)
                    if slot.external or slot.index in self.held:
                        tensors[slot.index] = known
                operand = known[1]
            elif kind is tuple:
                operand = self._arguments(operand, tensors, targets)
            elif kind is Layout:
                operand = storages.stand_in(operand)
            arguments.append(operand)
        return arguments

    def _operand(self, slot: TapeSlot) -> UntypedStorage:
        storage = self.find(slot)
        if not slot.external:
            return self.get(slot) if storage is None else storage
        if storage is None or storage.nbytes() < slot.nbytes:
            what = f"A weight or input of shape {list(slot.layout.shape)}"
            raise RuntimeError(_CHANGED.format(what=what))
        return storage


_CHANGED = (
    "{what} has been modified by an inplace operation, or freed, since the forward pass. An edit "
    "through `.data` or NumPy counts too. Recomputation reads it, so change it only after the "
    "backward pass."
)


def _whereabouts(call: Call) -> str:
    module = module_phrase(call.module)
    return f"autoremat was recomputing {call.func.__name__} in {module}, from {call.source}"
