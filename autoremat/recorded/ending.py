"""How a forward pass left things: what autograd saved, and what the caller still holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autoremat._torch import tensor_count
from autoremat.recorded import storages
from autoremat.recorded.entries import Slot, Span
from autoremat.recorded.inputs import tensors_in
from autoremat.recorded.passes import Pass, slot_of
from autoremat.recorded.roots import Reach, find_roots
from autoremat.recorded.sharding import Unit
from autoremat.recorded.tape import Tape
from autoremat.stacks import will_be_upcast


@dataclass(frozen=True)
class Ending:
    """Passes with equal tokens and equal endings differ only in their sizes. Slots go by index."""

    saved: tuple[int | None, ...]
    """The slot behind each handle, or None if the handle is dead or holds its own tensor."""
    results: frozenset[int]
    """Held by the caller, whose edits would be noticed. A replay may read these."""
    loose: frozenset[int]
    """Held by the caller, whose edits would not be noticed."""
    until_return: frozenset[int]
    """Held to the end of the forward pass, by the tape or by autocast's cache of weights."""
    casts: frozenset[int]
    upcast: frozenset[int]
    """Returned in half precision, to a caller that will replace them with copies in fp32."""
    trains: tuple[bool, ...]
    node_count: int
    root_count: int
    checkpoints: tuple[Span, ...]
    """Those of the model's own that the plan takes over."""
    units: tuple[Unit, ...]


class Remains:
    """The tensors and storages behind an `Ending`."""

    def __init__(self, tape: Tape, output: Any, reach: Reach, nodes: range) -> None:
        self.nodes = nodes
        """The sequence numbers of the pass's own autograd nodes."""
        self.storages = {
            slot.index: storage
            for slot, storage in tape.live()
            if not slot.external and tensor_count(storage) > 0
        }
        escaped = [tape.slots[index] for index in self.storages]
        self.casts = frozenset(slot.index for slot in escaped if tape.is_cached_cast(slot))
        self.returned = tensors_in(output)
        self.tensors = _tensors([slot for slot in escaped if slot.index not in self.casts])
        indices = {id(storage): index for index, storage in self.storages.items()}
        self.upcast: frozenset[int] = frozenset()
        for tensor in self.returned:
            if storages.is_dense(tensor, tape.fake) and id(tensor.untyped_storage()) in indices:
                index = indices[id(tensor.untyped_storage())]
                self.tensors.setdefault(index, []).append(tensor)
                self.upcast |= {index} if will_be_upcast(tensor.dtype, tensor.device) else set()
        left = [tensors[0] for tensors in self.tensors.values()]
        self.roots = find_roots(self.returned, left, reach, nodes)

    def ending(self, tape: Tape, run: Pass) -> Ending:
        fixed = {slot.index for slot in tape.fixed if not slot.external}
        escaped = self.storages.keys() - self.casts
        loose = frozenset(escaped - self.tensors.keys() - fixed)
        return Ending(
            saved=tuple(
                slot_of(h).index if h and h.tensor is None else None for h in run.handles()
            ),
            results=frozenset(escaped - loose),
            loose=loose,
            until_return=frozenset(fixed | self.casts | run.unpacked),
            casts=self.casts,
            upcast=self.upcast,
            trains=tuple(slot.trains for slot in tape.slots if slot.external),
            node_count=len(self.nodes),
            root_count=len(self.roots),
            checkpoints=tuple(run.checkpoints),
            units=tuple(run.units),
        )


def _tensors(slots: list[Slot]) -> dict[int, list[Tensor]]:
    found = {slot.index: slot.tensor() for slot in slots if slot.tensor is not None}
    return {index: [tensor] for index, tensor in found.items() if tensor is not None}
