"""What autograd holds in place of the tensors that it saves."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autoremat._torch import next_sequence_number
from autoremat.capture.ir import Ref
from autoremat.recorded.storages import Witness


class Handle:
    """Holds a `ref` to a slot of the tape, or the `tensor` itself, or for an external both."""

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
        self.witness = Witness(saved, holds)
        self.tensor = self.witness.alias if holds else None
        self.pins: Any = None
        """Keeps alive the values that it is made from and that cannot be made again."""

    def clear(self) -> None:
        self.tensor = self.pins = None
        del self.witness

    def require_unchanged(self) -> None:
        """Autograd leaves this check out for tensors that went through hooks."""
        if self.witness.changed:
            shape = self.tensor.shape if self.tensor is not None else self.ref.layout.shape  # type: ignore[union-attr]
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(shape)} has changed since it was "
                "saved. Hint: torch.autograd.set_detect_anomaly(True) shows the operation that "
                "saved it."
            )
