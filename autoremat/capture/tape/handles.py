"""What autograd holds in place of the tensors that it saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from autoremat.capture.tape.entries import Entry
from autoremat.capture.tape.storages import Witness
from autoremat.compat._torch import next_sequence_number
from autoremat.ir.calls import Layout, Ref


class Handle:
    """Stands in for a saved tensor, by a `ref` to a slot of the tape.

    It holds the `tensor` itself if that is a weight or an input, or is not on the tape.
    """

    __slots__ = (
        "__weakref__", "index", "pins", "position", "ref", "sequence_number", "tensor", "witness",
    )  # fmt: skip

    def __init__(self, index: int, position: int, saved: Tensor, ref: Ref | None) -> None:
        self.index = index
        self.position = position
        """How many entries came before it."""
        self.sequence_number = next_sequence_number() - 1
        self.ref = ref
        holds = ref is None or ref.value.external
        self.witness = Witness(saved, holds, ref is not None)
        self.tensor = self.witness.alias if holds else None
        self.pins: Any = None
        """Keeps alive the values that it is recomputed from and that cannot be made again."""

    def clear(self) -> None:
        self.tensor = self.pins = None
        del self.witness

    @property
    def layout(self) -> Layout:
        return Layout.of(self.tensor) if self.ref is None else self.ref.layout  # type: ignore[arg-type]


def owning_entry(handle: Handle | None, entries: Sequence[Entry]) -> int:
    """The entry whose autograd node saved it: an operand before the call, or a result after it."""
    if handle is None:
        return -1
    at, number = handle.position, handle.sequence_number
    is_next = at < len(entries) and entries[at].sequence_number == number
    return at if is_next and (at == 0 or entries[at - 1].sequence_number != number) else at - 1
