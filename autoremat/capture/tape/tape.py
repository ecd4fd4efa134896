"""Records a real forward pass so that any of its values can be made again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from autoremat.capture.checksums import checksum
from autoremat.capture.recorder import Recorder
from autoremat.capture.tape import pointer_access, storages
from autoremat.capture.tape.entries import CONSTANTS, PINNED, UNSEEN, Entry, TapeSlot
from autoremat.compat._higher_order import HigherOrderOperator, InsideMode, is_faking
from autoremat.compat._torch import (
    OpOverload,
    kernel_of,
    next_sequence_number,
    no_dispatch_modes,
    tensor_count,
    version,
    view_base,
)
from autoremat.ir import operators
from autoremat.ir.calls import Call, Layout, Ref, Value, leaves
from autoremat.ir.draws import draw
from autoremat.ir.operators import Traits, draws_for_good, traits_of
from autoremat.ir.step import Marker

_INDEX = attrgetter("index")
_LIFT_FRESH = torch.ops.aten.lift_fresh.default
_RECORD_STREAM = torch.ops.aten.record_stream.default
_TO_COPY = torch.ops.aten._to_copy.default
_UNSAFE_VIEW = torch.ops.aten._unsafe_view.default


class Keeper(Protocol):
    """Decides which values stay in memory while the forward pass runs."""

    def before(self, tape: Tape, entry: Entry) -> None:
        """Label the call that is about to run, and make room for it."""

    def keeps(self, slot: TapeSlot) -> bool: ...

    def finish_copies(self, tape: Tape) -> None:
        """Wait for the values that are on their way to the host, and free them."""


class Tape(Recorder, InsideMode):
    """Holds externals, what cannot be made again, and what its `keeper` asks for."""

    _live: dict[int, Any]

    def __init__(self, keeper: Keeper, trial: bool = False, fake: bool = False) -> None:
        super().__init__()
        self.keeper, self.trial, self.fake = keeper, trial, fake
        self._pauses = 0
        self._offloading_from: torch.device | None = None
        self.entries: list[Entry] = []
        self.slots: list[TapeSlot] = []
        self.kept: dict[TapeSlot, UntypedStorage] = {}
        """Values that may be dropped, oldest first."""
        self.parked: dict[TapeSlot, Any] = {}
        """Values that the keeper has moved to the host."""
        self.fixed: dict[TapeSlot, UntypedStorage] = {}
        """Externals, and the values that no replay can make but a replay or autograd reads."""
        self.externals: dict[tuple[int, int], Tensor] = {}
        """A tensor for each external storage and offset, since each may count its own versions."""
        self.copies: list[TapeSlot] = []
        """Externals that were copied because the step overwrote them after reading them."""
        self._live_bytes = self.peak_bytes = 0
        self.foreseen_bytes = 0
        """The peak with the kernels' workspace, as far as the keeper has known that."""
        self._checksums: dict[TapeSlot, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._pauses or (not self.fake and is_faking()):
            return func(*args, **kwargs)
        if type(func) is not OpOverload and isinstance(func, HigherOrderOperator):
            return self.follow(func, args, kwargs)
        if types and storages.has_subclass(types):
            return NotImplemented
        if (traits := traits_of(func)).silent:
            if storages.takes_nested(args):
                return self.follow_nested(func, args, kwargs)
            return self._view(func, traits, args, kwargs)
        operands = _TensorArguments(self)
        named = () if func is _LIFT_FRESH else args  # its argument is new, and is its result
        call = Call(func, operands.convert(named), operands.options(kwargs) if kwargs else {}, ())
        if not operands.complete and storages.takes_nested(args):
            return self.follow_nested(func, args, kwargs)
        return self._record(call, traits, operands, args, kwargs)

    @property
    def live_bytes(self) -> int:
        """Of the storages that the pass has made, and that exist now."""
        if self._dead:
            self._bury()
        return self._live_bytes

    def slot(self, tensor: Tensor, storage: UntypedStorage) -> TapeSlot:
        """The current version of a dense tensor's storage. One not seen before is external."""
        if self._dead:
            self._bury()
        if (slot := self._live.get(id(storage))) is None:
            slot = self._add(TapeSlot(Layout.of(tensor), storage.nbytes(), True))
            slot.trains = tensor.requires_grad
            slot.parameter = isinstance(view_base(tensor), torch.nn.Parameter)
            self._follow(storage, slot)
            self.fixed[slot] = storage
        if slot.external:
            self.externals.setdefault((id(storage), int(tensor.storage_offset())), tensor)
        elif not (slot.exposed or self.fake or pointer_access.is_armed(tensor)):
            slot = self._expose(slot, storage)
        return slot

    def save(self, tensor: Tensor, weight: bool) -> Ref:
        """Note that autograd saves a dense tensor."""
        storage = tensor.untyped_storage()
        slot = self.slot(tensor, storage)
        slot.saved, slot.parameter = True, slot.parameter or (weight and slot.external)
        if slot.exposed or slot.unique:
            self.fixed[slot] = storage
        return Ref(slot, Layout.of(tensor))

    def slots_of(self, candidates: Iterable[UntypedStorage]) -> list[TapeSlot]:
        """The current versions of those storages that the pass has made."""
        return [slot for slot in map(self._version, candidates) if slot and not slot.external]

    def live(self) -> Iterator[tuple[TapeSlot, UntypedStorage]]:
        """The storages that exist now, each with its current version."""
        for key, watcher in list(self._watchers.items()):
            if (storage := watcher()) is not None:
                yield self._live[key], storage

    def keep(self, slots: Collection[TapeSlot]) -> None:
        """Keep values that exist now, though the keeper did not ask for them as they were made."""
        self.kept.update((x, storage) for x, storage in self.live() if x in slots and not x.unique)

    def readmit(self, slot: TapeSlot, storage: UntypedStorage) -> None:
        """Follow a value that was made again for a backward pass inside the forward pass."""
        if self._version(storage) is None:
            self._follow(storage, slot)
            self._live_bytes += slot.nbytes
        if not slot.exposed:
            pointer_access.arm(storages.as_bytes(storage))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What is made meanwhile counts as external."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @contextlib.contextmanager
    def packing(self, tensor: Tensor) -> Iterator[None]:
        """Surrounds the caller's pack hook. What that moves off an accelerator is not followed."""
        self._offloading_from = None if tensor.device.type == "cpu" else tensor.device
        try:
            with self.trusting([tensor] if storages.is_dense(tensor, fake=False) else []):
                yield
        finally:
            self._offloading_from = None

    @contextlib.contextmanager
    def trusting(self, tensors: Iterable[Tensor | None] | None = None) -> Iterator[None]:
        """Surrounds code that takes the pointers of these tensors, or of any, but counts writes."""
        if tensors is None:
            tensors = (slot.tensor() for slot, _ in self.live() if slot.tensor and not self.fake)
        armed = [x for x in tensors if x is not None and pointer_access.is_armed(x)]
        versions = [(weakref.ref(x), version(x)) for x in armed if not x.is_inference()]
        del armed, tensors
        yield
        for ref, before in versions:
            if (tensor := ref()) is not None and version(tensor) == before:
                with no_dispatch_modes():
                    pointer_access.arm(tensor.detach())

    def pin_since(self, position: int) -> None:
        """Keep the values in use that were made from this entry on, and never make them again."""
        for slot, storage in list(self.live()):
            loose = slot.maker >= position and not (slot.exposed or slot.unique or slot.external)
            if loose and tensor_count(storage) > 0 and not self.is_cached_cast(slot):
                self._mark(PINNED, slot, storage)

    def is_cached_cast(self, slot: TapeSlot) -> bool:
        """Whether autocast holds this value until its context ends."""
        entry = self.entries[slot.maker]
        return (
            entry.call.func is _TO_COPY
            and any(source.external and source.trains for source in entry.reads)
            and torch.is_autocast_enabled(slot.layout.device.type)
            and torch.is_autocast_cache_enabled()
        )

    def end(self) -> None:
        """Look once more for unseen code, and leave every storage as PyTorch made it."""
        if self.fake:
            return
        for slot, storage in self.live():
            if not (slot.external or slot.exposed):
                self.slot(storages.as_bytes(storage), storage)
                pointer_access.disarm(storage)

    def release(self) -> None:
        """Let go of every storage. What is left serves to plan again."""
        self.kept, self.fixed, self.externals, self._checksums = {}, {}, {}, {}
        self.parked = {}

    def _view(self, func: OpOverload, traits: Traits, args: Any, kwargs: Any) -> Any:
        if func is _RECORD_STREAM and not self.fake and pointer_access.is_armed(args[0]):
            pointer_access.disarm(args[0].untyped_storage())  # or the allocator would not know it
            func(*args, **kwargs)
            pointer_access.arm(args[0])
            return None
        if traits.decomposed:
            return self._decomposed(func, args, kwargs)
        result = kernel_of(func)(*args, **kwargs)
        if func is _UNSAFE_VIEW and storages.is_dense(result, self.fake):  # it outlives its base
            slot = self._version(result.untyped_storage())
            if slot is not None:
                slot.tensor = weakref.ref(result)
        return result

    def _record(
        self, call: Call, traits: Traits, operands: _TensorArguments, args: Any, kwargs: Any
    ) -> Any:
        func = call.func
        targets = {}
        if traits.writes_first and not operands.opaque:
            written_slot = call.args[0].value
            targets = {written_slot: operands.storages[written_slot]}
        elif traits.writes:
            every = leaves((args, *kwargs.values()))
            written = every if traits.collective else operators.written(func, args, kwargs)
            targets = operands.targets(written)
        reads = list(operands.storages)
        if traits.like and not operands.opaque:
            call, reads = _from_layout(call), []
        once = traits.effects or traits.sized_by_data or (traits.may_draw and draws_for_good(call))
        again = None if once or operands.opaque else call
        for slot in targets:
            if again is call and (slot.unique or slot in self.fixed):
                again = self._replayable_write(call, targets)
        if again is not None:
            if again is not call:
                reads = again.reads  # type: ignore[assignment]
            for slot in reads:
                if not slot.read:
                    self._first_read(slot, operands.storages[slot])
        entry = self._begin(call, reads, again, operands.complete and not traits.effects)
        for slot, storage in targets.items():
            self._spare(slot, storage)

        # A pointwise kernel asks for read-only pointers to its inputs, which trip nothing.
        for slot in operands.watched:
            if not traits.pointwise or slot in targets:
                pointer_access.disarm(operands.storages[slot])
        if traits.may_draw and again is not None:
            result = self._draw(entry, args, kwargs)
        else:
            result = kernel_of(func)(*args, **kwargs)
        for slot, storage in targets.items():
            call.writes += (self._overwrite(entry, slot, storage),)
        if type(result) is not Tensor:
            call.outputs = tuple([self._made(entry, leaf) for leaf in leaves(result)])
        else:
            call.outputs = (None if traits.writes_first else self._made(entry, result),)
        if again is not None and again is not call:
            again.outputs, again.module, again.source = call.outputs, call.module, call.source
        if traits.collective:
            for slot in entry.makes:
                slot.exposed = True
        else:
            for tensor in operands.watched.values():
                if not pointer_access.is_armed(tensor):
                    pointer_access.arm(tensor)
        self._append(entry)
        return result

    def _first_read(self, slot: TapeSlot, storage: UntypedStorage) -> None:
        slot.read = True
        if slot.unique:
            self.fixed[slot] = storage
            if not self.fake:
                self._checksums[slot] = checksum(storage)

    def _replayable_write(self, call: Call, targets: dict[TapeSlot, UntypedStorage]) -> Call | None:
        """What to run again for a call that writes to a value which no replay can make."""
        if not all(slot.external for slot in targets):
            return None
        writes = tuple((slot, slot) for slot in targets)
        return operators.replayed(replace(call, writes=writes))

    def _draw(self, entry: Entry, args: Any, kwargs: Any) -> Any:
        call = entry.call
        if not operators.is_random(call):
            return call.func(*args, **kwargs)
        result, entry.draw = draw(call.func, _device_of(call), *args, **kwargs)
        return result

    def _spare(self, slot: TapeSlot, storage: UntypedStorage) -> None:
        """Before a write, copy the version that it destroys if that is still wanted."""
        if slot in self.kept:
            self.kept[slot] = self._copy(slot, storage)
        elif slot in self.fixed and slot.read:
            self.fixed[slot] = self._copy(slot, storage)
            if slot.external:
                self.copies.append(slot)
        else:
            self.fixed.pop(slot, None)

    def _copy(self, slot: TapeSlot, storage: UntypedStorage) -> UntypedStorage:
        if self.fake:
            return storage
        twin = storages.copy(storage)
        if not slot.external:
            self.readmit(slot, twin)
        return twin

    def _overwrite(
        self, entry: Entry, old: TapeSlot, storage: UntypedStorage
    ) -> tuple[TapeSlot, TapeSlot]:
        new = TapeSlot(old.layout, storage.nbytes(), old.external)
        new.exposed, new.saved = old.exposed or entry.call.func is UNSEEN, old.saved
        new.trains, new.parameter, new.tensor = old.trains, old.parameter, old.tensor
        old.successor = self._live[id(storage)] = self._add(new)
        if not old.external:
            self._live_bytes += new.nbytes - old.nbytes
        self._place(entry, new, storage)
        return old, new

    def _made(self, entry: Entry, result: Any) -> TapeSlot | None:
        if not isinstance(result, Tensor):
            return None
        if self._offloading_from is not None and self._offloading_from != result.device:
            return None
        if not storages.is_dense(result, self.fake):
            entry.again = None
            for part in storages.parts(result):
                self._made(entry, part)
            return None
        storage = result.untyped_storage()
        if self._version(storage) is not None:
            return None
        slot = self._add(TapeSlot(Layout.of(result), storage.nbytes()))
        slot.tensor = weakref.ref(result)
        slot.exposed = not (self.fake or pointer_access.arm(result))
        self._follow(storage, slot)
        self._live_bytes += slot.nbytes
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        self._place(entry, slot, storage)
        return slot

    def _place(self, entry: Entry, slot: TapeSlot, storage: UntypedStorage) -> None:
        slot.maker = len(self.entries)
        entry.makes.append(slot)
        if slot.external:
            self.fixed[slot] = storage
        elif slot.exposed or entry.again is None:
            slot.unique = True
            if slot.saved:
                self.fixed[slot] = storage
        elif self.keeper.keeps(slot):
            self.kept[slot] = storage

    def _expose(self, old: TapeSlot, storage: UntypedStorage) -> TapeSlot:
        """Give a storage that unseen code has reached a new version, which cannot be replayed."""
        self.kept.pop(old, None)
        if old in self._checksums and not self._checksums[old].equal(checksum(storage)):
            del self.fixed[old]
        return self._mark(UNSEEN, old, storage)

    def _mark(self, event: Marker, old: TapeSlot, storage: UntypedStorage) -> TapeSlot:
        entry = self._begin(Call(event, (), {}, ()), [old], None)
        entry.call.writes = (self._overwrite(entry, old, storage),)
        self._append(entry)
        return entry.makes[0]

    def _begin(
        self, call: Call, reads: list[TapeSlot], again: Call | None, measurable: bool = False
    ) -> Entry:
        token = call.func, tuple(map(_INDEX, reads))
        entry = Entry(call, token, reads, [], again, next_sequence_number() - 1, measurable)
        self.keeper.before(self, entry)
        return entry

    def _add(self, slot: TapeSlot) -> TapeSlot:
        slot.index = len(self.slots)
        self.slots.append(slot)
        return slot

    def _append(self, entry: Entry) -> None:
        if self._dead:
            self._bury()
        self.entries.append(entry)
        self.calls.append(entry.call)

    def _died(self, value: Value) -> None:
        super()._died(value)
        if not value.external:
            self._live_bytes -= value.nbytes


class _TensorArguments:
    """The tensor arguments of one call."""

    __slots__ = ("_tape", "complete", "opaque", "storages", "watched")

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.storages: dict[TapeSlot, UntypedStorage] = {}
        self.watched: dict[TapeSlot, Tensor] = {}
        """Those whose storages are armed against unseen code."""
        self.complete = True
        """Whether every argument is a dense tensor or a constant."""
        self.opaque = False
        """Whether an argument is one that a replay could not put together again."""

    def convert(self, operands: Any) -> tuple[Any, ...]:
        """The operands with a `Ref` for each dense tensor. This is the tape's innermost loop."""
        tape = self._tape
        converted: list[Any] = []
        for x in operands:
            if type(x) in CONSTANTS:
                converted.append(x)
            elif isinstance(x, Tensor) and (storages.is_plain(x, tape.fake) or self._is_lazy(x)):
                slot = tape.slot(x, storage := x.untyped_storage())
                self.storages[slot] = storage
                if slot.exposed:
                    self.opaque = True
                elif not (slot.external or tape.fake):
                    self.watched[slot] = x
                converted.append(Ref(slot, Layout.of(x)))
            elif isinstance(x, (tuple, list)):
                converted.append(self.convert(x))
            else:
                self.complete, self.opaque = False, True
                converted.append(None)
        return tuple(converted)

    def options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(kwargs, self.convert(kwargs.values()), strict=True))

    def targets(self, written: Iterable[Any]) -> dict[TapeSlot, UntypedStorage]:
        tensors = (x for x in written if isinstance(x, Tensor))
        dense = ((x, x.untyped_storage()) for x in tensors if storages.is_dense(x, self._tape.fake))
        return {self._tape.slot(tensor, storage): storage for tensor, storage in dense}

    def _is_lazy(self, tensor: Tensor) -> bool:
        """Whether one that is not plain is dense all the same, and only conjugated or negated."""
        self.opaque = True
        return storages.is_dense(tensor, self._tape.fake)


def _device_of(call: Call) -> torch.device:
    """Where the call runs."""
    found = call.kwargs.get("device") or (call.refs[0].layout.device if call.refs else "cpu")
    return torch.empty(0, device=found).device


def _from_layout(call: Call) -> Call:
    """The same call with a bare `Layout` for its first argument, which then need not be alive."""
    like, *rest = call.args
    kwargs = {**call.kwargs, "device": call.kwargs.get("device") or like.layout.device}
    return Call(call.func, (like.layout, *rest), kwargs, ())
