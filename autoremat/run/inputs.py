"""The weights and inputs of one forward pass, kept for its recomputation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat.capture.checksums import Checksums, edited
from autoremat.compat import _torch
from autoremat.ir.calls import Layout
from autoremat.run.programs import Prepared

_COMMON = torch.float64, torch.float32, torch.float16, torch.bfloat16
_STACKING_SHARE = 0.001  # of the budget, which is half of the planner's margin


class SavedInputs:
    """Keeps the inputs as the forward pass saw them, and notices edits. They go by index."""

    def __init__(self, live: Sequence[Any], prepared: Prepared, may_rerun: bool) -> None:
        """If the whole forward pass `may_rerun`, every input is guarded against unseen edits."""
        self._runnable = runnable = prepared.runnable
        self.live = list(live)
        self.values = values = list(live)
        """What the forward pass saw. Assigning to an input's `.data` does not change these.

        The stacked inputs are put here only by `for_rerun`, since nothing else reads them."""
        for index in (*runnable.exposed, *runnable.written):
            values[index] = live[index].detach()
        self._versions = {
            index: _torch.version(x)
            for index in runnable.exposed
            if not (x := live[index]).is_inference()
        }
        with torch.no_grad(), _torch.no_autocast():
            _replace_by_copies(values, runnable.copied)
            self._stacks = [torch.stack([live[i] for i in group]) for group in runnable.stacked]
        self._checksums: list[Checksums] = []
        self._unguarded = runnable.exposed
        room_bytes = min(prepared.spare_bytes, int(prepared.plan.budget_bytes * _STACKING_SHARE))
        self.guard(runnable.program.rereads, room_bytes)
        if may_rerun:
            self.guard(runnable.exposed)

    @property
    def copied_bytes(self) -> int:
        copies = (self.values[index] for index in self._runnable.copied)
        return sum(x.nbytes for x in (*copies, *self._stacks))

    def guard(self, indices: Iterable[int], room_bytes: int = 0) -> None:
        """Notice any edit of these inputs from now on."""
        if new := self._unguarded.intersection(indices):
            self._unguarded -= new
            values = ((index, self.values[index]) for index in new)
            resident = {i: x for i, x in values if x.untyped_storage().nbytes()}  # FSDP frees some
            self._checksums.append(Checksums(resident, room_bytes))

    def changed(self, index: int) -> bool:
        """Whether an input that is read where it is has been edited, by its version counter."""
        versions = self._versions
        return index in versions and _torch.version(self.live[index]) != versions[index]

    def is_overwritten(self) -> bool:
        """Whether an input has been edited in place, in a way that eager's backward pass allows."""
        edited = set(filter(self.changed, self._runnable.exposed))
        return bool(edited) and edited.isdisjoint(self._runnable.saved_inputs)

    def require_unchanged(self, indices: Iterable[int]) -> None:
        for index in filter(self.changed, indices):
            raise modified(f"a tensor of shape {list(self.values[index].shape)}")

    def require_same_contents(self, indices: Iterable[int]) -> None:
        """Raises after an edit that no version counter shows."""
        found = set[int]().union(*(checksums.changed() for checksums in self._checksums))
        found.intersection_update(indices)
        self.require_unchanged(found)
        for index in found:
            if not self.changed(index):
                raise edited(self.values[index].shape)

    def swapped(self) -> tuple[int, ...]:
        """The inputs that eager saved, and whose `.data` is now another tensor like the first."""
        live, values = self.live, self.values
        return tuple(
            index
            for index in self._runnable.saved_inputs
            if not live[index].is_set_to(values[index]) and _alike(live[index], values[index])
        )

    def present(self, index: int) -> Tensor:
        """A swapped input's new data, with the strides of its old."""
        new, old = self.live[index].detach(), self.values[index]
        same = new.stride() == old.stride()
        return new if same else old.new_empty_strided(old.shape, old.stride()).copy_(new)

    def for_rerun(self, indices: Sequence[int]) -> list[Any]:
        """The inputs for a second forward pass, with copies of those that it updates.

        Raises if one of `indices`, which that pass reads, has been edited.
        """
        self.require_unchanged(indices)
        for group, stack in zip(self._runnable.stacked, self._stacks, strict=True):
            for index, copy in zip(group, stack.unbind(), strict=True):
                self.values[index] = copy
        values = list(self.values)
        _replace_by_copies(values, self._runnable.written)
        return values


def modified(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}, which the backward pass or its recomputation reads. "
        "Change it after the backward pass, or change a copy."
    )


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)


def _replace_by_copies(values: list[Any], indices: Sequence[int]) -> None:
    dense = [i for i in indices if values[i].dtype in _COMMON and values[i].is_contiguous()]
    copies = dict(zip(dense, _torch.clone_all([values[i] for i in dense]), strict=True))
    for index in indices:
        values[index] = copies[index] if index in copies else _copy(values[index])


def _copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides, even where they leave gaps or repeat elements."""
    if tensor.is_contiguous():
        return tensor.clone()
    span = Layout.of(tensor).span_bytes // tensor.element_size()
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
