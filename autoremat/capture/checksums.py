"""Notices the edits that a version counter misses: through `.data`, NumPy or a raw pointer.

Eager's backward pass would pair an edited weight with the activations of the old one. A
recomputation would make them from the new one, and silently give other gradients.

A checksum adds up a tensor's bytes as integers, in a few separate runs. That is exact, and takes
one kernel and no copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from autoremat.compat import _torch
from autoremat.compat.accelerator import is_capturing
from autoremat.ir.calls import Layout

_RUNS = 8
_PERIOD = 11  # a prime, which the length of few rows is a multiple of
_WORDS = torch.int64, torch.int32, torch.int16, torch.int8


def checksum(storage: UntypedStorage) -> Tensor:
    """A few integers on the storage's device, found without a copy or a wait."""
    runs = _runs(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
    return torch.cat([each.sum(1, dtype=each.dtype) for each in runs])


class Checksums:
    """Of some tensors as they are now, by number."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        groups: dict[object, list[tuple[int, Tensor]]] = defaultdict(list)
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            for number, tensor in tensors.items():
                for runs in _runs(tensor):
                    groups[runs.device, runs.dtype].append((number, runs))
            self._groups = [(group, _held(_add_up(group))) for group in groups.values()]

    def changed(self) -> set[int]:
        """This waits for the device."""
        found = set[int]()
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            for group, sums in self._groups:
                if is_capturing(group[0][1].device):
                    continue
                rows = zip(group, _add_up(group, sums).tolist(), sums.tolist(), strict=True)
                found.update(number for (number, _), now, before in rows if now != before)
        return found


def edited(shape: Sequence[int]) -> RuntimeError:
    return RuntimeError(
        f"A weight or input of shape {list(shape)} has been modified since the forward pass, "
        "through `.data` or through memory that it shares with NumPy. Recomputation reads it, so "
        "change it only after the backward pass."
    )


def _held(sums: Tensor) -> Tensor | np.ndarray:
    """On a CPU they leave PyTorch's allocator, as a budget may have not one byte to spare."""
    return sums.numpy().copy() if sums.is_cpu else sums


def _add_up(group: list[tuple[int, Tensor]], earlier: Tensor | np.ndarray | None = None) -> Tensor:
    """Into a copy of the `earlier` sums, so that a device which only simulates finds no change."""
    shape = len(group), _RUNS
    sums = group[0][1].new_empty(shape) if earlier is None else torch.asarray(earlier, copy=True)
    for (_, runs), row in zip(group, sums.unbind(), strict=True):
        if earlier is None or runs.untyped_storage().nbytes():  # FSDP may have freed it since
            torch.sum(runs, 1, out=row)
    return sums


def _runs(tensor: Tensor) -> list[Tensor]:
    """Integer views of the tensor's memory, with one run in each row.

    Consecutive runs cover it. Memory that is not PyTorch's alone also gets interleaved ones, which
    show that nearby rows have changed places, as when NumPy shuffles a batch.
    """
    start = int(tensor.storage_offset()) * tensor.itemsize
    nbytes = tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).span_bytes
    dtype = next(dtype for dtype in _WORDS if (start | nbytes) % dtype.itemsize == 0)
    storage, offset, count = (
        tensor.untyped_storage(),
        start // dtype.itemsize,
        nbytes // dtype.itemsize,
    )

    def view(length: int, strides: tuple[int, int]) -> Tensor:
        return tensor.new_empty(0, dtype=dtype).set_(storage, offset, (_RUNS, length), strides)

    step = count // _RUNS
    if step and (count - step) % 2 == 0:  # in a run of even length, flips of the top bit cancel
        step -= 1
    consecutive = view(count - (_RUNS - 1) * step, (step, 1))
    if storage.resizable():
        return [consecutive]
    return [consecutive, view(count // _PERIOD, (1, _PERIOD))]
