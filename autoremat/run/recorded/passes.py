"""One forward pass, from its first saved tensor to the last one that autograd lets go."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from autoremat.capture.tape import checkpoints, compiled_autograd, packing, sharding, storages
from autoremat.capture.tape.entries import Mark, Span, TapeSlot
from autoremat.capture.tape.handles import Handle
from autoremat.capture.tape.opaque import unwatched
from autoremat.capture.tape.packing import Hooked, Packed, Wrapped
from autoremat.capture.tape.tape import Tape
from autoremat.compat import _torch
from autoremat.compat._higher_order import is_faking, uncompiled
from autoremat.compat._torch import next_sequence_number, no_dispatch_modes, view_base
from autoremat.ir.calls import Layout, Ref
from autoremat.plan.plan import Plan
from autoremat.run.checkpoints import CLEARED
from autoremat.run.ledger import Claim
from autoremat.run.recorded.orders import Orders
from autoremat.run.recorded.playback import Playback
from autoremat.run.recorded.replay import Replayer
from autoremat.run.recorded.running import as_running, running_pass
from autoremat.run.stats import Stats
from autoremat.support.undo import locked, undoing

if TYPE_CHECKING:
    from autoremat.run.recorded.backward_checks import Review

_COMPILED_TASK = -2  # compiled autograd runs outside the engine's numbered passes


class Guest(Protocol):
    """Runs the graphs of a pass by plans of its own, while the tape is off."""

    @property
    def plan(self) -> Plan: ...

    def allows(self, index: int, numel: int) -> bool: ...

    def storages(self) -> set[UntypedStorage]: ...

    def saved_bytes(self) -> int: ...

    def backward_bytes(self) -> int: ...

    def shed(self) -> int: ...

    def reserve_more(self, lasting_bytes: int) -> None: ...

    def clear(self) -> None: ...


class RecordedPass:
    """Owned by the autograd graph alone, and in no cycle, so that it dies with the graph.

    Given `untaped`, it only watches, and the tape starts if that refuses a saved tensor's index and
    number of elements.
    """

    def __init__(
        self, tape: Tape, stats: Stats, untaped: Callable[[int, int], bool] | None = None
    ) -> None:
        self.tape: Tape | None = tape
        """Dropped when the forward pass has been planned."""
        self.numels: list[int] = []
        self.unpacked: set[int] = set()
        """The slots that a backward pass inside the forward pass has opened."""
        self.first_node = next_sequence_number()
        self.started_at: int | None = None
        """How many tensors had been saved when the tape started."""
        self.playback: Playback | None = None
        self.review: Review | None = None
        self.claim: Claim | None = None
        """Its part of a budget that other passes may share."""
        self.surveyor: Any = None
        """Answers for the handles while the backward pass is surveyed."""
        self.checkpoints: list[Span] = []
        self.units: list[sharding.Unit] = []
        self.hooked: weakref.WeakSet[Hooked] = weakref.WeakSet()
        self.clears_casts = False
        self.guest: Guest | None = None
        self._ceded_bytes = 0
        self.on_fit: Callable[[Any, Any], None] | None = None
        """Called with the pass's `Fit` and `Turn`, if the tape has recorded it."""
        self.is_surveyed = False
        """Whether it is planned afresh, whatever is known of earlier passes."""
        self._stats, self._untaped = stats, untaped
        self._handles: list[Callable[[], Handle | None]] = []
        self._depth = 0
        """How many dispatch modes are outside the tape."""
        self._lock = threading.RLock()
        self._cleared = False
        self._callers_hooks = packing.callers_hooks()
        self._key = compiled_autograd.key_for(self)
        self._compiled = False
        """Whether compiled autograd has opened a handle."""

    @contextlib.contextmanager
    def running(self, model: object) -> Iterator[None]:
        """Surrounds the user's forward."""
        tape = self.tape
        assert tape is not None

        def mark() -> Mark:
            return Mark(len(tape.entries), len(self._handles))

        with (
            as_running(self),
            _on_this_thread(),
            uncompiled(lambda: tape in _torch.dispatch_modes()),
            _torch.saved_tensor_hooks(self._hooks),
            checkpoints.taken_over(self.checkpoints, mark, self.is_innermost),
            sharding.followed(model, tape, self.units, mark),
            undoing(_torch.set_dispatch_modes, _torch.dispatch_modes()),
        ):
            self._depth = len(_torch.dispatch_modes())
            if self._untaped is None:
                self.start()
            yield

    def is_innermost(self) -> bool:
        """Whether what autograd saves now comes straight to this pass."""
        innermost = running_pass() is self and _torch.innermost_hooks() == self._hooks
        return innermost and self._callers_hooks is None

    def host(self, guest: Guest) -> None:
        """Before the first operator: leave the tape off, until the guest refuses a saved tensor."""
        _torch.set_dispatch_modes([x for x in _torch.dispatch_modes() if x is not self.tape])
        self.guest, self._untaped, self.started_at = guest, guest.allows, None

    def surveyed(self, on_fit: Callable[[Any, Any], None]) -> None:
        """Before the first operator: record the whole pass, and plan it afresh."""
        self.on_fit, self.is_surveyed = on_fit, True
        if self.started_at is None:
            self.start()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Within `running`, lets code run as it would outside."""
        assert self.tape is not None
        with (
            as_running(None),
            _torch.without_hooks(self._hooks),
            _torch.without_mode(self.tape),
            self.tape.trusting(),
        ):
            yield

    def shed(self) -> int:
        """Drop what can be made again, which costs time. Returns the bytes freed."""
        freed_bytes = self.guest.shed() if self.guest else 0
        if self.tape is None:
            return freed_bytes + (locked(self._lock, self.playback.shed) if self.playback else 0)
        before = self.tape.live_bytes
        self.tape.keeper.finish_copies(self.tape)
        self.tape.kept.clear()
        return freed_bytes + before - self.tape.live_bytes

    def reserve_more(self, lasting_bytes: int) -> None:
        """Leave this much more room until the backward pass ends, or raise `BudgetError`."""
        if self.guest is not None:
            self.guest.reserve_more(lasting_bytes)
        if self.review is not None:
            self.review.reserve_more(lasting_bytes)

    def hand_back(self, replayer: Replayer) -> None:
        """Give each handle its tensor for good, so that nothing is ever recomputed."""
        for handle in filter(None, self.handles()):
            if handle.tensor is None:
                handle.tensor = storages.window(replayer.get(slot_of(handle)), handle.layout)

    def renumber(self, numbers: list[int], count: int, position: Callable[[int], int]) -> None:
        """Give the handles these `numbers` among `count`, and their positions on a padded tape."""
        handles: list[Callable[[], Handle | None]] = [lambda: None] * count
        numels = [0] * count
        for index, number in enumerate(numbers):
            handles[number], numels[number] = self._handles[index], self.numels[index]
            if number != index and (handle := handles[number]()) is not None:
                handle.index, handle.position = number, position(handle.position)
        self._handles, self.numels = handles, numels

    def follow(self, program: Orders) -> None:
        """Change to a revised plan's program."""
        if self.playback is not None:
            locked(self._lock, self.playback.follow, program)

    def verify_sources(self) -> None:
        """Make sure that no recomputation reads a weight or an input that has been edited."""
        if self.playback is not None:
            locked(self._lock, self.playback.replayer.verify)

    def forward_bytes(self) -> int:
        """What the running forward pass holds, with what FSDP holds for it."""
        assert self.tape is not None
        untaped = sum(x.nbytes() for x in _storages(self._saved_activations(self.started_at)))
        untaped += sum(x.nbytes() for x in self._guests_storages())
        return self.tape.live_bytes + untaped + sharding.reserved_bytes(self.units)

    def saved_bytes(self) -> int:
        """What plain autograd would hold for the handles that are alive."""
        slots = {slot_of(h) for h in filter(None, self.handles()) if h.tensor is None}
        untaped = _storages(self._saved_activations(self.started_at))
        guest_bytes = self.guest.saved_bytes() if self.guest else 0
        return guest_bytes + sum(slot.nbytes for slot in slots) + sum(x.nbytes() for x in untaped)

    def handles(self) -> list[Handle | None]:
        """In the order of saving, with None for those that autograd has let go."""
        return list(map(operator.call, self._handles))

    def held_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self.storages())

    def storages(self) -> set[UntypedStorage]:
        held: list[UntypedStorage] = []
        if self.playback is not None:
            held += self.playback.replayer.held.values()
        for handle in filter(None, self.handles()):
            held += handle.pins[0] if handle.pins else ()
        if self.playback is None:
            held += _storages(self._saved_activations())
        return set(held) | self._guests_storages()

    def start_backward(self) -> None:
        """A backward pass has reached a graph of the guest, whose plan counted on no other pass."""
        claim, guest = self.claim, self.guest
        if claim and guest and not claim.start_backward(guest.plan.peak_bytes):
            guest.reserve_more(max(0, claim.others_bytes() - self._ceded_bytes))
            self._ceded_bytes = max(self._ceded_bytes, claim.others_bytes())

    def _guests_storages(self) -> set[UntypedStorage]:
        return self.guest.storages() if self.guest else set()

    def untaped_bytes(self, inputs: list[Tensor]) -> int:
        """What this pass made before the tape started, and still holds."""
        assert self.tape is not None
        read = [x for x in self.tape.externals.values() if not _is_weight(x)]
        held = _storages([*self._saved_activations(), *read]) - _storages(inputs)
        guest_bytes = self.guest.backward_bytes() if self.guest else 0
        return guest_bytes + sum(storage.nbytes() for storage in held | self._guests_storages())

    def _saved_activations(self, count: int | None = None) -> list[Tensor]:
        """Those that the first `count` handles hold themselves."""
        handles = (h for h in filter(None, self.handles()[:count]) if self.numels[h.index])
        return [handle.tensor for handle in handles if handle.tensor is not None]

    def clear(self) -> None:
        locked(self._lock, self._clear)

    def _clear(self) -> None:
        self._cleared, self.playback, self.review = True, None, None
        if self.guest is not None:
            self.guest.clear()
        for handle in filter(None, self.handles()):
            handle.clear()

    @property
    def _hooks(self) -> _torch.Hooks:
        return self._pack, self._unpack

    def start(self) -> None:
        """Turn the tape on."""
        self.started_at = len(self._handles)
        modes = _torch.dispatch_modes()
        _torch.set_dispatch_modes([*modes[: self._depth], self.tape, *modes[self._depth :]])

    def _pack(self, tensor: Tensor) -> Packed | Tensor:
        assert self.tape is not None
        if not self.tape.fake and is_faking():  # as when `scan` traces its function
            return tensor.detach()
        if self._callers_hooks is None:
            return self._take(tensor)
        pack, unpack = self._callers_hooks
        with self.tape.packing(tensor):
            packed = pack(tensor)
        hooked = Hooked.of(tensor, packed, unpack, self._take)
        for handle in packing.handles_in(hooked):
            handle.witness.ignore_changes()  # as autograd does under anyone's hooks
        self.hooked.add(hooked)
        return hooked

    def _take(self, tensor: Tensor) -> Handle | Wrapped:
        weight = _is_weight(tensor)
        if type(tensor) is Tensor and tensor.is_nested:
            return Wrapped.of(_torch.StridedNested(tensor), self._take)
        if type(tensor) is Tensor or not _torch.is_wrapper(tensor):
            return self._handle(tensor, weight)
        take = functools.partial(self._handle, weight=True) if weight else self._take
        return Wrapped.of(tensor, take, storages.Witness(tensor))

    def _handle(self, tensor: Tensor, weight: bool) -> Handle:
        index, tape = len(self._handles), self.tape
        assert tape is not None
        numel = 0 if weight else tensor.numel()
        self.numels.append(numel)
        if self.started_at is None and self._untaped and not self._untaped(index, numel):
            self.start()
        if self.started_at is None or not storages.is_plain(tensor, tape.fake):
            handle = Handle(index, len(tape.entries), tensor, None)
        else:
            with no_dispatch_modes() if not tape.fake else contextlib.nullcontext():
                ref = tape.save(tensor, weight)
                handle = Handle(index, len(tape.entries), tensor, ref)
        self._handles.append(weakref.ref(handle))
        return handle

    def _unpack(self, packed: Packed | Tensor) -> Tensor:
        if type(packed) is Handle and self.surveyor is None:
            return self._open_locked(packed)
        if isinstance(packed, Tensor):
            return packed
        if self.surveyor is not None:
            return self.surveyor.unpack(packed)
        return packing.rebuilt(packed, self._open_locked)

    def _open_locked(self, handle: Handle) -> Tensor:
        if torch.compiler.is_compiling():
            return compiled_autograd.traced_open(self._key, handle)
        return locked(self._lock, self._open, handle, _torch.graph_task_id())

    def open_compiled(self, index: int) -> Tensor:
        """A compiler may overwrite what an operator returns, so it gets memory of its own."""
        if not self._compiled:
            self._compiled = True
            self.verify_sources()
            if self.review is not None:
                self.review.allow_for_copies()
        tensor = locked(self._lock, self._open, self._handles[index](), _COMPILED_TASK)
        storage, layout = tensor.untyped_storage(), Layout.of(tensor)
        held = () if self.playback is None else self.playback.replayer.storages()
        if layout.offset == 0 and _torch.tensor_count(storage) == 1 and storage not in held:
            return tensor
        start = layout.offset * tensor.itemsize
        own = storages.as_bytes(storage)[start : start + layout.span_bytes].clone()
        return storages.window(own.untyped_storage(), layout._replace(offset=0))

    def _open(self, handle: Handle, task: int) -> Tensor:
        if self._cleared:
            raise RuntimeError(CLEARED)
        if self.claim is not None and self.review is None and task >= 0:
            self.claim.start_backward(self.claim.costing.plan.peak_bytes)
        if handle.witness.changed:
            handle.witness.require_unchanged(handle.layout.shape)
        if handle.tensor is not None:
            return handle.tensor
        assert handle.ref is not None
        if self.playback is None:
            return self._unpack_early(handle.ref)
        if self.clears_casts:  # the plan counts on autocast having ended
            self.clears_casts = False
            torch.clear_autocast_cache()
        return unwatched(self._play, self.playback, handle, task)

    def _play(self, playback: Playback, handle: Handle, task: int) -> Tensor:
        storage = playback.open(handle.index, slot_of(handle), task, self._alive)
        return storages.window(storage, handle.layout)

    def _unpack_early(self, ref: Ref) -> Tensor:
        """For a backward pass that runs inside the forward pass."""
        tape, slot = self.tape, ref.value.latest  # type: ignore[attr-defined]
        assert tape is not None
        self.unpacked.add(slot.index)
        with no_dispatch_modes():
            storage = replayer_for(tape, self._stats).get(slot)
            tape.readmit(slot, storage)
            return storages.window(storage, ref.layout)

    def _alive(self) -> Iterator[tuple[int, TapeSlot]]:
        for handle in filter(None, self.handles()):
            if handle.tensor is None:
                yield handle.index, slot_of(handle)


def slot_of(handle: Handle) -> TapeSlot:
    """A write that autograd does not count, as through `.data`, shows in eager's backward too."""
    return handle.ref.value.latest  # type: ignore[union-attr]


def replayer_for(tape: Tape, stats: Stats) -> Replayer:
    """A replayer that borrows all that is in memory now."""
    replayer = Replayer(tape.entries, tape.slots, stats)
    for slot, storage in (*tape.live(), *tape.kept.items(), *tape.fixed.items()):
        (replayer.externals if slot.external else replayer.borrowed)[slot.index] = storage
    replayer.parked = {slot.index: parcel for slot, parcel in tape.parked.items()}
    return replayer


@contextlib.contextmanager
def _on_this_thread() -> Iterator[None]:
    """A backward pass inside the forward pass would number its nodes by its device's thread."""
    switch = torch.autograd.set_multithreading_enabled
    with undoing(switch, torch.autograd.is_multithreading_enabled()):
        switch(False)
        yield


def _storages(tensors: list[Tensor]) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tensors if storages.is_dense(x, fake=False)}


def _is_weight(tensor: Tensor) -> bool:
    base = view_base(tensor)
    return type(base) is not Tensor and isinstance(base, torch.nn.Parameter)
