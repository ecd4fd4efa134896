"""Copies saved tensors to the host while a recorded forward pass goes on."""

from __future__ import annotations

from autoremat.capture.tape import pointer_access, storages
from autoremat.capture.tape.entries import Entry, TapeSlot
from autoremat.capture.tape.tape import Tape
from autoremat.compat._torch import OpOverload, no_dispatch_modes
from autoremat.ir.operators import traits_of
from autoremat.offload.host import Parcel


class Outbox:
    """Moves values from `tape.kept` to `tape.parked`, each by the entry that its plan names."""

    def __init__(self) -> None:
        self.due: dict[TapeSlot, int] = {}
        """For each value that is to leave, the entry before which it must be off the device."""
        self._copying: dict[TapeSlot, Parcel] = {}

    def before(self, tape: Tape, entry: Entry, position: int) -> None:
        """Start the new copies, and end those that are due or whose source the call may write."""
        func = entry.call.func
        written = entry.reads if isinstance(func, OpOverload) and traits_of(func).writes else ()
        for slot, due in list(self.due.items()):
            if slot in tape.kept and slot not in self._copying:
                self._copying[slot] = Parcel(storages.as_bytes(tape.kept[slot]))
            if position >= due or slot in written or slot not in tape.kept:
                self._finish(tape, slot)

    def finish(self, tape: Tape) -> None:
        """End all copies, which frees their sources."""
        for slot in list(self.due):
            with no_dispatch_modes():  # the tape may be on
                self._finish(tape, slot)

    def _finish(self, tape: Tape, slot: TapeSlot) -> None:
        del self.due[slot]
        if (parcel := self._copying.pop(slot, None)) is None:
            return
        parcel.wait()
        # Code that has taken the pointer may have changed the data, which the tape has yet to see.
        if slot in tape.kept and pointer_access.is_armed(storages.as_bytes(tape.kept[slot])):
            tape.parked[slot] = parcel
            del tape.kept[slot]
