"""The records on a tape: an `Entry` for each call, and a `TapeSlot` for each value."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoremat.ir.calls import Call, Layout, Value
from autoremat.ir.draws import Draw
from autoremat.ir.step import Marker

CONSTANTS = {
    type(None), bool, int, float, complex, str,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator,
}  # fmt: skip
"""The types of the arguments that a recorded call can hold as they are."""

Token = tuple[Any, tuple[int, ...]]
"""An operator and the slots that it reads, whatever their sizes."""


@dataclass(eq=False, slots=True)
class TapeSlot(Value):
    """A value, numbered in the order in which the tape met it."""

    index: int = 0
    maker: int = -1
    """The entry that made it."""
    successor: TapeSlot | None = None
    """The version that overwrote it."""
    read: bool = False
    """Whether a call that can be replayed has read it."""
    saved: bool = False
    """Whether autograd has saved this version or an earlier one."""
    exposed: bool = False
    """Whether code that the dispatcher cannot see may write to it at any time."""
    unique: bool = False
    """Whether no replay can make it, so that it has to be held once anything depends on it."""
    trains: bool = False
    """Whether an external requires a gradient."""
    parameter: bool = False
    tensor: weakref.ref[Tensor] | None = field(default=None, repr=False)

    @property
    def latest(self) -> TapeSlot:
        slot = self
        while slot.successor is not None:
            slot = slot.successor
        return slot


@dataclass(eq=False, slots=True)
class Entry:
    """One call of the forward pass."""

    call: Call
    token: Token
    reads: list[TapeSlot]
    makes: list[TapeSlot]
    again: Call | None
    """What to run for the same results, or None if nothing can be."""
    sequence_number: int
    """The number of the latest autograd node, which is the call's own if it has one."""
    measurable: bool = False
    """Whether the call may run on made-up data."""
    draw: Draw | None = None


class Mark(NamedTuple):
    """A moment of the forward pass, as how many entries and handles came before it."""

    entry: int
    handle: int


class Span(NamedTuple):
    """The entries and the handles between two moments of the forward pass."""

    entries: range
    handles: range

    @classmethod
    def between(cls, start: Mark, stop: Mark) -> Span:
        return cls(range(start.entry, stop.entry), range(start.handle, stop.handle))


# The `func` of the entries that are no operator, such as a write by an extension.
UNSEEN = Marker("unseen code")
PINNED = Marker("end of a sharded module")

# These fill the gaps in a tape that is padded to the numbering of a longer one.
ABSENT_SLOT = TapeSlot(Layout((0,), (1,), 0, torch.uint8, torch.device("cpu")), 0, True, -1)
ABSENT_ENTRY = Entry(Call(Marker("left out"), (), {}, ()), (None, ()), [], [], None, -1)
