"""Makes dropped values again by running entries of the tape."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence, Set

import torch
from torch import Tensor, UntypedStorage

from autoremat.capture.checksums import Checksums
from autoremat.capture.tape import storages
from autoremat.capture.tape.entries import ABSENT_ENTRY, Entry, TapeSlot
from autoremat.capture.tape.storages import Witness
from autoremat.codegen.replays import Order, Replay
from autoremat.codegen.source import failed_at
from autoremat.compat._torch import below_autograd, no_function_modes
from autoremat.errors import module_phrase
from autoremat.ir.calls import Call, Layout
from autoremat.offload.host import Parcel
from autoremat.run.recorded.orders import ancestry, route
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
        self.carry_out([[order] for order in route(self.entries, targets, self.has, away)])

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

    def carry_out(self, runs: Sequence[Sequence[Order]]) -> None:
        """Each run is one generated function. Only its first order may fetch, send or be absent."""
        if not runs:
            return
        self._stats.regions_recomputed += 1
        # Nothing here requires a gradient. The mode is on for kernels that keep less without it.
        with below_autograd(), no_function_modes(), torch.enable_grad():
            for orders in runs:
                first = orders[0]
                if self.entries[first.entry] is ABSENT_ENTRY:
                    self.drop(first.drops)
                    continue
                self.fetch(first.fetches)
                self._run(orders)
                for index in first.sends:
                    self._send(index, self.held[index])
                    self.drop({index}.difference(first.keeps))

    def _run(self, orders: Sequence[Order]) -> None:
        self._stats.ops_recomputed += len(orders)
        for order in orders:
            if self.entries[order.entry].again is None:
                raise RuntimeError(_CHANGED.format(what="A result that cannot be computed again"))
        module, slots, arguments, unread = Replay.of(orders, self.entries)
        self.drop(unread)
        try:
            module.forward(_Kept(self, slots), *arguments)
        except Exception as error:
            order = orders[failed_at(error, [module]).get("position", 0)]
            error.add_note(_whereabouts(self.entries[order.entry].call))
            raise

    def operand(self, slot: TapeSlot) -> UntypedStorage:
        """Like `get`, and for an external too. Raises if that has changed."""
        storage = self.find(slot)
        if not slot.external:
            return self.get(slot) if storage is None else storage
        if storage is None or storage.nbytes() < slot.nbytes:
            what = f"A weight or input of shape {list(slot.layout.shape)}"
            raise RuntimeError(_CHANGED.format(what=what))
        return storage


class _Kept:
    """A replayer as a generated function sees it: tensors by the function's own numbers."""

    __slots__ = ("_replayer", "_slots")

    def __init__(self, replayer: Replayer, slots: Sequence[TapeSlot]) -> None:
        self._replayer, self._slots = replayer, slots

    def __getitem__(self, number: int) -> Tensor:
        slot = self._slots[number]
        return storages.window(self._replayer.operand(slot), slot.layout)

    def pop(self, number: int) -> Tensor:
        tensor = self[number]
        self._replayer.held.pop(self._slots[number].index, None)
        return tensor

    def __setitem__(self, number: int, tensor: Tensor) -> None:
        slot, storage = self._slots[number], tensor.untyped_storage()
        if storage.nbytes() < slot.nbytes:
            raise RuntimeError("An operator gave a smaller result when it ran a second time.")
        self._replayer.held[slot.index] = storage

    def own(self, number: int, tensor: Tensor) -> Tensor:
        """A popped tensor, or a copy if someone else holds it too, for a call to write to."""
        return self.copy(tensor) if self._slots[number].index in self._replayer.borrowed else tensor

    @staticmethod
    def copy(tensor: Tensor) -> Tensor:
        return storages.window(storages.copy(tensor.untyped_storage()), Layout.of(tensor))

    @staticmethod
    def view(tensor: Tensor, layout: Layout) -> Tensor:
        if layout.dtype is tensor.dtype:
            return tensor.as_strided(layout.shape, layout.strides, layout.offset)
        return storages.window(tensor.untyped_storage(), layout)

    like = staticmethod(storages.stand_in)


_CHANGED = (
    "{what} has been modified by an inplace operation, or freed, since the forward pass. An edit "
    "through `.data` or NumPy counts too. Recomputation reads it, so change it only after the "
    "backward pass."
)


def _whereabouts(call: Call) -> str:
    module = module_phrase(call.module)
    return f"autoremat was recomputing {call.name} in {module}, from {call.source}"
